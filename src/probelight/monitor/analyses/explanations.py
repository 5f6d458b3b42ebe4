"""Attribution maps and their statistics: the work of `ExplanationMonitor`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core.arguments import loaded
from probelight.core.attribution import Attribution
from probelight.core.messages import require_count
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.results import Results
from probelight.core.rows import on_host, padded_cat, sent, spaced
from probelight.execution.assumptions import Assumptions
from probelight.inspection.call import Call
from probelight.inspection.regions import RegionSpec, region_fields, regions_in
from probelight.isolation.context import without_autocast
from probelight.methods.registry import MethodSpec, build_methods
from probelight.metrics.functional import is_nonfinite
from probelight.metrics.localisation import cut_objects
from probelight.metrics.summary import FREE, MetricSpec, Summary
from probelight.monitor.explanation import Explanation
from probelight.monitor.method_plan import MethodPlan
from probelight.monitor.other_inputs import annotated_beside, input_shares, with_others
from probelight.monitor.run import Analysis, Run
from probelight.output.pictures.tiles.images import natural_images

IN_TABLE = ("entropy", "drift", "completeness_error")  # of the free statistics


@dataclass(frozen=True)
class RankMaps:
    """The maps that one rank made, for the samples at `rows` in the probe."""

    explanation: Explanation | None  # None on a rank that has no sample to explain
    rows: Sequence[int] = ()
    objects: Tensor | None = None  # masks for all the samples, from rank zero


class Explanations(Analysis[RankMaps]):
    """Makes each method's maps of the probe, split over the ranks, and their statistics."""

    any_size = True

    def __init__(
        self,
        methods: Sequence[MethodSpec] | MethodSpec | None = None,
        metrics: Sequence[MetricSpec] | MetricSpec | None = None,
        masks: RegionSpec | None = None,
        background: int = 16,
        faithfulness: bool = True,
    ) -> None:
        self.methods, self._methods_are_default = build_methods(methods), methods is None
        self.background = require_count("background", background) * any(m.uses_background for m in self.methods)
        self.summary, self.masks = Summary(metrics, faithfulness), loaded("masks", masks)

    def check(self, model: nn.Module) -> None:
        for method in self.methods:
            method.check(model)

    def measure(self, run: Run, call: Call) -> RankMaps:
        size, worst, ranks = run.samples.size, run.state.probe.worst, run.loop.ranks
        probe = call.take(range(size))
        planned = self._prepare(run, probe) if run.first_row or not run.state.plan else run.state.plan
        run.state.plan = run.state.plan or planned
        chosen = range(size) if worst is None else planned.worst(probe, worst, run.chunker)
        rows = [chosen[place] for place in ranks.rows_among(len(chosen))]
        if not rows:
            return RankMaps(None)
        background, in_probe = self._background(run, call), [run.first_row + row for row in rows]

        def work(assumptions: Assumptions) -> Explanation:
            return self._with_statistics(run, in_probe, planned.run(probe, rows, background, run.chunker, assumptions))

        explanation: Explanation = planned.verified(work, on_host)
        return RankMaps(explanation, in_probe, self._objects(run, probe, explanation) if ranks.rank == 0 else None)

    def conclude(self, run: Run, parts: list[RankMaps]) -> Results:
        rows = [row for part in parts for row in part.rows]
        explanations, groups = [part.explanation for part in parts if part.explanation], run.samples.other_sizes
        explanation = Explanation.concatenate([x.with_masks() for x in explanations] if groups else explanations)
        known = [number for group in (run.samples, *groups) for number in group.index or ()]
        index = [known[row] for row in rows] if known else None
        found_at = None if index is None else torch.tensor(index)
        maps = {name: replace(found, index=found_at) for name, found in explanation.attributions.items()}
        flat, plan = with_others(maps), run.state.plan.plan
        results = Results(input_shares(maps), attributions={name: flat.pop(name) for name in maps}, of_others=flat)
        results.of_predictions = explanation.of_predictions
        if run.loop.ranks.rank == 0 and maps:
            mask, outcome = next(iter(maps.values())).mask, explanation.outcome
            naming = run.naming(plan, outcome.label, index)
            own = replace(naming, features=plan.feed.column_names(naming.features))
            own = own if plan.objective.task is None else plan.objective.task.named(own, outcome)
            samples = AnnotatedSamples(explanation.inputs, mask, plan.layout, outcome, index, own)
            results.beside = annotated_beside(samples, explanation.beside, maps, plan, naming)
            masks = [part.objects for part in parts if part.objects is not None]
            results.samples, objects = samples, padded_cat(masks) if masks else None
            _remark_on(run, samples, maps)
            with run.faults.guard("Computing the statistics"):
                self._add_statistics(run, results, explanation, None if objects is None else objects[rows])
        if run.state.probe.worst is None:
            run.state.previous.update({name: found.heatmap for name, found in maps.items()})
        return results

    def _prepare(self, run: Run, probe: Call) -> MethodPlan:
        # A sample's size must not change its kind, as that of a bag with as many instances as features would.
        config = replace(run.config, kind=run.state.plan.plan.layout.kind) if run.first_row else run.config
        planned = MethodPlan(probe, self.methods, config, run.messages, self._methods_are_default, run.faults.guard)
        planned.plan = replace(planned.plan, trains_in_bfloat16=run.loop.trains_in_bfloat16)
        planned.statistics, planned.shows_mistakes = self.summary.on_model, not run.config.private
        return planned

    def _with_statistics(self, run: Run, rows: list[int], explanation: Explanation) -> Explanation:
        """Adds the statistics that need only the maps, while those are on the device."""
        maps, previous = explanation.attributions, run.state.previous
        with run.faults.guard("Computing the statistics"), without_autocast(explanation.inputs.device):
            for name, found in maps.items():
                context: dict[str, list[Any]] = {
                    "others": [other for other in maps.values() if other is not found],
                    "previous": [_own_part(previous[name], rows, found.heatmap)] if name in previous else [],
                }
                explanation.statistics[name] = self.summary.per_sample(found, context, on_device=True)
        return explanation

    def _background(self, run: Run, call: Call) -> Call | None:
        size = run.samples.size
        if call.size > size:
            return call.take(range(size, call.size))
        if not self.background:
            return None
        if size == 1:
            run.messages.inform("there are no samples outside the probe to compare with, so the baseline is zeros.")
            return None
        run.messages.inform("there are no like samples outside the probe, so its own samples are the background.")
        return call.take(spaced(size, self.background))

    def _objects(self, run: Run, probe: Call, explanation: Explanation) -> Tensor | None:
        """The objects' masks, if a statistic needs them. GrabCut also works without."""
        at_hand = self.masks is not None or region_fields(probe.batch)
        if explanation.attributions and (self.summary.wants("masks") or (self.summary.wants("cuts") and at_hand)):
            with run.faults.guard("Reading the masks"):
                grid = tuple(next(iter(explanation.attributions.values())).heatmap.shape[1:])
                return regions_in(probe.batch, self.masks, grid, "masks")
        return None

    def _add_statistics(self, run: Run, results: Results, explanation: Explanation, objects: Tensor | None) -> None:
        assert results.samples is not None
        samples, previous, kind = results.samples, run.state.previous, results.samples.layout.kind
        for name, found in results.attributions.items():
            if self.summary.wants("cuts") and kind == "image":
                results.cuts[name] = cut_objects(natural_images(samples), found.heatmap)
            context: dict[str, list[Any]] = {
                "others": [other for other in results.attributions.values() if other is not found],
                "previous": [previous[name]] if name in previous else [],
                "masks": [] if objects is None else [objects],
                "cuts": [] if objects is None or name not in results.cuts else [objects, results.cuts[name]],
            }
            values = self.summary.per_sample(found, context, on_device=False) | explanation.statistics.get(name, {})
            values = {key: each for key, each in values.items() if each.isfinite().any()}
            if kind in ("table", "text"):
                values.pop("border_mass", None)
            results.scalars |= {f"{name}/{key}": x for key, x in self.summary.means(values, samples.outcome).items()}
            results.table[name] = {key: each for key, each in values.items() if key in IN_TABLE or key not in FREE}


def _own_part(heatmaps: Tensor, rows: list[int], like: Tensor) -> Tensor:
    """This rank's rows of all ranks' heatmaps, without the padding that joining them has added."""
    return sent(heatmaps[rows[0] : rows[-1] + 1, *map(slice, like.shape[1:])], like.device)


def _remark_on(run: Run, annotated: AnnotatedSamples, maps: dict[str, Attribution]) -> None:
    kind, naming = annotated.layout.kind, annotated.naming
    if any(is_nonfinite(found.heatmap).any() for found in maps.values()):
        run.faults.note(
            "not finite",
            "some maps are not finite. They are labelled and left out of the statistics. The model has probably "
            "diverged: check the loss and the inputs, and lower the learning rate.",
        )
    gradients = [found.values for found in maps.values() if found.is_gradient]
    prediction = annotated.outcome.prediction
    picked = annotated.outcome.target is not None and prediction is not None and prediction.is_floating_point()
    if picked and run.moment.stage != "before" and gradients and not any(values.any() for values in gradients):
        run.faults.note(
            "no dependence",
            "the explained output does not depend on the input, so the maps are empty. Pass `target=` for another.",
        )
    if kind == "text" and naming.tokens is None:
        run.messages.inform("no tokenizer was found, so pictures show token ids. Pass `tokenizer=`.")
    columns = annotated.layout.grid(annotated.inputs)[0] if kind == "table" else None
    if columns and naming.features and len(naming.features) != columns:
        run.messages.warn(
            f"there are {len(naming.features)} feature names for {columns} columns, so the columns "
            "are numbered. Pass `feature_names=` with a name for each."
        )
