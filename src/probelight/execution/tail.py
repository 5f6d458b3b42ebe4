"""Passes that start at a layer: only the part of the model after it, its tail, is run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.messages import NotApplicableError, is_out_of_memory
from probelight.core.rows import select, widened
from probelight.execution.baselines import serves_all
from probelight.execution.chunks import footprint
from probelight.execution.passes import Passes
from probelight.execution.plan import INPUT_COPIES, TracedModel
from probelight.execution.replay import finished_by
from probelight.execution.runner import Beside, Runner
from probelight.inspection.layers.choice import Layer
from probelight.inspection.operations import Squash
from probelight.inspection.trace import TRACED
from probelight.isolation.patches import replaced, without_tf32

Blanks = dict[str, Callable[[int], Any]]  # for a module's name, what stands for its output at a batch size
TOLERANCE = 0.02  # of the scores' size. Rounding differs between batch sizes, and is coarse in half precision.


@dataclass(frozen=True)
class Cut:
    """A layer that every path to the score passes through, and how to start a pass there."""

    layer: Layer
    outputs: dict[str, tuple[Any, Any]]  # of the modules up to the layer, on the meta device, at two batch sizes
    memory: float  # the tail's share of a whole pass's

    @classmethod
    def at(cls, traced: TracedModel, layer: Layer) -> Self:
        output, names = layer.output_in(traced.trace), finished_by(traced.trace, layer, alone=True)
        runner, outputs = Runner(traced.call.take([0]), traced.plan), {name: list[Any]() for name in names}

        def note(name: str, _: Any, __: Any, found: Any) -> None:
            outputs[name].append(trees.map_tensors(found, partial(torch.empty_like, device="meta")))

        with ExitStack() as hooks:
            for name in names:
                # Ahead of the user's hooks, which will also get the blanks.
                part = traced.module.get_submodule(name)
                hooks.enter_context(part.register_forward_hook(partial(note, name), prepend=True))
            for size in (TRACED, TRACED + 1):
                _activations(runner, layer, select(runner.inputs, [0] * size), [0] * size)
        own = [traced.trace.input.element_size() * torch.Size(output.shape).numel()] * INPUT_COPIES
        tail = footprint([*traced.trace.recorder.bytes[output.tensors_made :], *own, traced.trace.input.nbytes])
        both = {name: (found[0], found[1]) for name, found in outputs.items() if len(found) == 2}
        return cls(layer, both, min(tail / TRACED / traced.plan.bytes_per_sample, 1))

    def passes(self, whole: Passes, baselines: Tensor, moves_sides: bool) -> Iterator[tuple[Passes, Tensor]]:
        """Yields passes whose inputs are the layer's activations, and the activations of the baselines.

        Those serve all samples, unless another input joins before the layer. Then each sample comes by itself.
        """
        own = self._in_chunks(whole, whole.inputs, list(range(len(whole))))
        groups = self._sharing(whole, baselines[:1])
        if len(groups) > 1 and moves_sides:
            raise NotApplicableError(
                f"Another input joins before {self.layer.name}, and has no values of its own there."
            )
        for samples in groups:
            starts = self._in_chunks(whole, baselines, samples[:1] * len(baselines))
            yield self._checked(whole, samples, select(own, samples), baselines[:1]), widened(starts)

    def _sharing(self, whole: Passes, baseline: Tensor) -> list[list[int]]:
        """The groups of samples in whose place a baseline gives the same activations."""
        samples = list(range(len(whole)))
        if not serves_all(whole):
            each = self._in_chunks(whole, baseline.expand(whole.inputs.shape), samples)
            if not whole.assumptions.holds(_is_close(each, each[:1], TOLERANCE / 100)):
                return [[sample] for sample in samples]
        return [samples]

    @without_tf32()
    def _in_chunks(self, whole: Passes, inputs: Tensor, samples: list[int]) -> Tensor:
        chunks = whole.blocks(samples=len(inputs))
        return torch.cat([_activations(whole.runner, self.layer, inputs[rows], samples[rows]) for rows, _ in chunks])

    @without_tf32()  # as the shared pass, whose scores it compares with
    def _checked(self, whole: Passes, samples: list[int], activations: Tensor, stand_in: Tensor) -> Passes:
        """The cheapest passes that give the samples' scores from their activations, with another input fed."""
        for blanks in (self._blanks(activations, writable=False), self._blanks(activations, writable=True), {}):
            runner = TailRunner(Runner(whole.call.take(samples), whole.plan), self.layer, activations, blanks, stand_in)
            tail = whole.through(runner, samples, self.memory if blanks else 1)
            try:
                scores = tail.all_scores(1, tail.repeated)[0]
                if whole.assumptions.holds(_is_close(scores, tail.shared.score, TOLERANCE)):
                    return tail
            except Exception as error:  # the model writes to a blank, say, or a skipped module has side effects
                if not blanks or is_out_of_memory(error):
                    raise
        raise NotApplicableError(
            f"The activations of {self.layer.name} alone do not give the score: the model is random, or the input "
            "also takes a way that has no gradient."
        )

    def _blanks(self, like: Tensor, writable: bool) -> Blanks:
        return {name: partial(_blank, *outputs, like.device, writable) for name, outputs in self.outputs.items()}


class TailRunner(Runner):
    """Runs the model with other activations at a layer. It is fed `stand_in`, and earlier modules return `blanks`."""

    def __init__(self, whole: Runner, layer: Layer, activations: Tensor, blanks: Blanks, stand_in: Tensor) -> None:
        super().__init__(whole.call, whole.plan, activations)
        self._whole, self._layer, self._blanks, self._stand_in = whole, layer, blanks, stand_in

    def forward(self, inputs: Tensor, samples: list[int], beside: Beside = ()) -> tuple[Any, list[Squash]]:
        def swap(output: Tensor) -> Tensor:  # a copy, in the order that the model has its own in memory
            return torch.empty_like(output).copy_(self._layer.arrangement.as_output(inputs))

        with ExitStack() as undo:
            for name, blank in self._blanks.items():
                skip = partial(_returning, blank(len(inputs)))
                undo.enter_context(replaced(self.call.module.get_submodule(name), "forward", skip))
            undo.enter_context(self._layer.edited(self.call.module, swap))
            return self._whole.forward(self._stand_in.expand(len(inputs), *self._stand_in.shape[1:]), samples, beside)


def _returning(output: Any, /, *_: Any, **__: Any) -> Any:
    return output


def _blank(small: Any, large: Any, device: torch.device, writable: bool, size: int) -> Any:
    """Zeros in the form of a module's output for `size` samples. Unless they are `writable`, they take no memory."""
    ((path, first),), (second,) = trees.tensors(small).items(), trees.tensors(large).values()
    shape = [low + (high - low) * (size - TRACED) for low, high in zip(first.shape, second.shape, strict=True)]
    zeros = torch.zeros(shape if writable else (), dtype=first.dtype, device=device).expand(shape)
    return trees.substitute(small, {path: zeros})


class _Reached(BaseException):
    """Ends a pass at the layer. A model's own `except Exception` lets it through."""


@torch.no_grad()
def _activations(runner: Runner, layer: Layer, inputs: Tensor, samples: list[int]) -> Tensor:
    """The layer's output, with a row for each input. The tail is not run."""
    found = []

    def keep(output: Tensor) -> Tensor:
        found.append(layer.arrangement.by_sample(output))
        raise _Reached

    with layer.edited(runner.call.module, keep), suppress(_Reached):
        runner.forward(inputs, samples)
    return found[0]


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Only finite values are expected: a diverged model gets its maps, which are then labelled."""
    near = (found - expected).abs() <= tolerance * expected.nan_to_num(0, 0, 0).abs().amax()
    return (near | ~expected.isfinite()).all()
