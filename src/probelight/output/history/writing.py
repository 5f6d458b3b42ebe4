"""Saves a training's runs to its history."""

import hashlib
import io
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from typing import Any

from PIL import Image
from torch import Tensor

from probelight.core import trees
from probelight.core.messages import Messages, require_count
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.moment import Moment
from probelight.core.results.results import Results, attributions_in
from probelight.output.history.files import FINDINGS_FILE, RUN_FILE, DamagedFileError, HistoryFolder, encoded
from probelight.output.history.reading import Entry, History
from probelight.output.pictures.thinning import thinned

RELOADED = 20  # the most entries that a resumed timeline reads
LOST_FINDING = "The text of this finding was lost."


class HistoryWriter:
    """Appends runs and findings to a history.

    The first training writes into `path` itself. Any other gets a subfolder, so that nothing is overwritten. Trainings
    that resume from one checkpoint share its folder, and each deletes only its own entries and the checkpoint's.
    """

    def __init__(self, path: str | os.PathLike[str], keep: int | None, messages: Messages) -> None:
        self.path, self.messages = os.fspath(path), messages
        self.keep = None if keep is None else require_count("keep", keep)
        self._start(uuid.uuid4().hex)

    def _start(self, run_id: str) -> None:
        """Forgets all about an earlier training."""
        self.run_id, self._has_trained = run_id, False
        self._own: str | None = None
        self._numbers: set[int] | None = set()
        self._findings: set[str] = set()

    @property
    def entries(self) -> list[int] | None:
        """The numbers of this training's entries, if they are known."""
        return None if self._numbers is None else sorted(self._numbers)

    def begin(self, run_id: str | None = None, entries: list[int] | None = None) -> None:
        """Starts a new training, or resumes the one whose `run_id` and `entries` a checkpoint holds.

        A validation that came before the first training stays in that training's history.
        """
        if run_id is None:
            if self._has_trained:
                self._start(uuid.uuid4().hex)
        elif entries is None:  # checkpoints of the first release hold only the id
            self._start(run_id)
            self._numbers = None
        else:
            if run_id != self.run_id:  # else this training goes back to its own checkpoint, to test the best, say
                self._start(run_id)
            self._numbers = (self._numbers or set()) | set(entries)
        self._has_trained |= run_id is not None

    def save(self, moment: Moment, metrics: Mapping[str, float], by_probe: Mapping[str, Results]) -> None:
        """Adds an entry for one run, and deletes those beyond `keep`."""
        samples = {name: found.samples for name, found in by_probe.items() if found.samples is not None}
        folder, maps = self._folder(), attributions_in(by_probe)
        self._has_trained |= moment.stage in ("before", "fit")
        own = self._own_numbers(folder, moment.step)
        contents = {name: encoded({"inputs": annotated.inputs}) for name, annotated in samples.items()}
        inputs = {_inputs_file(content): content for content in contents.values()}
        entry: dict[str, Any] = asdict(moment) | {"id": self.run_id, "metrics": dict(metrics)}
        entry["layers"] = {key: found.layer for key, found in maps.items()}
        entry["origins"] = {
            key: {"input": x.input, "is_gradient": x.is_gradient, "settings": x.settings and asdict(x.settings)}
            for key, x in maps.items()
        }
        entry["probes"] = {name: _described(annotated, contents[name]) for name, annotated in samples.items()}
        with _new_entry(folder, inputs) as number:
            names = folder.names()
            for name, content in inputs.items():
                if name not in names or folder.size(name) != len(content):
                    folder.write(name, content)
            if maps:
                entry["maps"] = folder.write_tensors(f"{number:06d}.maps.safetensors", _small_tensors(by_probe))
                entry["values"] = folder.write_tensors(
                    f"{number:06d}.values.safetensors", {key: x.values for key, x in maps.items()}
                )
            folder.write_json(f"{number:06d}.json", entry)  # last: without it, the entry does not exist
        own.add(number)
        if self.keep is not None:
            own.intersection_update(_prune(folder, own, self.keep))

    def save_findings(self, findings: Sequence[tuple[str, Image.Image | None]]) -> None:
        """Adds the findings that the history does not hold yet, each a text and its evidence."""
        if all(text in self._findings for text, _ in findings):
            return
        folder = self._folder()
        with folder.locked() as names:
            try:  # other trainings from the same checkpoint may have saved theirs
                texts = [text for text, _ in History(folder).findings]
            except DamagedFileError:  # pictures go by their place in the list, so they keep theirs
                places = [int(match[1]) for name in names if (match := re.fullmatch(r"finding-(\d+)\.png", name))]
                texts = [LOST_FINDING] * (max(places, default=-1) + 1)
            for text, picture in findings:
                # One without a picture is from a checkpoint, and an earlier release may have worded the rest otherwise.
                start = text if picture is not None else text.partition(". ")[0]
                if not any(known.startswith(start) for known in texts):
                    if picture is not None:
                        picture.save(png := io.BytesIO(), "PNG")
                        folder.write(f"finding-{len(texts)}.png", png.getvalue())
                    texts.append(text)
            folder.write_json(FINDINGS_FILE, {"findings": texts})
        self._findings = {*texts, *(text for text, _ in findings)}

    def earlier(self, probe: str, annotated: AnnotatedSamples, step: int) -> list[Entry]:
        """The entries that a resumed timeline starts from.

        They are evenly spaced among those before `step` that have the same samples, and include the first and last.
        """
        if not step:
            return []
        folder, inputs = self._folder(), _inputs_file(encoded({"inputs": annotated.inputs}))
        entries = [
            entry
            for entry in _readable(folder, sorted(self._own_numbers(folder, step)))
            if entry.stage in ("before", "fit") and entry.step < step and entry.inputs_file(probe) == inputs
        ]
        return [entries[place] for place in thinned(len(entries), RELOADED)]

    def _own_numbers(self, folder: HistoryFolder, step: int) -> set[int]:
        """The numbers of this training's entries. If its checkpoint lists none, they are those before `step`."""
        if self._numbers is None:
            self._numbers = {entry.number for entry in _readable(folder, folder.entries()) if entry.step < step}
        return self._numbers

    def _folder(self) -> HistoryFolder:
        """This training's folder, claimed at first use. Only its path is kept, so that the callback can be pickled."""
        if self._own is None:
            paths = (self.path if number == 1 else f"{self.path.rstrip('/')}/run-{number}" for number in count(1))
            self._own = next(path for path in paths if _claim(HistoryFolder(path), self.run_id))
            if self._own != self.path:
                self.messages.announce(f"{self.path} holds another training's maps, so these go to {self._own}.")
        return HistoryFolder(self._own)


def _claim(folder: HistoryFolder, run_id: str) -> bool:
    """Whether the folder is this training's, which it becomes if it is nobody's.

    Where `run.json` is missing or damaged, the entries say whose the folder is, and the file is written again.
    """
    if (owner := _owner(folder)) is not None:  # without the lock, because another user's folder may be read-only
        return owner == run_id
    with folder.locked() as names:
        if (owner := _owner(folder)) is not None:
            return owner == run_id
        numbers = folder.entries()
        is_free = not numbers and FINDINGS_FILE not in names
        if is_free or any(entry.run_id == run_id for entry in _readable(folder, reversed(numbers))):
            folder.write_json(RUN_FILE, {"id": run_id})
            return True
        return False


def _owner(folder: HistoryFolder) -> str | None:
    """The id in the folder's `run.json`, or None if that is missing or damaged."""
    try:
        return str(folder.read_json(RUN_FILE, "id")["id"])
    except DamagedFileError:
        return None


@contextmanager
def _new_entry(folder: HistoryFolder, inputs: Iterable[str]) -> Iterator[int]:
    """Reserves the next number while an entry is written, and removes the entry's files if that fails.

    The reservation is a file, which also names the entry's `inputs` so that no other process prunes them meanwhile.
    """
    with folder.locked() as names:
        taken = (re.fullmatch(r"(\d{6,})\.(json|pending)", name) for name in names)
        number = max((int(match[1]) for match in taken if match), default=-1) + 1
        folder.write(f"{number:06d}.pending", " ".join(inputs).encode())
    try:
        yield number
    except BaseException:
        _remove_entry(folder, number)
        raise
    finally:
        with folder.locked():  # so that no listing misses both the reservation and the entry
            folder.remove(f"{number:06d}.pending")


def _readable(folder: HistoryFolder, numbers: Iterable[int]) -> Iterator[Entry]:
    """The entries with these numbers, without those that are damaged or gone."""
    for number in numbers:
        with suppress(DamagedFileError):
            yield Entry(folder, number)


def _small_tensors(by_probe: Mapping[str, Results]) -> dict[str, Tensor]:
    """The content of an entry's maps file: the outcomes, and all of the attributions but their large `values`."""
    small = {
        f"outcome:{name}:{field}": x
        for name, found in by_probe.items()
        if found.samples is not None
        for (field,), x in trees.tensors(found.samples.outcome).items()
    }
    for name, results in by_probe.items():
        small |= {f"predicted:{name}:{method}": x.evidence for method, x in results.of_predictions.items()}
    for key, found in attributions_in(by_probe).items():
        derived = {"values"} | ({"heatmap"} if found.signed_heatmap is not None else set())
        small |= {
            f"map:{key}:{':'.join(map(str, path))}": x
            for path, x in trees.tensors(found).items()
            if path[0] not in derived
        }
    return small


def _inputs_file(content: bytes) -> str:
    return f"inputs-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _described(annotated: AnnotatedSamples, content: bytes) -> dict[str, Any]:
    """A probe's part of an entry's JSON. `content` is that of its inputs' file."""
    naming, outcome = annotated.naming, annotated.outcome
    used = {
        number for x in (outcome.label, outcome.prediction, outcome.target) if x is not None for number in x.tolist()
    }
    ids = annotated.inputs.unique().tolist() if annotated.layout.kind == "text" and naming.tokens else []
    return {
        "inputs": {"file": _inputs_file(content), "crc32": zlib.crc32(content)},
        "layout": asdict(annotated.layout),
        "index": annotated.index,
        "classes": {number: name for number, name in naming.classes.items() if number in used},
        "features": naming.features,
        "tokens": dict(zip(ids, naming.tokens(ids), strict=True)) if ids and naming.tokens else None,
        "normalisation": naming.normalisation and asdict(naming.normalisation),
    }


def _prune(folder: HistoryFolder, own: set[int], keep: int) -> list[int]:
    """Deletes the entries in `own` but the first and latest, and the inputs that only they used. Returns the rest."""
    numbers = sorted(own.intersection(folder.entries()))
    if len(numbers) <= keep:
        return numbers
    kept = numbers[: int(keep > 1)] + numbers[-max(keep - 1, 1) :]
    dropped = set(numbers) - set(kept)
    unused = _inputs_of(folder, dropped) - _inputs_of(folder, kept[-1:])
    for number in dropped:
        _remove_entry(folder, number)
    if unused:
        with folder.locked() as names:
            unused -= _inputs_of(folder, folder.entries())
            for name in names:
                if re.fullmatch(r"\d{6,}\.pending", name):
                    unused -= set(folder.read(name).decode().split())
            for name in unused:
                if re.fullmatch(r"inputs-[0-9a-f]{16}\.safetensors", name):
                    folder.remove(name)
    return kept


def _inputs_of(folder: HistoryFolder, numbers: Iterable[int]) -> set[str]:
    """The names of the input files that these entries use."""
    return {str(entry.inputs_file(probe)) for entry in _readable(folder, numbers) for probe in entry.probes}


def _remove_entry(folder: HistoryFolder, number: int) -> None:
    for ending in ("json", "maps.safetensors", "values.safetensors"):
        folder.remove(f"{number:06d}.{ending}")
