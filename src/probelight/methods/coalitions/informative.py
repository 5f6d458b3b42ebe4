"""Bayesian choice of KernelSHAP's coalitions, and the posterior mean of the Shapley values.

A coalition's lead, its score minus its complement's, is modelled as a Gaussian process: a linear part with a wide
prior, and interactions that shrink with their order. Shapley values are linear in the leads, so their posterior has a
closed form.
"""

import math

import numpy as np
import torch
from torch import Tensor

# Errors were near their lowest from 4 to 8, on images and tables of 16 to 100 groups.
INTERACTION = 5.0
LINEAR = 100.0  # the variance of the linear part, where that of the rest is 1


def most_informative(candidates: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Chooses `count` candidates, the full coalition first. Also returns the matrix from their leads to the values."""
    signs, prior = candidates.double() * 2 - 1, _covariance_with_values(candidates)
    chosen = _choose(signs, prior, count, generator)
    signs = signs[chosen]
    solver = torch.linalg.solve(_covariance(signs, signs), prior[chosen]).T
    # Undo the prior's shrinkage of the linear part, so that linear models are exact.
    missing = torch.eye(signs.shape[1], dtype=torch.float64) - solver @ signs
    return candidates[chosen], solver + missing @ torch.linalg.pinv(signs, rtol=1e-10)


def _choose(signs: Tensor, prior: Tensor, count: int, generator: torch.Generator) -> list[int]:
    """Greedily picks the coalitions that lower the values' variance most, by a pivoted Cholesky decomposition."""
    shared, variance = prior.clone(), signs.new_full((len(signs),), 1 + LINEAR)
    factors, chosen = signs.new_empty(count, len(signs)), [0]
    # Break ties with seeded noise, because rounding differs between machines.
    favour = 1 + 1e-4 * torch.rand(len(signs), generator=generator, dtype=torch.float64)
    for done in range(count - 1):
        last = chosen[-1]
        deviation = variance[last].sqrt()
        factors[done] = (
            _covariance(signs, signs[last, None])[:, 0] - factors[:done, last] @ factors[:done]
        ) / deviation
        shared.addr_(factors[done], shared[last] / deviation, alpha=-1)
        variance -= factors[done].square()
        variance[last] = -torch.inf
        chosen.append(int((favour * shared.square().sum(1) / variance).where(variance > 0, -1).argmax()))
    return chosen


def _covariance(first: Tensor, second: Tensor) -> Tensor:
    likeness = first @ second.T / first.shape[1]
    return LINEAR * likeness + (INTERACTION * likeness).sinh() / math.sinh(INTERACTION)


def _covariance_with_values(coalitions: Tensor) -> Tensor:
    """The prior covariance of each coalition's lead with each Shapley value, by quadrature over one variable."""
    players, sizes = coalitions.shape[1], coalitions.sum(1, keepdim=True)
    nodes, weights = map(torch.tensor, np.polynomial.legendre.leggauss(32))
    rate = INTERACTION / players
    member, other = math.cosh(rate) + nodes * math.sinh(rate), math.cosh(rate) - nodes * math.sinh(rate)
    product = member**sizes * other ** (players - sizes) * weights * math.sinh(rate) / math.sinh(INTERACTION) / 2
    inside, outside = ((product / factor).sum(1, keepdim=True) + LINEAR / players for factor in (member, other))
    return torch.where(coalitions, inside, -outside)
