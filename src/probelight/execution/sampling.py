"""Streaming a weighted sum of gradients at many points. Memory does not depend on their number."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.rows import widened
from probelight.execution.baselines import scores_at
from probelight.execution.passes import Passes

# (rows, draws) -> the points `(draws, rows, *input shape)`, and what the gradient at each is multiplied by
Points = Callable[[slice, slice], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Estimate:
    """A weighted sum of gradients, with its sampling error."""

    values: Tensor
    error: Tensor | None  # estimated, relative to the length of each sample's values


def sum_gradients(passes: Passes, points: Points, weights: Tensor, neighbours: Tensor | None = None) -> Estimate:
    """The sum over draws of weight x factor x gradient.

    `neighbours` marks the draws that follow a like one, such as the next step on a path. Half the squared difference
    between the two estimates the variance of one, and from that comes the error of the sum.
    """
    total = widened(torch.zeros_like(passes.inputs))
    previous = torch.zeros_like(total)
    variance = total.new_zeros(len(total))
    weights = weights.to(total)
    compared = torch.zeros_like(weights) if neighbours is None else neighbours.to(weights)
    for rows, draws in passes.blocks(len(weights)):
        inputs, factor = points(rows, draws)
        terms = passes.gradients(inputs, rows)
        terms = terms if factor is None else terms * factor
        total[rows] += torch.tensordot(weights[draws], terms, 1)
        if neighbours is not None:
            steps = terms.diff(dim=0, prepend=previous[None, rows])
            variance[rows] += compared[draws] @ steps.flatten(2).square().sum(2) / 2
            previous[rows] = terms[-1]
    if neighbours is None or not neighbours.any():
        return Estimate(total, None)
    spread = (variance / compared.sum() * weights.square().sum()).sqrt()
    return Estimate(total, relative(spread, total.flatten(1).norm(dim=1)))


def along_paths(passes: Passes, baselines: Tensor, which: Tensor, fractions: Tensor) -> Points:
    """Draw k lies `fractions[k]` of the way from baseline `which[k]` to the sample."""
    which = which.to(baselines.device)
    fractions = fractions.to(baselines).view(-1, *[1] * baselines.ndim)

    def points(rows: slice, draws: slice) -> tuple[Tensor, Tensor]:
        start = baselines[which[draws], None]
        change = passes.inputs[rows] - start
        return torch.addcmul(start, fractions[draws], change), change

    return points


def completeness_error(passes: Passes, values: Tensor, baselines: Tensor) -> Tensor:
    """The `gap` between the values' sum and the change in the score from the baselines."""
    return gap(values, passes.shared.score - scores_at(passes, baselines).mean(0))


def gap(values: Tensor, change: Tensor) -> Tensor:
    """How far each sample's values are from summing to `change`, relative to it."""
    return relative((values.flatten(1).sum(1) - change).abs(), change.abs())


def relative(error: Tensor, size: Tensor) -> Tensor:
    """`error / size`, where 0 / 0 is 0."""
    return torch.where(error == 0, 0, error / size)
