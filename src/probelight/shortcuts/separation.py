"""The question to the data: does a sign that is blind to content pick out a class?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probelight.core.outcome import NO_LABEL
from probelight.shortcuts.cues.cue import Sides, Sign

FEWEST = 8  # samples of a class
PENALTY = 3  # for the share of the other classes that shows the sign too
UNUSUAL = 0.25  # counts for the class that is beyond a sign's usual values, while the others are not
MOST_CLASSES = 3  # for one cue, in one run
CANDIDATES = 12  # variants of a class whose parts are looked at
WEAK = 0.4  # below every cue's limit


@dataclass(frozen=True)
class Separation:
    """How well a sign sets one class apart."""

    sides: Sides
    strength: float  # from 0 to 1
    elsewhere: float  # the share of the other classes that shows the sign
    is_unusual: bool = False

    @property
    def rank(self) -> float:
        return self.strength * (1 + UNUSUAL * self.is_unusual)


def testable(classes: Tensor) -> list[int]:
    """The classes with enough samples, on their own side and on the other."""
    labels, counts = classes[classes != NO_LABEL].unique(return_counts=True)
    found: list[int] = labels[(counts >= FEWEST) & (counts.sum() - counts >= FEWEST)].tolist()
    return found


def separations(signs: Sequence[Sign], classes: Tensor, labels: Sequence[int], everywhere: float) -> list[Separation]:
    """The best separation of each of the classes that stand out most, the best first.

    Its strength is the share of the class beyond a cut, less a standard error, less `PENALTY` times the share of the
    others. That is near 1 for an artefact, and stays high if only a part of the class has it, which an area under the
    ROC curve does not.
    """
    rows = (classes != NO_LABEL).nonzero()[:, 0]
    variants = [(sign, variant) for sign in signs for variant in range(len(sign.names))]
    values, order = torch.cat([sign.values for sign in signs], 1)[rows].nan_to_num(0).T.sort(descending=True)
    is_cut = values != values.roll(-1, 1)
    counts, cuts = torch.arange(1, len(rows) + 1).float(), {}
    for label in labels:
        own = (classes[rows] == label)[order]
        hits, size = own.cumsum(1), int(own[0].sum())
        shares = _lower_bound(torch.arange(size + 1).float() / size, size)[hits]
        cuts[label] = (shares - PENALTY * (counts - hits + 0.5) / (len(rows) - size)).where(is_cut, -PENALTY).max(1)

    def separation(label: int, column: int) -> list[Separation]:
        (sign, variant), ranked, end = variants[column], rows[order[column]], int(cuts[label].indices[column]) + 1
        own = classes[ranked] == label
        sides = Sides(label, ranked[:end][own[:end]], ranked[end:][~own[end:]], sign.names[variant], variant)
        if not len(sides.carriers) or not len(sides.others):
            return []
        strength = max(float(cuts[label].values[column]), 0) * _evenness(sign, sides, everywhere)
        carrier, other = (float(sign.values[side, variant].median()) for side in (sides.carriers, sides.others))
        if sign.are_directions:
            furthest = (sign.values[sides.carriers].mean(0) - sign.values[sides.others].mean(0)).argmax()
            sides = replace(sides, name=sign.names[int(furthest)])
        return [Separation(sides, strength, 1 - len(sides.others) / int((~own).sum()), carrier > sign.usual >= other)]

    found = []
    for label in sorted(labels, key=lambda label: -float(cuts[label].values.max()))[:MOST_CLASSES]:
        best, columns = cuts[label].values.topk(min(CANDIDATES, len(variants)))
        columns = columns[: max(int((best >= WEAK).sum()), 1)]
        candidates = [one for column in columns.tolist() for one in separation(label, column)]
        found += sorted(candidates, key=lambda one: -one.rank)[:1]
    return sorted(found, key=lambda one: -one.rank)


def _lower_bound(shares: Tensor, count: int) -> Tensor:
    """Wilson's bound at one standard error."""
    return (shares + 0.5 / count - (shares * (1 - shares) / count + 0.25 / count**2).sqrt()) / (1 + 1 / count)


def _evenness(sign: Sign, sides: Sides, everywhere: float) -> float:
    """1 if every part of the carriers shows the sign, falling to 0 where one part shows nothing."""
    if sign.parts is None:
        return 1
    own, other = (sign.parts[rows, sides.variant].T.contiguous() for rows in (sides.carriers, sides.others))
    other = other.sort().values
    below = torch.searchsorted(other, own) + torch.searchsorted(other, own, right=True)
    area = float(below.float().mean(1).min()) / (2 * other.shape[1])
    return min(max((area - 0.5) / (everywhere - 0.5), 0), 1) ** 2
