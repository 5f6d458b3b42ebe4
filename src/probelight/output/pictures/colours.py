"""Colour scales whose lightness changes evenly: a sequential one, and a diverging one for signed maps."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probelight.core.attribution import Attribution

Pixels = NDArray[np.uint8]
Colour = tuple[int, int, int]

PAPER: Colour = (255, 255, 255)
INK: Colour = (32, 33, 36)
FAINT: Colour = (105, 110, 118)
CARD: Colour = (222, 226, 232)
MISTAKE: Colour = (190, 28, 38)

CLIPPED = 0.005  # the share of a map that may lie above its scale, so that a few outliers do not hide the rest


@cache
def colour_table(signed: bool) -> Pixels:
    """The 256 RGB colours of the diverging scale if `signed`, else of the sequential one."""
    from matplotlib import colormaps  # importing it takes a while

    table: Pixels = colormaps["RdBu_r" if signed else "inferno"](np.linspace(0, 1, 256), bytes=True)[:, :3]
    return table


def is_signed(attribution: Attribution) -> bool:
    return attribution.signed_heatmap is not None


def scaled(maps: Tensor) -> Tensor:
    """Scales each map on its own into -1 to 1. Zero stays in place, and outliers are clipped."""
    maps = maps.float().nan_to_num(0, 0, 0)
    sizes = maps.abs().flatten(1)
    largest = sizes.topk(int(CLIPPED * sizes.shape[1]) + 1, sorted=False).values
    top = torch.where(largest.amin(1) > 0, largest.amin(1), largest.amax(1))
    return (maps / top.view(-1, *[1] * (maps.ndim - 1))).nan_to_num(0).clamp(-1, 1)


def colourise(levels: Tensor, signed: bool) -> Pixels:
    """The RGB colours for values that `scaled` gave."""
    position = (levels + 1) / 2 if signed else levels
    return colour_table(signed).take((position * 255).round().byte().numpy(), axis=0)
