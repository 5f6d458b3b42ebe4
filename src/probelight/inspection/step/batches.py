"""Replaying a step that works only at its own batch size, such as one that takes a bag or slides a window."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch


def run_in_batches(run: Callable[[Any], Any], size: int, arguments: dict[Any, Any]) -> Any:
    """Runs `size` samples at a time, and joins the results that have a row for each."""
    count = len(next(iter(arguments.values())))
    outputs = [run(batch.tree) for batch in _batches(Batch.of(arguments, count), size)]
    parts = list(map(trees.tensors, outputs))
    rows = {path: [part[path] for part in parts] for path, x in parts[0].items() if x.shape[:1] == (size,)}
    return trees.substitute(outputs[0], {path: torch.cat(each)[:count] for path, each in rows.items()})


def prepare_in_batches(prepare: Callable[[Batch], Batch], size: int, samples: Batch) -> Batch:
    first, *others = map(prepare, _batches(samples, size))
    return first.join(*others).take(range(samples.size))


def _batches(samples: Batch, size: int) -> Iterator[Batch]:
    """The last is filled up with its last sample."""
    for start in range(0, samples.size, size):
        yield samples.take([min(row, samples.size - 1) for row in range(start, start + size)])


class Recomputed(torch.autograd.Function):
    """A call that keeps no activations, and is made again for the backward pass. So memory holds one window's."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[Tensor], Tensor], window: Tensor) -> Tensor:
        ctx.run, ctx.window = run, window.detach()
        return run(window.clone())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        if not gradients[0].any():  # most windows lie outside the structure
            return None, torch.zeros_like(ctx.window)
        with torch.enable_grad():
            window = ctx.window.clone().requires_grad_()
            return None, torch.autograd.grad(ctx.run(window.clone()), window, gradients[0])[0]
