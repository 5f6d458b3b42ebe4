"""Statistics that run the model: a map's faithfulness, its stability, and its dependence on the weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from probelight.core.arguments import TensorSpec
from probelight.core.attribution import Attribution, Settings
from probelight.core.config import Config, Forward, Target
from probelight.core.layout import Kind
from probelight.core.messages import ArgumentError, Messages, NotApplicableError, require_count, require_size
from probelight.core.rows import sent, sent_like, widened
from probelight.execution.baselines import baselines_for, checked_baselines
from probelight.execution.chunks import Chunker
from probelight.execution.groups import PATCHES, groups_of, masked_scores
from probelight.execution.kept import Kept, with_classes
from probelight.execution.passes import Passes
from probelight.execution.plan import TracedModel
from probelight.inspection.call import Call, call_for
from probelight.inspection.explained import all_inputs
from probelight.isolation.context import isolated
from probelight.isolation.randomness import draws_like, private_generator
from probelight.isolation.state import is_sharded
from probelight.methods.registry import MethodSpec, build_methods
from probelight.metrics import functional
from probelight.metrics.statistics import Maps, Statistic, as_attribution

# (samples, changed versions of them) -> their maps, by the same method
Again = Callable[[list[int], Tensor], Attribution]
# Scores that do not depend on the map, and so serve the maps of all methods in a run.
Cache = dict[Any, Tensor]


_SILENT = Messages(silent=True)


class _Planned:
    """The plan for a statistic that is used alone, and what its method needs, if it was given one."""

    def __init__(self, call: Call, config: Config, method: MethodSpec | None) -> None:
        traced = TracedModel(call, config, _SILENT, all_inputs)
        self.plan = traced.plan
        self.methods = {built: built.needs(traced) for built in ([] if method is None else build_methods([method]))}


class ModelStatistic(Statistic):
    """A statistic that runs the model. Outside a callback, call `update(maps, model, inputs)`.

    Statistics that run the method again also need the `method` that made the maps.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._kept = Kept[_Planned](_SILENT)

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        """The per-sample values under `self.name`, and any by-products, such as curves, under other names."""
        raise NotImplementedError

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.where_usable(maps.heatmap, maps.measures.get(self.name))

    def update(  # type: ignore[override]
        self,
        maps: Maps,
        model: nn.Module,
        inputs: Any,
        method: MethodSpec | None = None,
        *,
        target: Target | None = None,
        forward: Forward | None = None,
        input: str | int | None = None,
        output: str | int | None = None,
        task: str | None = None,
        kind: Kind | None = None,
    ) -> None:
        """Adds a batch. The options are those of `explain`, and default to what the maps were made with.

        Functions are not kept with the maps, so `forward` and a `target` function must be passed again.
        """
        maps = as_attribution(maps)
        made = maps.settings or Settings()
        if target is None and made.target_function:
            raise ArgumentError(f"These maps explain a `target` function. Pass it to {self.name} too, as `target=`.")
        target = maps.target if target is None else target
        with isolated(model, made.seed):
            call = call_for(model, inputs, forward)
            config = Config(
                target="auto" if target is None else target,
                input=_explained_input(maps, call) if input is None else input,
                output=made.output if output is None else output,
                task=task or made.task,
                kind=kind or made.kind,
                forward=forward,
                seed=made.seed,
            )
            make, work = partial(_Planned, call, config, method), partial(self._measure_alone, maps, call, config)
            values = self._kept.use(call, config, make, work, also=method)
        self.add(values)

    def _measure_alone(self, maps: Attribution, call: Call, config: Config, planned: _Planned) -> Tensor:
        passes = Passes(call, with_classes(planned.plan, config, call.size), Chunker(), config.seed, _SILENT).begin()
        if maps.heatmap.shape != (wanted := (len(passes), *passes.heatmaps.grid)):
            raise ArgumentError(
                f"The heatmaps have shape {tuple(maps.heatmap.shape)}, and these inputs need {wanted}. "
                "Pass the inputs that were explained, and `input=` or `kind=` if the maps are bare tensors."
            )
        again: Again = self._without_method
        for method, needs in planned.methods.items():
            again = partial(method.again, passes, needs)
        maps = maps.apply(lambda tensor: tensor.to(passes.inputs.device))
        values = passes.chunker.attempt(lambda: self.measure(maps, passes, again, {}))[self.name]
        return functional.where_usable(maps.heatmap, values)

    def _without_method(self, *_: Any) -> Attribution:
        raise ArgumentError(f"{self.name} runs the method again. Pass it: `update(maps, model, inputs, method)`.")


def _explained_input(maps: Attribution, call: Call) -> str | None:
    """The maps' input, if there is a choice. A lone input may go by another name in a model that wraps this one."""
    return maps.input if len(call.arguments.tensors) > 1 else None


class Curve(ModelStatistic):
    """The area under the class's probability as positions are switched in `steps`, the most attributed first.

    A deleted position takes its value from `baselines`, `(n, *input shape)`: by default zeros. With several, the curve
    is the mean.
    """

    inserts: ClassVar[bool]

    def __init__(self, steps: int = 16, baselines: TensorSpec | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.steps = require_count("steps", steps, most=4096)
        self.baselines = checked_baselines(baselines)

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        if self not in cache:
            cache[self] = self._curve(passes, torch.zeros_like(maps.heatmap))
        curves = {self.name: self._curve(passes, maps.evidence), f"{self.name}_random": cache[self]}
        areas = {name: torch.trapezoid(curve, dx=1 / self.steps) for name, curve in curves.items()}
        return areas | {f"{name}_curve": curve for name, curve in curves.items()}

    def _curve(self, passes: Passes, evidence: Tensor) -> Tensor:
        real = torch.ones_like(evidence, dtype=torch.bool) if passes.mask is None else passes.mask
        flat = evidence.masked_fill(~real, -torch.inf).flatten(1)
        place = ranks_of(flat, passes.seed) * self.steps // real.flatten(1).sum(1, keepdim=True).clamp(min=1)
        step_of = passes.layout.like_input(place.view_as(evidence)[:, None])

        def switched(baseline: Tensor, rows: slice, steps: slice) -> Tensor:
            done = torch.stack([step_of[rows] < step for step in range(steps.start, steps.stop)])
            return torch.where((done == self.inserts) | (step_of[rows] >= self.steps), passes.inputs[rows], baseline)

        each = [partial(switched, baseline) for baseline in baselines_for(passes, self.baselines)]
        return torch.stack([passes.all_scores(self.steps + 1, one, as_probability=True).T for one in each]).mean(0)


def ranks_of(values: Tensor, seed: int) -> Tensor:
    """Each value's place in its row, from 0 for the largest. Ties are in a random order."""
    shuffled = sent(torch.randperm(values.shape[1], generator=private_generator(seed)), values.device)
    return shuffled[values[:, shuffled].argsort(dim=1, descending=True, stable=True)].argsort(1)


class Deletion(Curve):
    """The area under the class's probability as the most attributed positions are removed.

    Lower is more faithful (Petsiuk et al., arXiv 1806.07421).
    """

    name, inserts = "deletion", False


class Insertion(Curve):
    """The area under the class's probability as the most attributed positions are restored.

    Higher is more faithful (Petsiuk et al., arXiv 1806.07421).
    """

    name, inserts = "insertion", True


class AverageDrop(ModelStatistic):
    """The relative drop in the class's probability when the input is multiplied by its map, scaled to 0..1."""

    name = "average_drop"

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        evidence = maps.evidence.relu()
        weights = evidence / evidence.amax(tuple(range(1, evidence.ndim)), keepdim=True)
        dimmed = passes.inputs * passes.layout.like_input(weights.nan_to_num(0)[:, None])
        (masked,) = passes.all_scores(1, lambda rows, _: dimmed[None, rows], as_probability=True)
        whole = passes.shared.score if passes.shared.outcome.probability is None else passes.shared.outcome.probability
        return {self.name: (whole - masked).relu() / whole.abs()}


class Infidelity(ModelStatistic):
    """The map's error in predicting what random masking costs the score (Yeh et al., arXiv 1901.09392).

    Patches, tokens or columns are set to zero. The map is taken at its best scale, and the error is relative to the
    mean squared drop: 0 is perfect and 1 useless.
    """

    name = "infidelity"

    def __init__(self, samples: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.samples = require_count("samples", samples, least=2, most=4096)

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        # Older histories lack `is_gradient`. Where the input has channels, the shapes show it too.
        unsigned = maps.signed_heatmap is None and maps.values.shape == passes.inputs.shape != maps.heatmap.shape
        if maps.is_gradient or unsigned:
            contributions = maps.values * passes.inputs
        else:
            contributions = passes.layout.like_input(maps.evidence[:, None])
        results = []
        for row, (own, groups) in enumerate(zip(contributions, groups_of(passes, "auto", PATCHES), strict=True)):
            removed = torch.rand(self.samples, groups.count, generator=private_generator(passes.seed)) < 0.2
            if (self, row) not in cache:
                cache[self, row] = masked_scores(passes, row, groups, ~removed, baselines_for(passes))
            fall = passes.shared.score[row] - cache[self, row]
            ids, own = torch.broadcast_tensors(groups.ids, own)
            predicted = (
                sent_like(removed, own)
                @ own.new_zeros(groups.count + 1).index_add_(0, ids.flatten(), own.flatten())[:-1]
            )
            results.append(1 - (predicted @ fall.to(own)) ** 2 / (predicted.square().sum() * fall.square().sum()))
        return {self.name: torch.stack(results)}


class Sensitivity(ModelStatistic):
    """The largest relative change in the values over `samples` draws of uniform noise of at most `radius`."""

    name = "sensitivity"

    def __init__(self, samples: int = 8, radius: float = 0.02, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.samples, self.radius = require_count("samples", samples, most=4096), require_size("radius", radius)

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        largest = maps.values.new_zeros(len(passes))
        for rows, draws in passes.blocks(self.samples):
            noise = draws_like(passes.inputs, torch.rand, passes.seed, draws) * 2 - 1
            noisy = widened(passes.inputs[rows]) + self.radius * noise
            values = again(passes.samples_in(rows, len(noisy)), noisy.flatten(0, 1)).values
            changes = (values.unflatten(0, noisy.shape[:2]) - maps.values[rows]).flatten(2).norm(dim=2)
            largest[rows] = largest[rows].maximum(changes.amax(0))
        return {self.name: largest / maps.values.flatten(1).norm(dim=1)}


class Randomization(ModelStatistic):
    """The correlation with the map of the same model with random weights (Adebayo et al., arXiv 1810.03292).

    Near 1, the map shows the input and not what was learned. A map that becomes empty counts as 0.
    """

    name = "randomization"

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        with _random_weights(passes.call.module, passes.seed):
            other = again(list(range(len(passes))), passes.inputs).heatmap
        return {self.name: functional.agreement(maps.heatmap, other, maps.mask).where(~functional.is_empty(other), 0)}


@contextmanager
def _random_weights(module: nn.Module, seed: int) -> Iterator[None]:
    """Replaces the weight matrices by noise of the same scale.

    Use it only in isolation. It gives the parameters' stand-ins new storage, so the user's weights are never written.
    """
    if any(map(is_sharded, module.modules())):
        raise NotApplicableError("randomization cannot copy a sharded model. Leave it out of `metrics`.")
    generator = private_generator(seed)
    with ExitStack() as undo:
        for weight in module.parameters():
            if weight.ndim > 1 and weight.is_floating_point():
                undo.callback(setattr, weight, "data", weight.data)
                noise = sent_like(torch.randn(weight.shape, generator=generator, dtype=torch.float32), weight)
                weight.data = noise * weight.data.square().mean().sqrt()
        yield
