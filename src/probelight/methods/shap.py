"""Expected gradients, between inputs or between a layer's activations."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from probelight.core.arguments import TensorSpec
from probelight.core.attribution import Attribution
from probelight.core.messages import ArgumentError, NotApplicableError, require_count
from probelight.core.rows import select
from probelight.execution.joint import joined
from probelight.execution.passes import Passes
from probelight.execution.paths import Paths
from probelight.execution.plan import Needs, TracedModel
from probelight.execution.sampling import Estimate, Pooling, along_paths, completeness_error, sum_gradients
from probelight.execution.tail import Cut
from probelight.inspection.layers.choice import find_module
from probelight.inspection.layers.grids import Arrangement
from probelight.inspection.layers.trunk import middle_layer, on_trunk
from probelight.isolation.randomness import private_generator
from probelight.methods.paths import MOST_SAMPLES, BaselineMethod


class GradientSHAP(BaselineMethod):
    """Expected gradients (Erion et al., arXiv 1906.10670), with `samples` gradients for each sample.

    The paths run between the activations of `layer`, or between the inputs for "input". "auto" takes a middle layer
    for images and volumes above 64 px, whose single pixels would be mostly noise, and the input otherwise.

    The draws are stratified and unbiased. They are divided evenly among the baselines, and evenly spaced along each
    path from a random offset. With fewer draws than baselines, a random subset of the baselines is used.
    """

    default_name = "shap"
    real_baselines = True

    def __init__(
        self,
        samples: int = 32,
        baselines: TensorSpec | None = None,
        *,
        layer: str | nn.Module = "auto",
        name: str | None = None,
    ) -> None:
        super().__init__(baselines, name=name)
        self.samples = require_count("samples", samples, most=MOST_SAMPLES)
        if not isinstance(layer, str | nn.Module):
            raise ArgumentError(f'`layer` must be "auto", "input" or one layer\'s name, not {layer!r}.')
        self.layer = layer

    def check(self, module: nn.Module) -> None:
        if self.layer not in ("auto", "input"):
            find_module(module, self.layer)

    def needs(self, traced: TracedModel) -> Needs:
        traced.require_gradient()
        if self.layer == "input":
            return Needs()
        layer = middle_layer(traced.finder) if self.layer == "auto" else on_trunk(traced.finder, self.layer)
        return Needs(own=layer and Cut.at(traced, layer))

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        baselines, generator = self.baselines_in(passes), private_generator(passes.seed)
        # The shuffle decides which baselines get a draw more than the others, or none.
        rows = torch.randperm(len(baselines), generator=generator)[: self.samples].tolist()
        baselines, sides = select(baselines, rows), self.sides_in(passes, rows)
        draws = _Draws(self.samples, len(baselines), generator)
        if needs.own is not None:
            try:
                found = _at_layer(passes, needs.own, baselines, sides, draws)
            except NotApplicableError as refusal:
                if self.layer != "auto":
                    raise NotApplicableError(f'{refusal} Pass `layer="input"`.') from None
                passes.messages.inform(f"{self.name} runs on the input. {refusal}")
            else:
                passes.messages.inform(f"{self.name} uses layer {found.layer}.")
                return found
        paths = Paths.of(passes, baselines, sides)
        estimate = draws.estimate(paths.passes, paths.baselines)
        values, beside = paths.split(estimate.values)
        error = completeness_error(paths.passes, estimate.values, paths.baselines)
        return passes.heatmaps.signed(
            values, completeness_error=error, sampling_error=estimate.error, others=passes.of_sides(beside)
        )


class _Draws:
    """Where `count` gradients are taken on the paths from `paths` baselines, and what each weighs."""

    def __init__(self, count: int, paths: int, generator: torch.Generator) -> None:
        # The offsets are stratified too. Each is uniform from 0 to 1, which makes the sum unbiased.
        jitter = torch.rand(paths, generator=generator, dtype=torch.float64)
        offsets = (torch.randperm(paths, generator=generator) + jitter) / paths
        self.which, draws = (torch.arange(count) % paths).sort(stable=True)
        step, steps, offset = draws // paths, self.which.bincount()[self.which].double(), offsets[self.which]
        self.fractions, self.weights = (step + offset) / steps, 1 / (paths * steps)
        # For the error: compare neighbours on a path, or the baselines if each has only one draw.
        self.neighbours = step > 0 if count > paths else draws > 0
        # An offset away from the middle also costs in proportion to the gradient's change from end to end.
        self.trend = self.weights * (offset - 0.5) * ((step == steps - 1).double() - (step == 0).double())

    def estimate(self, passes: Passes, baselines: Tensor, pooled: Pooling = None) -> Estimate:
        points = along_paths(passes, baselines, self.which, self.fractions)
        return sum_gradients(passes, points, self.weights, self.neighbours, self.trend, pooled)


def _at_layer(passes: Passes, cut: Cut, baselines: Tensor, sides: list[Tensor], draws: _Draws) -> Attribution:
    arrangement, parts = cut.layer.arrangement, []
    for tail, starts in cut.passes(passes, baselines, moves_sides=bool(sides)):
        paths = Paths.of(tail, starts, sides)
        estimate = draws.estimate(paths.passes, paths.baselines, partial(_pooled, arrangement, paths))
        own, *others = estimate.values.split([1 + math.prod(arrangement.cells), *(x[0].numel() for x in sides)], 1)
        elsewhere, cells = own[:, 0], own[:, 1:].reshape(-1, *arrangement.cells)
        error = completeness_error(paths.passes, estimate.values, paths.baselines)
        values = replace(passes.heatmaps, mask=tail.mask).spread(cells, elsewhere, passes.inputs[: len(tail)])
        beside = {
            side.name: x.reshape(-1, *like.shape[1:])
            for side, x, like in zip(passes.plan.sides, others, sides, strict=False)
        }
        parts.append(
            passes.heatmaps.signed(
                values, completeness_error=error, sampling_error=estimate.error, others=tail.of_sides(beside)
            )
        )
    return replace(Attribution.concatenate(parts), layer=cut.layer.name)


def _pooled(arrangement: Arrangement, paths: Paths, terms: Tensor) -> Tensor:
    own, sides = paths.split(terms)
    return joined([_by_cell(arrangement, own), *sides.values()])


def _by_cell(arrangement: Arrangement, terms: Tensor) -> Tensor:
    """Sums a layer's terms over its channels. The first column is for tokens without a place, such as a class token."""
    cells = arrangement.feature_maps(arrangement.as_output(terms)).sum(1).flatten(1)
    elsewhere = terms.flatten(1).sum(1) - cells.sum(1)
    return torch.cat([elsewhere[:, None] * (arrangement.first_token is not None), cells], 1)
