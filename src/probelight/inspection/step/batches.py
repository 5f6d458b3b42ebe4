"""Replaying a step that works only at its own batch size, such as one that takes a bag or slides a window."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch


def in_batches(run: Callable[[Any], Any], size: int, arguments: dict[Any, Any]) -> Any:
    """Runs `size` samples at a time, and joins the results. The last batch is filled up with its last sample."""
    count = len(next(iter(arguments.values())))
    batch, parts = Batch.of(arguments, count), []
    for start in range(0, count, size):
        output = run(batch.take([min(row, count - 1) for row in range(start, start + size)]).tree)
        parts.append(trees.tensors(output))
    rows = {path: [part[path] for part in parts] for path, x in parts[0].items() if x.shape[:1] == (size,)}
    return trees.substitute(output, {path: torch.cat(each)[:count] for path, each in rows.items()})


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
