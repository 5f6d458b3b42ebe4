"""Frame: bars, a border, a vignette or filled corners."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.rows import spaced
from probelight.shortcuts.cues.cue import Cue, Sides, Sign, Swap
from probelight.shortcuts.cues.pictures import FixedPlace, Levels, corners, interior, logarithm

EDGE, CORNER = 0.015, 0.06  # of a side
LEAST_SWAPPED, MOST_SWAPPED = 0.08, 0.3
PLACES = ("a {} top edge", "a {} bottom edge", "a {} left edge", "a {} right edge", "{} corners")


@dataclass(frozen=True)
class Frame(Cue):
    """The edges and corners are measured against the picture's interior."""

    levels: Levels
    on_blank: bool  # where objects stand on a blank background, the edges only tell how far they reach

    name = "frame"
    limit = 0.45

    def signs(self, samples: Tensor) -> list[Sign]:
        if self.on_blank:
            return [Sign(["filled corners"], 1 - _has_blank_corners(samples, self.levels).float()[:, None])]
        step = max(min(samples.shape[-2:]) // 16, 1)
        inside = self.levels.natural(interior(samples)[..., ::step, ::step].flatten(2))
        level, spread = inside.mean((1, 2)), logarithm(inside.std(2).mean(1))
        signs = []
        for place, parts in zip(PLACES, map(self.levels.natural, _places(samples)), strict=True):
            light = parts.mean((1, 3))
            plain = -logarithm((parts - parts.mean((2, 3), keepdim=True)).abs().mean((1, 3)))
            # An edge must be so in itself too, and not only beside an interior that differs.
            for look, against, own, usual in (
                ("plain", plain + spread[:, None], plain, 3),
                ("dark", level[:, None] - light, -light, 0.15),
                ("light", light - level[:, None], light, 0.15),
            ):
                # Bars fill the corners too, so only an edge counts as unusual, and gives them their name.
                usual = torch.inf if place == PLACES[-1] else usual
                signs.append(
                    Sign([place.format(look)], against.amin(1, True), torch.cat([against, own], 1)[:, None], usual)
                )
        return signs

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        """Swaps the outer part, and goes as deep as the carriers are alike or differ from the others."""
        (own_spread, own), (spread, mean) = (
            torch.std_mean(samples[rows[:32]], 0, correction=0) for rows in (sides.carriers, sides.others)
        )
        differs = ((own_spread < spread / 3) | ((own - mean).abs() > spread)).any(0).float()
        differs = F.max_pool2d(differs.reshape(-1, *samples.shape[-2:]), 3, 1, 1).view(samples.shape[2:]).cpu() > 0
        rows, columns = ((torch.arange(side).float() + 0.5) / side for side in samples.shape[-2:])
        depth = torch.minimum(rows.minimum(1 - rows)[:, None], columns.minimum(1 - columns))
        return FixedPlace((depth < LEAST_SWAPPED) | (differs & (depth < MOST_SWAPPED)))


def are_on_blank(samples: Tensor) -> bool:
    """Whether these are pictures of objects on a blank background, as in MNIST or a scan."""
    some = samples[spaced(len(samples), 32)]
    return samples.ndim > 3 and bool(_has_blank_corners(some, Levels.of(some)).float().mean() > 0.8)


def _has_blank_corners(pictures: Tensor, levels: Levels) -> Tensor:
    """Whether most corners of each picture are evenly black or white."""
    values = levels.natural(corners(pictures, CORNER))
    blank: Tensor = ((values.amax((1, 3)) < 0.03) | (values.amin((1, 3)) > 0.97)).sum(1) >= 3
    return blank


def _places(pictures: Tensor) -> list[Tensor]:
    """Each edge in quarters, and the four corners, as `(batch, channels, 4, values)`."""
    height, width = (max(round(EDGE * side), 1) for side in pictures.shape[-2:])
    strips = [
        pictures[..., :height, :],
        pictures[..., -height:, :],
        pictures[..., :width].mT,
        pictures[..., -width:].mT,
    ]
    edges = [x[..., : x.shape[-1] // 4 * 4].unflatten(-1, (4, -1)).movedim(-2, 2).flatten(3) for x in strips]
    return [*edges, corners(pictures, CORNER)]
