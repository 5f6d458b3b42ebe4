"""Streaming a weighted sum of gradients at many points. Memory does not depend on their number."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.rows import sent, sent_like, widened
from probelight.execution.baselines import scores_at
from probelight.execution.passes import Passes
from probelight.isolation.patches import without_tf32

MOST_COARSE = 128  # random draws. With more, rounding could outweigh their noise.

# (rows, draws) -> the points `(draws, rows, *input shape)`, and what the gradient at each is multiplied by
Points = Callable[[slice, slice], tuple[Tensor, Tensor | None]]
# Adds up the elements of terms `(n, *input shape)` that the result need not tell apart.
Pooling = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class Estimate:
    """A weighted sum of gradients, with its sampling error."""

    values: Tensor
    error: Tensor | None  # estimated, relative to the norm of each sample's values


def sum_gradients(
    passes: Passes,
    points: Points,
    weights: Tensor,
    neighbours: Tensor | None = None,
    trend: Tensor | None = None,
    pooled: Pooling = None,
) -> Estimate:
    """The sum over draws of weight x factor x gradient.

    `neighbours` marks the draws that follow a like one, such as the next step on a path. Half the squared difference
    between the two estimates the variance of one, and from that comes the error of the sum.

    Evenly spaced draws also pass `trend`, the weights of a second sum that estimates the error from their offset.
    """
    total = widened(torch.zeros_like(passes.inputs))
    total = total if pooled is None else pooled(total)
    coarse, weights = neighbours is not None and len(weights) <= MOST_COARSE, sent_like(weights, total)
    error = _ErrorMeter(total, weights, neighbours, trend) if neighbours is not None and neighbours.any() else None
    for rows, draws in passes.blocks(len(weights)):
        inputs, factor = points(rows, draws)
        with nullcontext() if passes.plan.deep else without_tf32():
            terms = passes.gradients(inputs, rows, coarse)
        terms = terms if factor is None else terms * factor
        terms = terms if pooled is None else torch.unflatten(pooled(terms.flatten(0, 1)), 0, terms.shape[:2])
        total[rows] += torch.tensordot(weights[draws], terms, 1)
        if error is not None:
            error.add(rows, draws, terms.flatten(2))
    return Estimate(total, None if error is None else relative(error.norm(), total.flatten(1).norm(dim=1)))


class _ErrorMeter:
    """Estimates the error of `sum_gradients` from the differences between neighbouring draws."""

    def __init__(self, total: Tensor, weights: Tensor, neighbours: Tensor, trend: Tensor | None) -> None:
        triples = neighbours & neighbours.roll(1)
        self.has_triples = trend is not None and bool(triples.any())
        self.weights, self.pairs, self.triples = weights, sent_like(neighbours, weights), sent_like(triples, weights)
        self.trend = torch.zeros_like(weights) if trend is None else sent_like(trend, weights)
        self.last_term, self.last_step, self.offset_error = total.new_zeros(3, *total.flatten(1).shape)
        self.squares, self.products = total.new_zeros(2, len(total))

    def add(self, rows: slice, draws: slice, terms: Tensor) -> None:
        steps = terms.diff(dim=0, prepend=self.last_term[None, rows])
        self.squares[rows] += self.pairs[draws] @ steps.square().sum(2)
        if self.has_triples:
            earlier = torch.cat([self.last_step[None, rows], steps[:-1]])
            self.products[rows] += self.triples[draws] @ (steps * earlier).sum(2)
        self.offset_error[rows] += torch.tensordot(self.trend[draws], terms, 1)
        self.last_term[rows], self.last_step[rows] = terms[-1], steps[-1]

    def norm(self) -> Tensor:
        variance = self.squares / self.pairs.sum() / 2
        if self.has_triples:
            # Independent noise makes successive steps oppose each other. The rest is a random walk along the path,
            # of whose variance even spacing leaves a sixth.
            noise = (-self.products / self.triples.sum()).clamp(min=0).minimum(variance)
            variance = noise + (variance - noise) / 6
        return torch.sqrt(variance * self.weights.square().sum() + self.offset_error.square().sum(1))


def along_paths(passes: Passes, baselines: Tensor, which: Tensor, fractions: Tensor) -> Points:
    """Draw k lies `fractions[k]` of the way from baseline `which[k]` to the sample."""
    which = sent(which, baselines.device)
    fractions = sent_like(fractions, baselines).view(-1, *[1] * baselines.ndim)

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
