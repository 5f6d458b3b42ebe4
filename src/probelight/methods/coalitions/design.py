"""Which coalitions KernelSHAP evaluates, and the Shapley values that follow from their scores.

They are drawn as by Musco and Witter (arXiv 2410.01917): each comes with its complement, none comes twice, and all
sizes are drawn equally often. A small budget keeps the most informative of a larger draw. A budget that covers all
coalitions gives the exact result.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import torch
from torch import Tensor

from probelight.core.rows import sent_like, widest
from probelight.isolation.randomness import private_generator
from probelight.methods.coalitions.informative import most_informative

# Choosing takes time that grows with the cube of the budget: about a second at these limits.
MOST_CHOSEN_PAIRS = 1024
MOST_CHOSEN_PLAYERS = 256
CANDIDATES_PER_PAIR = 3


@dataclass(frozen=True)
class Design:
    """The coalitions to evaluate, and the linear map from their scores to Shapley values."""

    coalitions: Tensor  # (coalitions, players): the full one, some others, and then their complements
    solver: Tensor  # from the lead of each over its complement to the Shapley values

    def leads(self, scores: Tensor) -> Tensor:
        """Each coalition's score minus that of its complement."""
        return torch.sub(*scores.chunk(2))

    def shapley_values(self, scores: Tensor) -> Tensor:
        leads = self.leads(widest(scores))
        return (sent_like(self.solver, leads) @ leads).to(scores)


@lru_cache(maxsize=32)
def design(players: int, budget: int, seed: int) -> Design:
    """The design for `budget` evaluations of a game with this many players."""
    generator, pairs = private_generator(seed, players), budget // 2
    if pairs <= MOST_CHOSEN_PAIRS and players <= MOST_CHOSEN_PLAYERS and pairs < 2 ** (players - 1) - 1:
        half, solver = most_informative(_draw(players, CANDIDATES_PER_PAIR * pairs, generator), pairs + 1, generator)
    else:
        half = _draw(players, pairs, generator)
        solver = _regression(half[1:])
    return Design(torch.cat([half, ~half]), solver)


def _regression(half: Tensor) -> Tensor:
    """The solver of KernelSHAP's weighted least squares, given one coalition of each pair."""
    players, sizes = half.shape[1], half.sum(1)
    # The Shapley kernel's total for each size, shared among the coalitions that stand for it.
    standing = sizes.bincount()[sizes] * torch.where(2 * sizes == players, 2, 1)
    root = (sizes * (players - sizes) * standing).double().rsqrt()
    # Regressing on the centred coalitions leaves the sum alone, which is then fixed exactly.
    share = half.double().mean(1)
    fit = torch.linalg.pinv(root[:, None] * (half.double() - share[:, None]), rtol=1e-10) * root / 2
    return torch.cat([(1 / players - fit @ (2 * share - 1))[:, None], fit], 1)


def _draw(players: int, pairs: int, generator: torch.Generator) -> Tensor:
    """The full coalition, followed by the smaller coalition of each of `pairs` random complementary pairs."""
    drawn = [_distinct(players, size, count, generator) for size, count in _allot(players, pairs).items()]
    return torch.cat([torch.ones(1, players, dtype=torch.bool), *drawn])


def _available(players: int, size: int) -> int:
    """The number of pairs whose smaller coalition has this size."""
    return math.comb(players, size) // (2 if 2 * size == players else 1)


def _allot(players: int, pairs: int) -> dict[int, int]:
    """Divides `pairs` evenly among the coalition sizes. What one size cannot use goes to the others."""
    sizes = sorted(range(1, players // 2 + 1), key=lambda size: _available(players, size))
    counts = {}
    for done, size in enumerate(sizes):
        counts[size] = min(_available(players, size), -(-pairs // (len(sizes) - done)))
        pairs -= counts[size]
    return {size: count for size, count in counts.items() if count}


def _distinct(players: int, size: int, count: int, generator: torch.Generator) -> Tensor:
    """`count` different random coalitions of this size."""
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
