"""The scores and gradients of changed versions of some samples, in chunks. Methods are written in these terms."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

import torch
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.messages import Messages
from probelight.core.outcome import Outcome
from probelight.core.rows import indices, select, widened
from probelight.execution.assumptions import Assumptions
from probelight.execution.chunks import Chunker
from probelight.execution.heatmaps import Heatmaps
from probelight.execution.joint import JointRunner
from probelight.execution.plan import Needs, Plan
from probelight.execution.runner import Runner
from probelight.execution.shared import SharedPass, run_shared_pass
from probelight.inspection.call import Call
from probelight.inspection.operations import Interceptor
from probelight.isolation.patches import without_tf32
from probelight.objectives.classification import Multiclass

Watcher = TypeVar("Watcher", bound=Interceptor)


class Passes:
    """Computes scores and gradients for versions of the samples in `call`.

    `positions` are the samples' places in the probe, and `background` holds real samples from outside it.
    """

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
        assumptions: Assumptions | None = None,
    ) -> None:
        self.runner, self.plan, self.chunker, self.seed, self.messages = (
            Runner(call, plan),
            plan,
            chunker,
            seed,
            messages,
        )
        self.positions = range(call.size) if positions is None else positions
        self.background, self.layout = background, plan.layout
        self.assumptions = assumptions or Assumptions()
        chunker.fit(plan.bytes_per_sample, plan.weight_bytes, self.inputs.device)
        self._needs, self._memory = needs, 1.0
        self._outcome: Outcome | None = None
        self._shared: SharedPass | None = None

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def call(self) -> Call:
        return self.runner.call

    @property
    def inputs(self) -> Tensor:
        return self.runner.inputs

    @property
    def mask(self) -> Tensor | None:
        return self.runner.mask

    @property
    def heatmaps(self) -> Heatmaps:
        return Heatmaps(self.layout, self.layout.grid(self.inputs), self.mask)

    @property
    def shared(self) -> SharedPass:
        """The shared pass, which is made on first use."""
        if self._shared is None:
            own = self.joint() if self.plan.sides and any(needs.input_gradient for needs in self._needs) else self
            with without_tf32():
                parts = [
                    run_shared_pass(own.runner, self._needs, own.inputs[rows], partial(own._read, rows))
                    for rows, _ in self.blocks()
                ]
            self._shared = SharedPass.concatenate(parts)
        return self._shared

    def begin(self) -> Self:
        """Runs the shared pass now, unless every method has an `own_pass` that replaces it."""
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
        """Runs the unchanged samples under a watcher, and yields each chunk's rows, inputs, scores and watcher.

        The pass is differentiable. If the shared pass has not run yet, this one replaces it.
        """
        parts = []
        for rows, _ in self.blocks(memory=memory):
            inputs, watcher = self.inputs[rows].detach().requires_grad_(), watcher_for(rows)
            with self.runner.lean(len(inputs)), watcher:
                outcome, scores = self._read(rows, inputs)
            parts.append(SharedPass(outcome, widened(scores.detach())))
            yield rows, inputs, scores, watcher
        self._shared = self._shared or SharedPass.concatenate(parts)

    def variant(self, needs: Needs, samples: list[int], inputs: Tensor) -> "Passes":
        """New passes for the same classes, on changed versions of `samples` or on a model that has changed since."""
        other = self._for(samples, Runner(self.call.take(samples), self.plan, inputs.to(self.inputs.dtype)))
        other._needs, other._outcome, other._shared = [needs], self.shared.outcome.take(samples), None
        return other.begin()

    def joint(self) -> "Passes":
        """The same passes, with all the inputs as one flat tensor."""
        return self._for(list(range(len(self))), JointRunner(self.runner))

    def of_sides(self, values: dict[str, Tensor], signed: bool = True) -> dict[str, Attribution]:
        """The attributions of the other inputs, from their values."""
        found = {}
        for side in self.plan.sides if values else ():
            heatmaps = Heatmaps(side.layout, side.layout.grid(values[side.name]), side.feed.mask(self.call))
            own = heatmaps.signed(values[side.name]) if signed else heatmaps.unsigned(values[side.name])
            found[side.name] = replace(heatmaps.completed(own, self.shared.outcome), input=side.name)
        return found

    def through(self, runner: Runner, samples: list[int], memory: float) -> "Passes":
        """The passes of `samples` by another runner, which takes this share of a whole pass's memory."""
        other = self._for(samples, runner)
        other._shared, other._memory = SharedPass(self.shared.outcome, self.shared.score).take(samples), memory
        return other

    def blocks(self, draws: int = 1, samples: int | None = None, memory: float = 1) -> Iterator[tuple[slice, slice]]:
        """Cuts samples x draws into chunks, as slices (rows, draws). `samples` defaults to all of them."""
        return self.chunker.blocks(draws, len(self) if samples is None else samples, memory * self._memory)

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
        return widened(self.plan.objective.score(*self.runner.forward(inputs, samples), self.call, samples, outcome))

    @torch.no_grad()
    def all_scores(self, draws: int, inputs: Callable[[slice, slice], Tensor], as_probability: bool = False) -> Tensor:
        """The scores `(draws, samples)` of changed samples, which `inputs(rows, draws)` makes chunk by chunk.

        `as_probability` gives the class's probability instead, for multiclass tasks.
        """
        task, target = self.plan.objective.task, self.shared.outcome.target
        scores = self.shared.score.new_empty(draws, len(self))
        for rows, some in self.blocks(draws, memory=min(self.plan.forward_share / self._memory, 1)):
            chunk = inputs(rows, some)
            if as_probability and isinstance(task, Multiclass) and target is not None:
                samples = self.samples_in(rows, len(chunk))
                probabilities = task.probabilities(self.runner.logits_of(chunk.flatten(0, 1), samples))
                scores[some, rows] = probabilities.gather(1, select(target, samples)[:, None]).view(chunk.shape[:2])
            else:
                scores[some, rows] = self.scores(chunk, rows)
        return scores

    def gradients(self, inputs: Tensor, rows: slice, coarse: bool = False) -> Tensor:
        """The gradient of `scores`. It may be `coarse` where sampling adds far more noise than rounding."""
        inputs = inputs.detach().requires_grad_()
        with self.runner.lean(inputs.shape[:2].numel()), self.runner.coarsely() if coarse else nullcontext():
            scores = self.scores(inputs, rows)
        return self.runner.backward(scores, [inputs])[0]

    def _for(self, samples: list[int], runner: Runner) -> "Passes":
        other = copy.copy(self)
        other.runner, other.positions = runner, [self.positions[sample] for sample in samples]
        return other

    def _read(self, rows: slice, inputs: Tensor) -> tuple[Outcome, Tensor]:
        """The outcome and scores of one chunk. The outcome of the first pass is kept for all later ones."""
        samples, objective = self.samples_in(rows), self.plan.objective
        output, squashes = self.runner.forward(inputs, samples)
        known = self._outcome if self._shared is None else self._shared.outcome
        if known is None:
            outcome = objective.read(output, squashes, self.call, samples, indices(self.positions[rows], inputs.device))
        else:
            outcome = known.take(rows)
        return outcome, objective.score(output, squashes, self.call, samples, outcome)
