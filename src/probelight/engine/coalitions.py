"""Which coalitions KernelSHAP evaluates, and the Shapley values that follow from their scores.

The design is that of Musco and Witter (arXiv 2410.01917): each coalition comes with its complement, none comes twice,
and every size gets the same share of the budget. With room for all of them the result is exact.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import torch
from torch import Tensor

from probelight.engine.randomness import private_generator


@dataclass(frozen=True)
class Design:
    coalitions: Tensor  # (coalitions, players); the first is the empty one and the second the full one
    solver: Tensor  # from their scores to the Shapley values

    def shapley_values(self, scores: Tensor) -> Tensor:
        return (self.solver @ scores.cpu().double()).to(scores)


@lru_cache(maxsize=32)
def design(players: int, budget: int, seed: int) -> Design:
    generator = private_generator(seed, players)
    halves, weights = [torch.zeros(0, players, dtype=torch.bool)], []
    for size, count in _allot(players, budget // 2).items():
        halves.append(_distinct(players, size, count, generator))
        # The Shapley kernel's total for this size, shared among the coalitions that stand for it.
        weights += [1 / (size * (players - size) * count * (2 if 2 * size == players else 1))] * count
    half, root = torch.cat(halves), torch.tensor(weights, dtype=torch.float64).sqrt()
    # Regressing on the centred coalitions leaves the sum alone, which is then fixed exactly. For a pair, only the
    # difference between its two scores matters.
    share = half.double().mean(1)
    fit = torch.linalg.pinv(root[:, None] * (half.double() - share[:, None]), rtol=1e-10) * root / 2
    whole = (1 / players - fit @ (2 * share - 1))[:, None]
    ends = torch.tensor([[False], [True]]).expand(2, players)
    return Design(torch.cat([ends, half, ~half]), torch.cat([-whole, whole, fit, -fit], 1))


def _available(players: int, size: int) -> int:
    """Pairs whose smaller coalition has this size."""
    return math.comb(players, size) // (2 if 2 * size == players else 1)


def _allot(players: int, pairs: int) -> dict[int, int]:
    """Even shares for the sizes. What a size cannot use goes to the others."""
    sizes = sorted(range(1, players // 2 + 1), key=lambda size: _available(players, size))
    counts = {}
    for done, size in enumerate(sizes):
        counts[size] = min(_available(players, size), -(-pairs // (len(sizes) - done)))
        pairs -= counts[size]
    return {size: count for size, count in counts.items() if count}


def _distinct(players: int, size: int, count: int, generator: torch.Generator) -> Tensor:
    # Of two halves, the one with the first player stands for the pair.
    fixed = int(2 * size == players)
    free, picks = players - fixed, size - fixed
    if _available(players, size) <= 4 * count:
        every = torch.tensor(list(combinations(range(free), picks)), dtype=torch.long)
        members = every[torch.randperm(len(every), generator=generator)[:count]]
    else:
        members = torch.zeros(0, picks, dtype=torch.long)
        while len(members) < count:
            drawn = torch.rand(count - len(members), free, generator=generator).topk(picks).indices
            members = torch.cat([members, drawn.sort().values]).unique(dim=0)
    chosen = torch.zeros(count, players, dtype=torch.bool).scatter_(1, members + fixed, True)
    chosen[:, :fixed] = True
    return chosen
