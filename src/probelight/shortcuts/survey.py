"""Reads the cues' signs in the samples, and turns those that pick out a class into leads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probelight.isolation.context import without_autocast
from probelight.shortcuts import thresholds
from probelight.shortcuts.cues.cue import Cue, InForm, Sign
from probelight.shortcuts.reliance import Lead
from probelight.shortcuts.separation import Separation, separations, testable
from probelight.shortcuts.swapping import Intervention, RowSwap

CHUNK = 2**20  # values that are read at once


@dataclass(frozen=True)
class Clue:
    """A cue, and the class that it sets apart."""

    cue: Cue
    separation: Separation
    doubt: float = 1  # scales the suspicion, where more than the separation is needed

    @property
    def suspicion(self) -> float:
        return min(self.separation.strength / self.cue.limit, 1) * min(self.doubt, 1)


class Survey:
    """The data's side of the search. `outside` keeps a swap off what the user expects."""

    def __init__(self, intervention: Intervention, outside: Callable[[RowSwap], RowSwap]) -> None:
        self.intervention, self.samples, self.outside = intervention, intervention.samples, outside
        self.labels = testable(intervention.classes)

    def clues(self, cue: Cue) -> list[Clue]:
        """The classes that this cue gives away or, if there are none, the one that comes closest."""
        found = [Clue(cue, one) for one in self.separations(cue, self.labels)]
        most = 1 if cue.has_opposite and len(self.labels) == 2 else None
        return [clue for clue in found if clue.suspicion >= 1][:most] or found[:1]

    def separations(self, cue: Cue, labels: Sequence[int], samples: Tensor | None = None) -> list[Separation]:
        signs = _signs(cue, self.samples if samples is None else samples)
        return separations(signs, self.intervention.classes, labels, cue.everywhere)

    def lead(self, clue: Clue) -> Lead:
        cue, sides = clue.cue, clue.separation.sides
        swap = cue.swap_for(self.samples, sides)
        remedy = InForm(self.intervention.form, swap)
        by_rows = self.outside(self.intervention.by_rows(remedy))
        measured = (thresholds.BLIND, clue.suspicion, clue.separation.elsewhere)
        return Lead(cue.describe(swap, sides), sides, by_rows, remedy, *measured, cue.moves_padding)

    def explains(self, first: Clue, second: Clue) -> bool:
        """Whether the second clue is gone once the first one's carriers lose their cue, as a red caption's cast is."""
        sides, samples = first.separation.sides, self.samples.clone()
        swap, step = first.cue.swap_for(samples, sides), _rows_in_chunk(samples)
        donors = sides.others[torch.arange(len(sides.carriers)) % len(sides.others)]
        for rows, others in zip(sides.carriers.split(step), donors.split(step), strict=True):
            with without_autocast(samples.device):
                samples[rows] = swap(samples[rows], samples[others])
        left = self.separations(second.cue, [second.separation.sides.label], samples)
        return not left or left[0].strength < max(second.cue.limit, 0.7 * second.separation.strength)


def _rows_in_chunk(samples: Tensor) -> int:
    return max(CHUNK // samples[0].numel(), 1)


def _signs(cue: Cue, samples: Tensor) -> list[Sign]:
    """The signs of all samples, on the CPU."""
    with without_autocast(samples.device):
        chunks = [cue.signs(chunk) for chunk in samples.split(_rows_in_chunk(samples))]

    def joined(tensors: list[Tensor | None]) -> Tensor | None:
        return None if tensors[0] is None else torch.cat([x for x in tensors if x is not None]).cpu()

    return [
        replace(same[0], values=torch.cat([x.values for x in same]).cpu(), parts=joined([x.parts for x in same]))
        for same in zip(*chunks, strict=True)
    ]
