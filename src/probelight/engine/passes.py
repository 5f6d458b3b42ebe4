"""The passes that methods are made of, on some samples of the probe."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probelight.engine import trees
from probelight.engine.attribution import Attribution
from probelight.engine.call import Call
from probelight.engine.chunks import Chunker
from probelight.engine.isolation import device_of
from probelight.engine.layers import Layer
from probelight.engine.plan import Needs, Plan
from probelight.engine.rows import Rows, indices, select
from probelight.engine.tasks import Multiclass, Outcome
from probelight.engine.trace import first_activation
from probelight.engine.watching import ScoreKeeper, Squash
from probelight.messages import ArgumentError, Messages

# Gradients in float16 underflow to zero. Scaling the score by a power of two prevents that and is exact.
HALF_PRECISION_SCALE = 256.0


@dataclass(frozen=True)
class LayerPass(Rows):
    """Both are `(batch, channels, *layer grid)`."""

    activation: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class SharedPass:
    outcome: Outcome
    score: Tensor
    input_gradient: Tensor | None
    layers: dict[Layer, LayerPass]


class Passes:
    """`call` holds the samples at `positions` in the probe. `background` holds real samples from outside it."""

    def __init__(
        self,
        call: Call,
        positions: Sequence[int],
        background: Call | None,
        plan: Plan,
        needs: Collection[Needs],
        chunker: Chunker,
        seed: int,
        messages: Messages,
    ) -> None:
        self.messages = messages
        self.call, self.positions, self.plan, self.chunker, self.seed = call, positions, plan, chunker, seed
        self.layout = plan.layout
        self.inputs = plan.feed.read(call).detach()
        self.mask = plan.feed.mask(call)
        self._background = background
        self._needs = needs
        self._outcome: Outcome | None = None
        self.memo: dict[Any, Tensor] = {}  # for results that several methods' statistics share

    @classmethod
    def over_all(cls, call: Call, plan: Plan, chunker: Chunker, seed: int, messages: Messages) -> Self:
        """For all the samples of `call`, with no background, in chunks that fit the memory."""
        chunker.fit(plan.bytes_per_sample, device_of(call.module))
        return cls(call, range(call.size), None, plan, [], chunker, seed, messages)

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def shared(self) -> SharedPass:
        """One forward pass over the unchanged samples and at most one backward pass, for all methods together."""
        parts = [self._share(rows) for rows, _ in self.blocks()]
        gradients = [part.input_gradient for part in parts if part.input_gradient is not None]
        return SharedPass(
            Outcome.concatenate([part.outcome for part in parts]),
            torch.cat([part.score for part in parts]),
            torch.cat(gradients) if gradients else None,
            {layer: LayerPass.concatenate([part.layers[layer] for part in parts]) for layer in parts[0].layers},
        )

    @property
    def input_gradient(self) -> Tensor:
        assert self.shared.input_gradient is not None, "the method must ask for it in `needs`"
        return self.shared.input_gradient

    def blocks(self, draws: int = 1, samples: int | None = None) -> Iterator[tuple[slice, slice]]:
        """Cuts samples x draws into chunks, as (rows, draws). A sample's draws come in order."""
        samples = len(self) if samples is None else samples
        rows = min(samples, self.chunker.size)
        step = max(self.chunker.size // rows, 1)
        self.chunker.in_use = rows * min(step, draws)
        for row in range(0, samples, rows):
            for draw in range(0, draws, step):
                yield slice(row, min(row + rows, samples)), slice(draw, min(draw + step, draws))
                self.chunker.advance((min(row + rows, samples) - row) * (min(draw + step, draws) - draw))

    def scores(self, inputs: Tensor, rows: slice) -> Tensor:
        """The scores of changed versions of the samples `rows`: `(draws, rows, ...)` in, `(draws, rows)` out."""
        return self.scores_of(inputs.flatten(0, 1), list(range(len(self)))[rows] * len(inputs)).view(inputs.shape[:2])

    def scores_of(self, inputs: Tensor, samples: list[int]) -> Tensor:
        """The score of each input, as a changed version of the sample at the same place in `samples`."""
        call, outcome = self.call.take(samples), self.shared.outcome.take(samples)
        output, squashes = self.forward(call, inputs)
        return widened(self.plan.objective.score(output, squashes, call.batch, outcome))

    def logits_of(self, inputs: Tensor, samples: list[int]) -> Tensor:
        logits: Tensor = self.plan.objective.logits(*self.forward(self.call.take(samples), inputs))
        return logits

    def variant(self, needs: Needs, inputs: Tensor | None = None) -> "Passes":
        """New passes for the same classes, on changed inputs or on a model that has changed since."""
        other = copy.copy(self)
        other._needs, other._outcome = [needs], self.shared.outcome
        other.inputs = self.inputs if inputs is None else inputs.to(self.inputs.dtype)
        del other.shared
        return other

    @torch.no_grad()
    def all_scores(self, draws: int, inputs: Callable[[slice, slice], Tensor], as_probability: bool = False) -> Tensor:
        """`(draws, samples)`, where `inputs(rows, draws)` makes each chunk when its turn comes.

        `as_probability` gives the probability of the class, where there is one.
        """
        task, target = self.plan.objective.task, self.shared.outcome.target
        scores = self.shared.score.new_empty(draws, len(self))
        for rows, some in self.blocks(draws):
            chunk = inputs(rows, some)
            if as_probability and isinstance(task, Multiclass) and target is not None:
                samples = list(range(len(self)))[rows] * len(chunk)
                probabilities = task.probabilities(self.logits_of(chunk.flatten(0, 1), samples))
                scores[some, rows] = probabilities.gather(1, select(target, samples)[:, None]).view(chunk.shape[:2])
            else:
                scores[some, rows] = self.scores(chunk, rows)
        return scores

    def repeated(self, rows: slice, draws: slice) -> Tensor:
        """The unchanged samples, once for each draw."""
        return self.inputs[rows].expand(draws.stop - draws.start, *self.inputs[rows].shape)

    def gradients(self, inputs: Tensor, rows: slice) -> Tensor:
        """The gradient of `scores`."""
        inputs = inputs.detach().requires_grad_()
        return self.backward(self.scores(inputs, rows), [inputs])[0]

    def forward(self, call: Call, inputs: Tensor) -> tuple[Any, list[Squash]]:
        order = torch.channels_last if self.plan.channels_last else torch.contiguous_format
        fed = inputs.to(self.inputs.dtype, copy=True, memory_format=order)  # the model may edit its input in place
        with ScoreKeeper(self.plan.ignore_detach) as keeper:
            return self.plan.feed.run(call, fed), keeper.squashes

    def backward(self, scores: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
        if not scores.requires_grad:  # as when a detector finds nothing
            return [widened(torch.zeros_like(source)) for source in sources]
        half = self.inputs.dtype == torch.float16 or torch.is_autocast_enabled(scores.device.type)
        seed = torch.full_like(scores, HALF_PRECISION_SCALE if half else 1.0)
        gradients = torch.autograd.grad(scores, sources, seed, materialize_grads=True)
        return [widened(gradient) / HALF_PRECISION_SCALE if half else widened(gradient) for gradient in gradients]

    def baselines(self, given: Tensor | None, real: bool = False, option: str = "baselines") -> Tensor:
        """`(n, *input shape)`: those given, else the background if `real` and there is one, else zeros."""
        if given is None:
            if not real or self._background is None:
                return widened(torch.zeros_like(self.inputs[:1]))
            return widened(torch.cat([self._resized(self._background, row) for row in range(self._background.size)]))
        baselines = self.plan.feed.convert(self.call, given.detach().to(self.inputs.device, copy=True))
        if baselines.shape[1:] != self.inputs.shape[1:] or not len(baselines):
            expected = ", ".join(map(str, self.inputs.shape[1:]))
            raise ArgumentError(f"`{option}` has shape {tuple(given.shape)}. Pass one of shape (n, {expected}).")
        return widened(baselines.to(self.inputs.dtype))

    @torch.no_grad()
    def scores_at(self, baselines: Tensor) -> Tensor:
        """`(baselines, samples)`: each sample's score with each baseline in its place."""
        alone = list(self.call.arguments.fields) == [self.plan.feed.path] and self.mask is None
        if alone and self.call.parameter_names is not None and not callable(self.plan.objective.target):
            return torch.cat([self._scores_of_all(part) for part in baselines.split(self.chunker.size)])
        return self.all_scores(
            len(baselines), lambda rows, draws: baselines[draws, None].expand(-1, *self.inputs[rows].shape)
        )

    def signed(self, values: Tensor, **fields: Any) -> Attribution:
        """The attribution for input-shaped values whose sign means for or against."""
        total = self.layout.channels_first(values).sum(1)
        return Attribution(values, total.abs(), total, **fields)

    def unsigned(self, values: Tensor, **fields: Any) -> Attribution:
        """The attribution for a gradient, whose sign tells only which way the input would have to move."""
        return Attribution(values, self.layout.channels_first(values).abs().amax(1), **fields)

    def on_input_grid(self, maps: Tensor, align_corners: bool = False) -> Tensor:
        """Stretches `(batch, *any grid)` over the input."""
        mode = ("linear", "bilinear", "trilinear")[maps.ndim - 2]
        return F.interpolate(maps[:, None], self.layout.grid(self.inputs), mode=mode, align_corners=align_corners)[:, 0]

    def hook(self, layer: Layer, edit: Callable[[Tensor], Tensor]) -> Any:
        """A context in which, for one pass, `edit` replaces the layer's output."""
        calls = count()

        def replace_output(_: nn.Module, __: Any, output: Any) -> Any:
            found = first_activation(output)
            if next(calls) == layer.call and found:
                return trees.substitute(output, {found[0]: edit(found[1])})
            return None

        module = self.call.module.get_submodule(layer.path)
        if layer.at_input:
            return module.register_forward_pre_hook(lambda _, args: replace_output(module, None, args))
        return module.register_forward_hook(replace_output)

    def _share(self, rows: slice) -> SharedPass:
        call = self.call.take(range(len(self))[rows])
        layers = list(dict.fromkeys(needs.layer for needs in self._needs if needs.layer))
        inputs = self.inputs[rows].detach().requires_grad_(any(needs.input_gradient for needs in self._needs))
        differentiated = inputs.requires_grad or any(needs.layer and needs.layer_gradient for needs in self._needs)
        activations: dict[Layer, Tensor] = {}

        def keeper(layer: Layer) -> Callable[[Tensor], Tensor]:
            def keep(activation: Tensor) -> Tensor:
                # Unless the input's gradient is needed, the graph starts here and the layers before cost no more.
                activations[layer] = (
                    activation if activation.requires_grad else activation.clone().requires_grad_(differentiated)
                )
                return activations[layer].clone()  # an in-place activation may come next

            return keep

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self.hook(layer, keeper(layer)))
            output, squashes = self.forward(call, inputs)
        with torch.no_grad():
            positions = indices(self.positions[rows], inputs.device)
            outcome = self.plan.objective.read(output, squashes, call, positions).apply(Tensor.detach)
        outcome = outcome if self._outcome is None else self._outcome.take(rows)
        score = self.plan.objective.score(output, squashes, call.batch, outcome)
        sources = [activations[layer] for layer in layers] + [inputs] * inputs.requires_grad
        gradients = self.backward(score, sources) if differentiated else [torch.zeros_like(x) for x in sources]
        found = {
            layer: LayerPass(widened(activation.detach()), gradient).apply(layer.arrangement.feature_maps)
            for layer, activation, gradient in zip(layers, sources, gradients, strict=False)
        }
        return SharedPass(outcome, widened(score.detach()), gradients[-1] if inputs.requires_grad else None, found)

    def _scores_of_all(self, baselines: Tensor) -> Tensor:
        """Where the explained input is the only one, one pass over a baseline serves every sample."""
        task, logits = self.plan.objective.task, self.logits_of(baselines, [0] * len(baselines))
        assert task is not None
        each = [x.expand(len(self), *x.shape) if isinstance(x, Tensor) else [x] * len(self) for x in logits]
        return widened(torch.stack([task.score(repeated, self.shared.outcome) for repeated in each]))

    def _resized(self, call: Call, row: int) -> Tensor:
        sample = self.plan.feed.read(call.take([row]))
        return sample if sample.shape[1:] == self.inputs.shape[1:] else F.interpolate(sample, self.inputs.shape[2:])


def widened(tensor: Tensor) -> Tensor:
    """At least float32: sums and statistics in half precision would be too coarse."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def completed(attribution: Attribution, passes: Passes) -> Attribution:
    """Adds what is the same for every method, and clears the padding."""
    outcome, mask = passes.shared.outcome, passes.mask
    if mask is not None:
        signed = attribution.signed_heatmap
        attribution = replace(
            attribution,
            heatmap=attribution.heatmap.where(mask, 0),
            signed_heatmap=None if signed is None else signed.where(mask, 0),
        )
    known = {name: getattr(outcome, name) for name in ("target", "label", "prediction", "confidence")}
    return replace(attribution, mask=mask, **known).apply(Tensor.contiguous)
