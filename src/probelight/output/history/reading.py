"""Reads a saved history. Each file is read only when its content is asked for."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, overload

from torch import Tensor

from probelight.core.attribution import Attribution, Settings
from probelight.core.layout import Layout
from probelight.core.messages import ProbelightError
from probelight.core.outcome import Outcome
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.moment import Moment
from probelight.core.results.naming import Naming, Normalisation
from probelight.output.history.files import FINDINGS_FILE, RUN_FILE, DamagedFileError, HistoryFolder


class Entry:
    """One saved run of the callback.

    `stage` is "before" (training, or a resume), "fit", "validate" or "test".
    """

    def __init__(self, folder: HistoryFolder, number: int) -> None:
        self._folder = folder
        self._saved = folder.read_json(f"{number:06d}.json", "stage", "epoch", "step", "metrics", "layers", "probes")
        self.number = number
        self.run_id: str | None = self._saved.get("id")  # the first release did not save it
        self.stage: str = self._saved["stage"]
        self.epoch: int = self._saved["epoch"]
        self.step: int = self._saved["step"]
        self.moment = Moment(self.stage, self.epoch, self.step)
        self.metrics: dict[str, float] = self._saved["metrics"]
        self.probes: list[str] = list(self._saved["probes"])

    def __repr__(self) -> str:
        return f"Entry(stage={self.stage!r}, epoch={self.epoch}, step={self.step})"

    @cached_property
    def attributions(self) -> dict[str, Attribution]:
        """The run's maps, with the same keys as the callback's `latest`."""
        values = self._folder.read_tensors(self._saved["values"]) if self._saved["layers"] else {}
        return {key: self._attribution(key, values[key]) for key in self._saved["layers"]}

    def heatmaps(self, probe: str) -> dict[str, Attribution]:
        """One probe's attributions by method, without reading their large `values`."""
        keys = [key for key in self._saved["layers"] if key.rpartition("/")[0] == probe]
        return {key.rpartition("/")[2]: self._attribution(key, None) for key in keys}

    def of_predictions(self, probe: str) -> dict[str, Attribution]:
        """One method's heatmaps for the predicted classes of a probe's mistakes. The first release saved none."""
        maps = self.heatmaps(probe)
        return {
            method: Attribution.of_evidence(evidence, signed=maps[method].signed_heatmap is not None)
            for method, evidence in self._under(f"predicted:{probe}:").items()
        }

    def inputs_file(self, probe: str) -> str | None:
        """The name of the file with a probe's inputs, or None without that probe. Equal inputs have equal names."""
        return str(self._saved["probes"][probe]["inputs"]["file"]) if probe in self.probes else None

    def annotated(self, probe: str, inputs: Tensor | None = None) -> AnnotatedSamples:
        """A probe's samples, with their labels, predictions and names. Pass `inputs` if they are already read."""
        saved = self._saved["probes"][probe]
        tokens, normalisation = saved["tokens"], saved["normalisation"]
        naming = Naming(
            {int(number): name for number, name in saved["classes"].items()},
            saved["features"],
            tokens and (lambda ids: [tokens[str(number)] for number in ids]),
            normalisation and Normalisation(**normalisation),
        )
        inputs = self._folder.read_tensors(saved["inputs"])["inputs"] if inputs is None else inputs
        mask = next(iter(self.heatmaps(probe).values())).mask
        return AnnotatedSamples(
            inputs, mask, Layout(**saved["layout"]), Outcome(**self._under(f"outcome:{probe}:")), saved["index"], naming
        )

    @cached_property
    def _maps(self) -> dict[str, Tensor]:
        return self._folder.read_tensors(self._saved["maps"])

    def _under(self, prefix: str) -> dict[str, Any]:
        """The saved tensors whose keys start with `prefix`, by the rest of the key."""
        return {key.removeprefix(prefix): tensor for key, tensor in self._maps.items() if key.startswith(prefix)}

    def _attribution(self, key: str, values: Tensor | None) -> Attribution:
        """Rebuilds one attribution. Without `values`, the heatmap stands in for them."""
        fields = {name: tensor for name, tensor in self._under(f"map:{key}:").items() if ":" not in name}
        if "signed_heatmap" in fields:
            fields["heatmap"] = fields["signed_heatmap"].abs()
        if origin := self._saved.get("origins", {}).get(key):  # older entries have none
            fields |= origin | {"settings": origin["settings"] and Settings(**origin["settings"])}
        values = fields["heatmap"] if values is None else values
        return Attribution(
            values, layer=self._saved["layers"][key], measures=self._under(f"map:{key}:measures:"), **fields
        )


class History(Sequence[Entry]):
    """The entries of a saved history, oldest first."""

    def __init__(self, folder: HistoryFolder) -> None:
        self.folder = folder
        self._numbers = folder.entries()

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, place: int) -> Entry: ...
    @overload
    def __getitem__(self, place: slice) -> list[Entry]: ...
    def __getitem__(self, place: int | slice) -> Entry | list[Entry]:
        if isinstance(place, slice):
            return [Entry(self.folder, number) for number in self._numbers[place]]
        return Entry(self.folder, self._numbers[place])

    @property
    def findings(self) -> list[tuple[str, bytes | None]]:
        """What a `ShortcutDetector` in the same Trainer found: each text, with its evidence as a PNG or None."""
        names = self.folder.names()
        texts = self.folder.read_json(FINDINGS_FILE, "findings")["findings"] if FINDINGS_FILE in names else []
        pictures = [f"finding-{number}.png" for number in range(len(texts))]
        return [
            (text, self.folder.read(name) if name in names else None)
            for text, name in zip(texts, pictures, strict=True)
        ]


def load_history(path: str | os.PathLike[str]) -> History:
    """Opens the runs that `ExplanationMonitor(save_dir=path)` saved, oldest first.

    Each entry has `epoch`, `step`, `stage`, `metrics` and `attributions`, which are read when they are asked for.
    """
    folder = HistoryFolder(path)
    if RUN_FILE not in folder.names() and not folder.entries():
        raise ProbelightError(f"{folder.path} holds no history: it has no {RUN_FILE}. Pass the callback's `save_dir`.")
    with suppress(DamagedFileError):  # only writers need its content, but a newer format is refused
        folder.read_json(RUN_FILE)
    return History(folder)
