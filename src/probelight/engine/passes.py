"""The passes that methods are made of, on some samples of the probe."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.engine.attribution import Attribution
from probelight.engine.call import Call
from probelight.engine.chunks import Chunker
from probelight.engine.layers import Layer
from probelight.engine.norms import AffineNorms
from probelight.engine.plan import Needs, Plan
from probelight.engine.rows import Rows, indices, select, widened
from probelight.engine.tasks import Multiclass, Outcome
from probelight.engine.watching import Interceptor, ScoreKeeper, Squash
from probelight.messages import Messages

Watcher = TypeVar("Watcher", bound=Interceptor)

# Gradients in float16 underflow to zero. Scaling the score by a power of two prevents that and is exact.
HALF_PRECISION_SCALE = 256.0


@dataclass(frozen=True)
class LayerPass(Rows):
    """Both are `(batch, channels, *layer grid)`."""

    activation: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class SharedPass(Rows):
    outcome: Outcome
    score: Tensor
    input_gradient: Tensor | None = None
    layers: dict[Layer, LayerPass] = field(default_factory=dict)


class Passes:
    """`call` holds the samples at `positions` in the probe. `background` holds real samples from outside it."""

    def __init__(
        self,
        call: Call,
        plan: Plan,
        chunker: Chunker,
        seed: int,
        messages: Messages,
        needs: Collection[Needs] = (Needs(),),
        positions: Sequence[int] | None = None,
        background: Call | None = None,
    ) -> None:
        chunker.fit(plan.bytes_per_sample, call.module)
        self.call, self.plan, self.chunker, self.seed, self.messages = call, plan, chunker, seed, messages
        self.positions = range(call.size) if positions is None else positions
        self.background, self.layout = background, plan.layout
        self.inputs = plan.feed.read(call).detach()
        self.mask = plan.feed.mask(call)
        self.memo: dict[Any, Tensor] = {}  # for results that several methods' statistics share
        self._others = plan.feed.others(call)
        self._needs = needs
        self._outcome: Outcome | None = None
        self._shared: SharedPass | None = None

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def shared(self) -> SharedPass:
        """One forward pass over the unchanged samples and at most one backward pass, for all methods together."""
        if self._shared is None:
            self._shared = SharedPass.concatenate([self._share(rows) for rows, _ in self.blocks()])
        return self._shared

    def begin(self) -> Self:
        """Makes the shared pass now, unless each method makes a pass that can stand for it."""
        if not all(needs.own_pass for needs in self._needs):
            self.chunker.attempt(lambda: self.shared)
        return self

    @property
    def input_gradient(self) -> Tensor:
        assert self.shared.input_gradient is not None, "the method must ask for it in `needs`"
        return self.shared.input_gradient

    def own_pass(
        self, watcher_for: Callable[[slice], Watcher], memory: int = 1
    ) -> Iterator[tuple[slice, Tensor, Tensor, Watcher]]:
        """A differentiable pass over the unchanged samples, as the rows, inputs, scores and watcher of each chunk.

        Once it has ended, it stands for the shared pass if there has been none.
        """
        parts = []
        for rows, _ in self.blocks(memory=memory):
            inputs, watcher = self.inputs[rows].detach().requires_grad_(), watcher_for(rows)
            with self.lean(), watcher:
                outcome, scores = self._read(rows, inputs)
            parts.append(SharedPass(outcome, widened(scores.detach())))
            yield rows, inputs, scores, watcher
        self._shared = self._shared or SharedPass.concatenate(parts)

    def variant(self, needs: Needs, samples: list[int], inputs: Tensor) -> "Passes":
        """New passes for the same classes, on changed versions of `samples` or on a model that has changed since."""
        other = copy.copy(self)
        other.call, other._others = self.call.take(samples), self._others.take(samples)
        other.positions = [self.positions[sample] for sample in samples]
        other.inputs, other.mask = inputs.to(self.inputs.dtype), self.plan.feed.mask(other.call)
        other._needs, other._outcome, other._shared = [needs], self.shared.outcome.take(samples), None
        return other.begin()

    def blocks(self, draws: int = 1, samples: int | None = None, memory: int = 1) -> Iterator[tuple[slice, slice]]:
        return self.chunker.blocks(draws, len(self) if samples is None else samples, memory)

    def samples_in(self, rows: slice, draws: int = 1) -> list[int]:
        """The sample behind each input of a chunk."""
        return list(range(len(self))[rows]) * draws

    def repeated(self, rows: slice, draws: slice) -> Tensor:
        """The unchanged samples, once for each draw."""
        return self.inputs[rows].expand(draws.stop - draws.start, *self.inputs[rows].shape)

    def scores(self, inputs: Tensor, rows: slice) -> Tensor:
        """The scores of changed versions of the samples `rows`: `(draws, rows, ...)` in, `(draws, rows)` out."""
        return self.scores_of(inputs.flatten(0, 1), self.samples_in(rows, len(inputs))).view(inputs.shape[:2])

    def scores_of(self, inputs: Tensor, samples: list[int]) -> Tensor:
        """The score of each input, as a changed version of the sample at the same place in `samples`."""
        outcome = self.shared.outcome.take(samples)
        return widened(self.plan.objective.score(*self.forward(inputs, samples), self.call, samples, outcome))

    def logits_of(self, inputs: Tensor, samples: list[int]) -> Tensor:
        logits: Tensor = self.plan.objective.logits(*self.forward(inputs, samples))
        return logits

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
                samples = self.samples_in(rows, len(chunk))
                probabilities = task.probabilities(self.logits_of(chunk.flatten(0, 1), samples))
                scores[some, rows] = probabilities.gather(1, select(target, samples)[:, None]).view(chunk.shape[:2])
            else:
                scores[some, rows] = self.scores(chunk, rows)
        return scores

    def gradients(self, inputs: Tensor, rows: slice) -> Tensor:
        """The gradient of `scores`."""
        inputs = inputs.detach().requires_grad_()
        with self.lean():
            scores = self.scores(inputs, rows)
        return self.backward(scores, [inputs])[0]

    def forward(self, inputs: Tensor, samples: list[int]) -> tuple[Any, list[Squash]]:
        order = torch.channels_last if self.plan.channels_last else torch.contiguous_format
        fed = inputs.to(self.inputs.dtype, copy=True, memory_format=order)  # the model may edit its input in place
        call = replace(self.call, arguments=self._others.take(samples))
        with ScoreKeeper(self.plan.ignore_detach) as keeper:
            return self.plan.feed.run(call, fed), keeper.squashes

    def backward(self, scores: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
        if not scores.requires_grad:  # as when a detector finds nothing
            return [widened(torch.zeros_like(source)) for source in sources]
        half = self.inputs.dtype == torch.float16 or torch.is_autocast_enabled(scores.device.type)
        seed = torch.full_like(scores, HALF_PRECISION_SCALE if half else 1.0)
        gradients = torch.autograd.grad(scores, sources, seed, materialize_grads=True)
        return [widened(gradient) / HALF_PRECISION_SCALE if half else widened(gradient) for gradient in gradients]

    def lean(self) -> AbstractContextManager[Any]:
        """For a pass that will be differentiated. Enter it before any rules, which must see the model's own steps."""
        return AffineNorms() if self.plan.affine_norms else nullcontext()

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

    def completed(self, found: Attribution) -> Attribution:
        """Adds what is the same for every method, and clears the padding."""
        if self.mask is not None:
            signed = None if found.signed_heatmap is None else found.signed_heatmap.where(self.mask, 0)
            found = replace(found, heatmap=found.heatmap.where(self.mask, 0), signed_heatmap=signed)
        known = {name: getattr(self.shared.outcome, name) for name in ("target", "label", "prediction", "confidence")}
        return replace(found, mask=self.mask, **known).apply(Tensor.contiguous)

    def _read(self, rows: slice, inputs: Tensor) -> tuple[Outcome, Tensor]:
        """The first pass over the unchanged samples settles the outcome."""
        samples, objective = self.samples_in(rows), self.plan.objective
        output, squashes = self.forward(inputs, samples)
        known = self._outcome if self._shared is None else self._shared.outcome
        if known is None:
            outcome = objective.read(output, squashes, self.call, samples, indices(self.positions[rows], inputs.device))
        else:
            outcome = known.take(rows)
        return outcome, objective.score(output, squashes, self.call, samples, outcome)

    def _share(self, rows: slice) -> SharedPass:
        layers = list(dict.fromkeys(needs.layer for needs in self._needs if needs.layer))
        inputs = self.inputs[rows].detach().requires_grad_(any(needs.input_gradient for needs in self._needs))
        differentiated = inputs.requires_grad or any(needs.layer and needs.layer_gradient for needs in self._needs)
        activations: dict[Layer, Tensor] = {}

        def keep(layer: Layer, output: Tensor) -> Tensor:
            # Unless the input's gradient is needed, the graph starts here and the layers before cost no more.
            activations[layer] = output if output.requires_grad else output.clone().requires_grad_(differentiated)
            return activations[layer].clone()  # an in-place activation may come next

        with ExitStack() as hooks, self.lean():
            for layer in layers:
                hooks.enter_context(layer.edited(self.call.module, partial(keep, layer)))
            outcome, score = self._read(rows, inputs)

        sources = [activations[layer] for layer in layers] + [inputs] * inputs.requires_grad
        gradients = self.backward(score, sources) if differentiated else [torch.zeros_like(x) for x in sources]
        found = {
            layer: LayerPass(widened(activation.detach()), gradient).apply(layer.arrangement.feature_maps)
            for layer, activation, gradient in zip(layers, sources, gradients, strict=False)
        }
        return SharedPass(outcome, widened(score.detach()), gradients[-1] if inputs.requires_grad else None, found)
