"""The callback that logs attribution maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from probelight.callbacks.journal import Journal
from probelight.callbacks.naming import ClassNames, completed_naming, given_naming
from probelight.callbacks.probe import DEFAULT_SIZE, ProbeSpec, named_probes
from probelight.callbacks.probing import ProbingCallback, Run
from probelight.callbacks.track import Track
from probelight.engine.attribution import Attribution
from probelight.engine.call import Call, Forward
from probelight.engine.chunks import Chunker
from probelight.engine.layout import Kind
from probelight.engine.options import Options, Target
from probelight.engine.regions import RegionSpec, regions_in
from probelight.explaining import Explainer, Explanation
from probelight.messages import ArgumentError, require_count
from probelight.methods.registry import MethodSpec, build_methods
from probelight.metrics.functional import is_nonfinite
from probelight.metrics.summary import MetricSpec, Summary
from probelight.render.scene import Scene
from probelight.writers.record import Record


@dataclass(frozen=True)
class Share:
    explanation: Explanation | None  # None on a rank that has no sample to explain
    objects: Tensor | None = None  # masks for the whole probe, from rank zero


class ExplanationMonitor(ProbingCallback[Share]):
    """Explains a fixed probe before training and at each validation, and logs the maps and their statistics.

    Args:
        methods: names or objects from `probelight.methods`. By default Grad-CAM, saliency and SHAP, where they apply.
        probe: a count of validation samples, a `Probe`, or a mapping of names to those.
        target: "auto" (the label if there is one, else the prediction), "label", "predicted", a class, or a function
            (output, batch) -> one score per sample.
        forward: a function (module, batch) -> output. By default the model is called as your own step calls it.
        input: which of several inputs to explain, by name or position.
        output: which of several outputs holds the scores.
        label: which field of the batch holds the labels.
        task: "multiclass", "binary", "multilabel", "regression" or "segmentation", where the labels leave it open.
        kind: "image", "volume", "signal" or "table", where the input's shape leaves it open.
        class_names: by default the data set's `classes` or the model's `id2label`.
        feature_names: of a table's columns. By default the data set's `feature_names`.
        tokenizer: turns ids into tokens. By default the `tokenizer` of the data set, the collator or the module.
        mean: with `std`, the normalisation to undo in pictures. By default that of a `Normalize` in the data set.
        std: see `mean`.
        metrics: statistics on top of the free ones.
        masks: where the objects are, for statistics of localisation: a field of the batch that holds masks or boxes, or
            a function of the batch. By default a field with such a name.
        background: how many validation samples outside the probe SHAP compares with.
        every_n_validations: the first always runs.
        chunk_size: samples in one pass. By default as many as fit the memory.
        sharded: run under `ModelParallelStrategy`, where a failure on one rank cannot be contained.
        on_error: "warn" goes on training after a fault, and "raise" stops with its traceback.
        name: the prefix of every logged key.
        seed: for the choice of samples and for every random draw.

    Attributes:
        latest: the maps of the last run by method, on the CPU. With named probes the keys are like "hard/gradcam".
    """

    def __init__(
        self,
        methods: MethodSpec | Sequence[MethodSpec] | None = None,
        probe: ProbeSpec = DEFAULT_SIZE,
        *,
        target: Target = "auto",
        forward: Forward | None = None,
        input: str | int | None = None,
        output: str | int | None = None,
        label: str | int | None = None,
        task: str | None = None,
        kind: Kind | None = None,
        class_names: ClassNames | None = None,
        feature_names: Sequence[str] | None = None,
        tokenizer: Any = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        metrics: MetricSpec | Sequence[MetricSpec] | None = None,
        masks: RegionSpec | None = None,
        background: int = 8,
        every_n_validations: int = 1,
        chunk_size: int | None = None,
        sharded: bool = False,
        on_error: Literal["warn", "raise"] = "warn",
        name: str = "xai",
        seed: int = 0,
    ) -> None:
        self.methods = build_methods(methods)
        self.options = Options(target, input, output, label, task, kind, chunk_size, seed)
        probes = named_probes(probe)
        for method in self.methods:
            if method.name in probes:
                raise ArgumentError(f"A probe and a method are both named {method.name!r}. Rename one of them.")
        require_count("background", background)
        super().__init__(
            probes,
            background=background if any(method.uses_background for method in self.methods) else 0,
            forward=forward,
            label=label,
            every_n_validations=every_n_validations,
            sharded=sharded,
            on_error=on_error,
            name=name,
            seed=seed,
        )
        self.latest: dict[str, Attribution] = {}
        self._methods_are_default = methods is None
        self._naming = given_naming(class_names, feature_names, tokenizer, mean, std)
        self._summary = Summary(metrics)
        self._masks = masks
        self._chunker = Chunker(chunk_size, lockstep=sharded)
        self._journals: dict[str, Journal] = {}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """A wrong layer name is refused now, even if the first samples come only after an epoch."""
        for method in self.methods:
            method.check(pl_module)

    def run(self, trainer: Any, module: Any, before_training: bool = False) -> None:
        self.latest = {}
        super().run(trainer, module, before_training)

    def measure(self, run: Run, call: Call) -> Share:
        size, track = run.samples.size, run.track
        probe = call.take(range(size))
        if track.plan is None:
            with run.ranks.alone():
                explainer = Explainer.prepare(
                    probe, self.methods, self.options, self.messages, self._methods_are_default, self.faults.guard
                )
            track.plan = replace(explainer, statistics=self._summary.on_model)
        rows = run.ranks.share(size)
        if not rows:
            return Share(None)
        explanation = track.plan.run(probe, rows, self._background(call, size), self._chunker, self.faults.guard)
        if self._chunker.ran_out:
            self.faults.note(
                "memory",
                f"memory ran out, so passes now take {self._chunker.size} samples at a time. The maps are the same. "
                "Pass `chunk_size=` to start from there.",
            )
        objects = None
        if run.ranks.rank == 0 and (self._summary.wants("masks") or self._masks is not None):
            with self.faults.guard("Reading the masks"):
                grid = tuple(next(iter(explanation.attributions.values())).heatmap.shape[1:])
                objects = regions_in(probe.batch, self._masks, grid, "masks")
        return Share(explanation.cpu(), objects)

    def report(self, run: Run, parts: list[Share], record: Record) -> None:
        track = run.track
        explanation = Explanation.concatenate([part.explanation for part in parts if part.explanation])
        index = None if run.samples.index is None else torch.tensor(run.samples.index)
        maps = {name: replace(found, index=index) for name, found in explanation.attributions.items()}
        self.latest |= {f"{track.name}/{name}".lstrip("/"): found for name, found in maps.items()}
        if run.ranks.rank != 0 or not maps:
            return
        naming = completed_naming(self._naming, run.loader, run.trainer.lightning_module, run.trainer.datamodule)
        mask = next(iter(maps.values())).mask
        scene = Scene(explanation.inputs, mask, track.plan.plan.layout, explanation.outcome, run.samples.index, naming)
        self._journals.setdefault(track.prefix, Journal(track.prefix, self._summary)).add(
            scene, maps, parts[0].objects, record
        )
        if any(is_nonfinite(found.heatmap).any() for found in maps.values()):
            self.faults.note(
                "not finite",
                "some maps are not finite. They are labelled and left out of the statistics. The model has probably "
                "diverged: check the loss and the inputs, and lower the learning rate.",
            )
        if scene.layout.kind == "text" and naming.tokens is None:
            self.messages.inform("no tokenizer was found, so pictures show token ids. Pass `tokenizer=`.")
        if scene.layout.kind == "table" and naming.features and len(naming.features) != scene.inputs.shape[-1]:
            self.messages.warn(
                f"there are {len(naming.features)} feature names for {scene.inputs.shape[-1]} columns, so the columns "
                "are numbered. Pass `feature_names=` with a name for each."
            )

    def forget(self, track: Track) -> None:
        self._journals.pop(track.prefix, None)

    def _background(self, call: Call, size: int) -> Call | None:
        if call.size > size:
            return call.take(range(size, call.size))
        request = next(iter(self.requests.values()))
        if not request.background:
            return None
        if size == 1:
            self.messages.inform("there are no samples outside the probe to compare with, so the baseline is zeros.")
            return None
        self.messages.inform("there are no like samples outside the probe, so its own samples are the background.")
        count = min(size, request.background)
        return call.take([row * size // count for row in range(count)])
