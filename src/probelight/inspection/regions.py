"""Turns object masks or boxes, from the batch or from the user, into masks on the input's grid."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ArgumentError, unknown
from probelight.inspection import names

# A field of the batch by name or position, a function of the batch, or one mask for all samples.
# The function comes first, so that LightningCLI takes an import path for one.
RegionSpec = Callable[[Any], Any] | str | int | Tensor


def region_fields(batch: Batch) -> list[trees.Path]:
    """The batch's fields that are named like masks or boxes."""
    return [path for path in batch.fields if path and names.is_region(path[-1])]


def regions_in(batch: Batch, spec: RegionSpec | None, grid: tuple[int, ...], option: str) -> Tensor:
    """The masks `(batch, *grid)` that `spec` points to. Without a `spec`, the field is found by its name.

    `option` is the argument's name, for error messages.
    """
    if isinstance(spec, Tensor):
        found: Any = spec.expand(batch.size, *spec.shape)
    elif callable(spec):
        found = spec(batch.tree)
    else:
        aliases = {path: (trees.dotted(path), *path[-1:]) for path in batch.fields}
        paths = region_fields(batch) if spec is None else [path for path in aliases if spec in aliases[path]]
        if not paths and spec is None:
            raise ArgumentError(f"The batch has no field named like masks or boxes. Name it with `{option}=`.")
        if not paths:
            raise unknown(f"`{option}` field", str(spec), map(trees.dotted, aliases))
        found = batch.fields[paths[0]]
    return as_masks(found, batch.size, grid, option)


def as_masks(regions: Any, size: int, grid: tuple[int, ...], option: str = "masks") -> Tensor:
    """Boolean masks on `grid`, from each sample's masks of any resolution or boxes (left, top, right, bottom)."""
    if not hasattr(regions, "__len__") or len(regions) != size:
        raise ArgumentError(f"`{option}` must give masks or boxes for each of the {size} samples.")
    return torch.stack([_mask(torch.as_tensor(region).cpu(), grid, option) for region in regions])


def _mask(region: Tensor, grid: tuple[int, ...], option: str) -> Tensor:
    if len(grid) == 2 and region.ndim <= 2 and region.shape[-1:] == (4,) and region.shape != grid:
        left, top, right, bottom = region.reshape(-1, 4, 1, 1).unbind(1)
        if bool(((right < left) | (bottom < top)).any()) or (region.numel() and 0 < float(region.max()) <= 1):
            raise ArgumentError(
                f"`{option}` boxes must be (left, top, right, bottom) in pixels, not {region.tolist()}."
            )
        down, across = torch.arange(grid[0])[:, None] + 0.5, torch.arange(grid[1]) + 0.5
        return ((left <= across) & (across < right) & (top <= down) & (down < bottom)).any(0)
    if region.ndim - len(grid) not in (0, 1):
        raise ArgumentError(
            f"`{option}` gives shape {tuple(region.shape)} for a sample. Pass masks like {grid}, or boxes."
        )
    inside = (region > 0).reshape(-1, *region.shape[-len(grid) :]).any(0)
    return F.interpolate(inside[None, None].float(), grid, mode="nearest-exact")[0, 0].bool()
