"""The callback that logs attribution maps."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch
from torch import Tensor

from probelight.callbacks.about import about
from probelight.callbacks.journal import Journal
from probelight.callbacks.options import SharedOptions
from probelight.callbacks.probe import DEFAULT_SIZE, ProbeSpec, named_probes
from probelight.callbacks.probing import ProbingCallback, Run
from probelight.callbacks.shortcut import ShortcutDetector
from probelight.callbacks.track import Track
from probelight.engine.attribution import Attribution
from probelight.engine.call import Call
from probelight.engine.given import loaded
from probelight.engine.options import Target
from probelight.engine.regions import RegionSpec, region_fields, regions_in
from probelight.engine.rows import spaced
from probelight.explaining import Explainer, Explanation
from probelight.history.writing import Archive
from probelight.messages import ArgumentError, require_count
from probelight.methods.registry import MethodSpec, build_methods
from probelight.metrics.functional import is_nonfinite
from probelight.metrics.summary import MetricSpec, Summary
from probelight.render.moments import tick
from probelight.render.scene import Scene
from probelight.writers.record import Record


@dataclass(frozen=True)
class Share:
    explanation: Explanation | None  # None on a rank that has no sample to explain
    rows: Sequence[int] = ()
    objects: Tensor | None = None  # masks for all the samples, from rank zero


class ExplanationMonitor(ProbingCallback[Share]):
    """Explains a fixed probe before training and at each validation, and logs the maps and their statistics.

    Args:
        methods: names or objects from `probelight.methods`. By default Grad-CAM, saliency and SHAP, where they apply.
        probe: a count of validation samples, a `Probe`, or a mapping of names to those.
        target: "auto" (the label if there is one, else the prediction), "label", "predicted", a class, or a function
            (output, batch) -> one score per sample.
        metrics: statistics on top of the free ones.
        masks: where the objects are, for statistics of localisation: a field of the batch that holds masks or boxes, or
            a function of the batch. By default a field with such a name.
        background: how many validation samples outside the probe SHAP compares with.
        save_dir: keep the raw maps here, for `load_history` and `probelight report`.
        keep: how many runs `save_dir` holds at most: the first and the latest ones. By default all.
        options: those that all callbacks share.

    Attributes:
        latest: the maps of the last run by method, on the CPU. With named probes the keys are like "hard/gradcam".
    """

    def __init__(
        self,
        methods: Sequence[MethodSpec] | MethodSpec | None = None,
        probe: ProbeSpec = DEFAULT_SIZE,
        *,
        target: Target = "auto",
        metrics: Sequence[MetricSpec] | MetricSpec | None = None,
        masks: RegionSpec | None = None,
        background: int = 16,
        save_dir: str | os.PathLike[str] | None = None,
        keep: int | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        self.methods, probes = build_methods(methods), named_probes(probe)
        for method in self.methods:
            if method.name in probes:
                raise ArgumentError(f"A probe and a method are both named {method.name!r}. Rename one of them.")
        if keep is not None and save_dir is None:
            raise ArgumentError("`keep` bounds what `save_dir` holds. Pass `save_dir=` too.")
        self._background_size = require_count("background", background) * any(m.uses_background for m in self.methods)
        super().__init__(probes, target, self._background_size, **options)
        self.latest: dict[str, Attribution] = {}
        self._methods_are_default = methods is None
        self._summary, self._masks = Summary(metrics), loaded("masks", masks)
        self._archive = None if save_dir is None else Archive(save_dir, keep, self.messages)
        self._journals: dict[str, Journal] = {}
        self._scenes: dict[str, Scene] = {}
        self._about = ""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """A wrong layer name is refused now, even if the first samples come only after an epoch."""
        for method in self.methods:
            method.check(pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """By now a detector has run, wherever it stands among the callbacks."""
        detectors = [one for one in trainer.callbacks if isinstance(one, ShortcutDetector) and not one.private]
        findings = [(str(found), found.picture) for detector in detectors for found in detector.findings]
        if self._archive is not None and trainer.is_global_zero and not self.private:
            with self.faults.guard("Saving the findings"):
                self._archive.save_findings(findings)
            self.faults.settle(self.faults.found)

    def run(self, trainer: Any, module: Any, before_training: bool = False) -> None:
        self.latest, self._scenes = {}, {}
        super().run(trainer, module, before_training)

    def measure(self, run: Run, call: Call) -> Share:
        size, worst = run.samples.size, run.track.probe.worst
        probe = call.take(range(size))
        explainer = run.track.prepared = run.track.prepared or self._prepare(probe)
        chosen = range(size) if worst is None else explainer.worst(probe, worst, self.chunker)
        rows = [chosen[place] for place in run.ranks.share(len(chosen))]
        if not rows:
            return Share(None)
        explanation = explainer.run(probe, rows, self._background(call, size), self.chunker, self.faults.guard)
        return Share(explanation.cpu(), rows, self._objects(probe, explanation) if run.ranks.rank == 0 else None)

    def report(self, run: Run, parts: list[Share]) -> None:
        track, rows = run.track, [row for part in parts for row in part.rows]
        explanation = Explanation.concatenate([part.explanation for part in parts if part.explanation])
        index = None if run.samples.index is None else [run.samples.index[row] for row in rows]
        found_at = None if index is None else torch.tensor(index)
        maps = {name: replace(found, index=found_at) for name, found in explanation.attributions.items()}
        self.latest |= {f"{track.name}/{name}".lstrip("/"): found for name, found in maps.items()}
        if run.ranks.rank != 0 or not maps:
            return
        mask, layout = next(iter(maps.values())).mask, track.prepared.plan.layout
        self._scenes[track.name] = scene = Scene(
            explanation.inputs, mask, layout, explanation.outcome, index, self.naming_for(run)
        )
        self._remark_on(scene, maps)
        objects = parts[0].objects
        self._journal(run, scene).add(scene, maps, None if objects is None else objects[rows], run.record)

    def write(self, trainer: Any, record: Record) -> None:
        card = about(self.messages.information, self._scenes)
        if card != self._about:
            record.texts[f"{self._prefix}/about"] = self._about = card
        super().write(trainer, record)
        if self._archive is not None:
            with self.faults.guard(f"Saving to {self._archive.path}"):
                scenes, maps = ({}, {}) if self.private else (self._scenes, self.latest)
                self._archive.save(record.stage, record.epoch, record.step, record.scalars, scenes, maps)

    def begin(self) -> None:
        self._about = ""
        if self._archive is not None:
            self._archive.begin()

    def forget(self, track: Track) -> None:
        self._journals.pop(track.prefix, None)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"history": None if self._archive is None else self._archive.run_id}

    def restore(self, state: dict[str, Any]) -> None:
        if self._archive is not None and state["history"] is not None:
            self._archive.begin(state["history"])

    def _prepare(self, probe: Call) -> Explainer:
        optional, guard = self._methods_are_default, self.faults.guard
        explainer = Explainer.prepare(probe, self.methods, self.options, self.messages, optional, guard)
        return replace(explainer, statistics=self._summary.on_model)

    def _objects(self, probe: Call, explanation: Explanation) -> Tensor | None:
        """GrabCut draws its cuts also where there are no masks to compare them with."""
        at_hand = self._masks is not None or region_fields(probe.batch)
        if explanation.attributions and (self._summary.wants("masks") or (self._summary.wants("cuts") and at_hand)):
            with self.faults.guard("Reading the masks"):
                grid = tuple(next(iter(explanation.attributions.values())).heatmap.shape[1:])
                return regions_in(probe.batch, self._masks, grid, "masks")
        return None

    def _journal(self, run: Run, scene: Scene) -> Journal:
        track = run.track
        if track.prefix not in self._journals:
            journal = self._journals[track.prefix] = Journal(
                track.prefix, self._summary, track.probe.worst is None, not self.private
            )
            if self._archive is not None and run.record.stage == "before" and journal.follows:
                with self.faults.guard("Reading the earlier maps for the timeline"):
                    for entry in self._archive.earlier(track.name, scene, run.record.step):
                        journal.remember(
                            entry.scene(track.name),
                            entry.heatmaps(track.name),
                            tick(entry.stage, entry.epoch, entry.step),
                        )
        return self._journals[track.prefix]

    def _remark_on(self, scene: Scene, maps: dict[str, Attribution]) -> None:
        kind, naming = scene.layout.kind, scene.naming
        if any(is_nonfinite(found.heatmap).any() for found in maps.values()):
            self.faults.note(
                "not finite",
                "some maps are not finite. They are labelled and left out of the statistics. The model has probably "
                "diverged: check the loss and the inputs, and lower the learning rate.",
            )
        if kind == "text" and naming.tokens is None:
            self.messages.inform("no tokenizer was found, so pictures show token ids. Pass `tokenizer=`.")
        if kind == "table" and naming.features and len(naming.features) != scene.inputs.shape[-1]:
            self.messages.warn(
                f"there are {len(naming.features)} feature names for {scene.inputs.shape[-1]} columns, so the columns "
                "are numbered. Pass `feature_names=` with a name for each."
            )

    def _background(self, call: Call, size: int) -> Call | None:
        if call.size > size:
            return call.take(range(size, call.size))
        if not self._background_size:
            return None
        if size == 1:
            self.messages.inform("there are no samples outside the probe to compare with, so the baseline is zeros.")
            return None
        self.messages.inform("there are no like samples outside the probe, so its own samples are the background.")
        return call.take(spaced(size, self._background_size))
