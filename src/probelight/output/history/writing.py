"""Saves a training's runs to its history."""

import hashlib
import io
import os
import re
import uuid
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from PIL import Image

from probelight.core import trees
from probelight.core.annotated import AnnotatedSamples
from probelight.core.messages import Messages, require_count
from probelight.core.moment import Moment
from probelight.core.results import Results, attributions_in
from probelight.output.history.files import FINDINGS_FILE, RUN_FILE, Folder, encoded
from probelight.output.history.reading import Entry, History
from probelight.output.pictures.thinning import thinned

RELOADED = 20  # the most entries that a resumed timeline reads


class HistoryWriter:
    """Appends runs and findings to a history.

    The first training writes into `path` itself. Any other gets a subfolder, so that nothing is overwritten.
    """

    def __init__(self, path: str | os.PathLike[str], keep: int | None, messages: Messages) -> None:
        self.path, self.messages = os.fspath(path), messages
        self.keep = None if keep is None else require_count("keep", keep)
        self.run_id, self._has_trained = uuid.uuid4().hex, False
        self._own: str | None = None
        self._findings = 0

    def begin(self, run_id: str | None = None) -> None:
        """Starts a new training, or resumes the one whose `run_id` a checkpoint holds.

        A validation that came before the first training stays in that training's history.
        """
        if run_id or self._has_trained:
            self.run_id, self._has_trained, self._own, self._findings = run_id or uuid.uuid4().hex, False, None, 0

    def save(self, moment: Moment, metrics: Mapping[str, float], by_probe: Mapping[str, Results]) -> None:
        """Adds an entry for one run, and deletes those beyond `keep`."""
        annotated_by_probe = {name: found.samples for name, found in by_probe.items() if found.samples is not None}
        folder, maps = self._folder(), attributions_in(by_probe)
        self._has_trained |= moment.stage in ("before", "fit")
        number = max(folder.entries(), default=-1) + 1
        entry: dict[str, Any] = asdict(moment) | {"metrics": dict(metrics)}
        entry["layers"] = {key: found.layer for key, found in maps.items()}
        entry["origins"] = {
            key: {"input": x.input, "is_gradient": x.is_gradient, "settings": x.settings and asdict(x.settings)}
            for key, x in maps.items()
        }
        entry["probes"] = {name: _save_samples(folder, annotated) for name, annotated in annotated_by_probe.items()}
        small = {
            f"outcome:{name}:{field}": x
            for name, annotated in annotated_by_probe.items()
            for (field,), x in trees.tensors(annotated.outcome).items()
        }
        for key, found in maps.items():
            derived = {"values"} | ({"heatmap"} if found.signed_heatmap is not None else set())
            small |= {
                f"map:{key}:{':'.join(map(str, path))}": x
                for path, x in trees.tensors(found).items()
                if path[0] not in derived
            }
        if maps:
            entry["maps"] = folder.write_tensors(f"{number:06d}.maps.safetensors", small)
            entry["values"] = folder.write_tensors(
                f"{number:06d}.values.safetensors", {key: x.values for key, x in maps.items()}
            )
        folder.write_json(f"{number:06d}.json", entry)  # last: without it, the entry does not exist
        if self.keep is not None:
            _prune(folder, self.keep)

    def save_findings(self, findings: Sequence[tuple[str, Image.Image | None]]) -> None:
        """Adds the findings that the history does not hold yet, each a text and its evidence."""
        if len(findings) <= self._findings:
            return
        folder = self._folder()
        # Start from the saved ones: after a resume from an early checkpoint, the detector lacks the later findings.
        texts = [text for text, _ in History(folder).findings]
        for text, picture in findings:
            if text not in texts:
                if picture is not None:
                    picture.save(png := io.BytesIO(), "PNG")
                    folder.write(f"finding-{len(texts)}.png", png.getvalue())
                texts.append(text)
        folder.write_json(FINDINGS_FILE, {"findings": texts})
        self._findings = len(findings)

    def earlier(self, probe: str, annotated: AnnotatedSamples, step: int) -> list[Entry]:
        """The entries that a resumed timeline starts from.

        They are evenly spaced among those before `step` that have the same samples, and include the first and last.
        """
        if not step:
            return []
        inputs = _inputs_file(encoded({"inputs": annotated.inputs}))
        entries = [entry for entry in History(self._folder()) if entry.stage in ("before", "fit") and entry.step < step]
        entries = [entry for entry in entries if entry.inputs_file(probe) == inputs]
        return [entries[place] for place in thinned(len(entries), RELOADED)]

    def _folder(self) -> Folder:
        """This training's folder, claimed at first use. Only its path is kept, so that the callback can be pickled."""
        for number in count(1) if self._own is None else ():
            folder = Folder(self.path if number == 1 else f"{self.path.rstrip('/')}/run-{number}")
            if RUN_FILE not in folder.names() and not folder.entries():
                folder.claim(self.run_id)
            if RUN_FILE in folder.names() and folder.read_json(RUN_FILE, "id")["id"] == self.run_id:
                if number > 1:
                    self.messages.announce(f"{self.path} holds another training's maps, so these go to {folder.path}.")
                self._own = folder.path
                break
        assert self._own is not None
        return Folder(self._own)


def _inputs_file(content: bytes) -> str:
    return f"inputs-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _save_samples(folder: Folder, annotated: AnnotatedSamples) -> dict[str, Any]:
    """Saves a probe's inputs unless the folder has them, and returns the probe's part of an entry's JSON."""
    content, naming, outcome = encoded({"inputs": annotated.inputs}), annotated.naming, annotated.outcome
    name = _inputs_file(content)
    if name not in folder.names():
        folder.write(name, content)
    used = {
        number for x in (outcome.label, outcome.prediction, outcome.target) if x is not None for number in x.tolist()
    }
    ids = annotated.inputs.unique().tolist() if annotated.layout.kind == "text" and naming.tokens else []
    return {
        "inputs": {"file": name, "crc32": zlib.crc32(content)},
        "layout": asdict(annotated.layout),
        "index": annotated.index,
        "classes": {number: name for number, name in naming.classes.items() if number in used},
        "features": naming.features,
        "tokens": dict(zip(ids, naming.tokens(ids), strict=True)) if ids and naming.tokens else None,
        "normalisation": naming.normalisation and asdict(naming.normalisation),
    }


def _prune(folder: Folder, keep: int) -> None:
    """Deletes all but the first entry and the latest ones, and then the tensor files that no entry uses."""
    numbers = folder.entries()
    if len(numbers) <= keep:
        return
    kept = numbers[: int(keep > 1)] + numbers[-max(keep - 1, 1) :]
    for number in set(numbers) - set(kept):
        folder.remove(f"{number:06d}.json")
    used = {entry.inputs_file(probe) for entry in History(folder) for probe in entry.probes}
    for name in folder.names():
        stem = name.partition(".")[0]
        ours = re.fullmatch(r"(\d{6,}\.(maps|values)|inputs-[0-9a-f]{16})\.safetensors", name)
        if ours and name not in used and not (stem.isdigit() and int(stem) in kept):
            folder.remove(name)
