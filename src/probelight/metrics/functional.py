"""Statistics of heatmaps `(batch, *grid)`. Each gives a value per sample, and NaN where a map is empty or not finite.

A `mask` marks the positions that are not padding. Heatmaps are zero on padding.
"""

import math

import numpy as np
import torch
from torch import Tensor

from probelight.core.intervals import half_width
from probelight.core.rows import widened

BORDER_WIDTH = 0.1  # of each axis, at both ends


def is_nonfinite(heatmap: Tensor) -> Tensor:
    return ~heatmap.flatten(1).sum(1).isfinite()


def is_empty(heatmap: Tensor) -> Tensor:
    return heatmap.flatten(1).sum(1) == 0


def shares(heatmap: Tensor) -> Tensor:
    """The flattened maps, each scaled to sum to 1."""
    flat = heatmap.flatten(1)
    total = flat.sum(1, keepdim=True)
    return flat / total.where(total.isfinite(), torch.nan)


def entropy(heatmap: Tensor, mask: Tensor | None = None) -> Tensor:
    """The normalised entropy: 0 for a single point, 1 for a uniform map."""
    mass = shares(heatmap)
    return -torch.xlogy(mass, mass).sum(1) / _positions(heatmap, mask).clamp(min=2).log()


def gini(heatmap: Tensor, mask: Tensor | None = None) -> Tensor:
    """The Gini coefficient: 0 for a uniform map, nearly 1 for a single point."""
    mass = widened(shares(heatmap)).detach()
    ordered = torch.from_numpy(np.sort(mass.numpy())) if mass.is_cpu else mass.sort().values  # NumPy sorts faster
    rank = torch.arange(ordered.shape[1], 0, -1, dtype=ordered.dtype, device=ordered.device)
    positions = _positions(heatmap, mask)
    return (positions + 1 - 2 * ordered @ rank) / positions


def border_mass(heatmap: Tensor, mask: Tensor | None = None) -> Tensor:
    """The fraction of the map in the outer tenth of any axis. A uniform map of an image has 0.36."""
    inside = torch.ones_like(heatmap, dtype=torch.bool)
    for axis, size in enumerate(heatmap.shape[1:], start=1):
        length = torch.tensor(size) if mask is None else mask.sum(axis, keepdim=True)
        width = (length * BORDER_WIDTH).round().clamp(min=1)
        place = torch.arange(size, device=heatmap.device).view(-1, *[1] * (heatmap.ndim - axis - 1))
        inside &= (place >= width) & (place < length - width)
    return (shares(heatmap) * ~inside.flatten(1)).sum(1)


def magnitude(heatmap: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of the map, in the method's own units."""
    mean = heatmap.flatten(1).sum(1) / _positions(heatmap, mask)
    return mean.where((mean > 0) & mean.isfinite(), torch.nan)


def drift(heatmap: Tensor, previous: Tensor) -> Tensor:
    """The total variation distance: 0 for the same map at any scale, 1 for maps that do not overlap."""
    return (shares(heatmap) - shares(previous)).abs().sum(1) / 2


def agreement(heatmap: Tensor, other: Tensor, mask: Tensor | None = None) -> Tensor:
    """Pearson's correlation between two maps."""
    positions = _positions(heatmap, mask)[:, None]
    first, second = (
        (shares(maps) * positions - 1) * (1 if mask is None else mask.flatten(1)) for maps in (heatmap, other)
    )
    return (first * second).sum(1) / (first.square().sum(1) * second.square().sum(1)).sqrt()


def _positions(heatmap: Tensor, mask: Tensor | None) -> Tensor:
    """The number of positions in each map, without padding."""
    if mask is None:
        return heatmap.new_full((len(heatmap),), math.prod(heatmap.shape[1:]))
    return mask.flatten(1).sum(1).to(heatmap)


def where_usable(heatmap: Tensor, values: Tensor | None) -> Tensor:
    """`values`, with NaN for each sample whose map is empty or not finite. All NaN if `values` is None."""
    return torch.where(is_empty(heatmap) | is_nonfinite(heatmap), torch.nan, torch.nan if values is None else values)


def pointing_game(heatmap: Tensor, objects: Tensor) -> Tensor:
    """1 if the map's peak lies on the object, else 0. With tied peaks, the fraction of them that do."""
    flat = heatmap.flatten(1)
    highest = flat == flat.amax(1, keepdim=True)
    return _on_objects(heatmap, objects, (highest & objects.flatten(1)).sum(1) / highest.sum(1))


def mass_inside(heatmap: Tensor, objects: Tensor) -> Tensor:
    """The fraction of the map that lies on the object."""
    return _on_objects(heatmap, objects, (shares(heatmap) * objects.flatten(1)).sum(1))


def iou(heatmap: Tensor, objects: Tensor, threshold: float = 0.2) -> Tensor:
    """Intersection over union of the object and the positions that reach `threshold` of the map's highest."""
    flat, inside = heatmap.flatten(1), objects.flatten(1)
    strong = flat >= threshold * flat.amax(1, keepdim=True)
    return _on_objects(heatmap, objects, (strong & inside).sum(1) / (strong | inside).sum(1))


def _on_objects(heatmap: Tensor, objects: Tensor, values: Tensor) -> Tensor:
    """`values`, with NaN for samples without a usable map or without an object."""
    return where_usable(heatmap, values).where(objects.flatten(1).any(1), torch.nan)


def beats_chance(faithfulness: Tensor) -> bool:
    """Whether the mean of these finite values is above 0, by a one-sided t-test at 5%."""
    return float(faithfulness.mean()) > (half_width(faithfulness, 0.9) if len(faithfulness) > 1 else 0)
