"""What the cues of images, volumes and spectrograms share. A volume counts as a stack of slices."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.rows import sent_like
from probelight.shortcuts.cues.cue import Description

MARGIN = 0.16  # of each side is the frame's, so that bars pass for no colour or texture
SMALLEST = 16  # pixels on a side


@dataclass(frozen=True)
class Levels:
    """Each channel's black and white: its extremes over many samples. They undo any normalisation."""

    black: Tensor
    white: Tensor

    @classmethod
    def of(cls, samples: Tensor) -> "Levels":
        values, shape = samples.flatten(2), (-1, *[1] * (samples.ndim - 2))
        black, white = values.amin(2).nan_to_num(torch.inf).amin(0), values.amax(2).nan_to_num(-torch.inf).amax(0)
        return cls(black.view(shape), white.view(shape))

    def natural(self, samples: Tensor) -> Tensor:
        """Values `(batch, channels, ...)` on the scale from 0 to 1."""
        black, white = (x.view(-1, *[1] * (samples.ndim - 2)) for x in (self.black, self.white))
        return (samples - black).div_(white - black).nan_to_num_(0, 0, 0)


def within_range(changed: Tensor, recipients: Tensor, donors: Tensor) -> Tensor:
    """Clips changed samples to the values that real ones take."""
    own, given = Levels.of(recipients), Levels.of(donors)
    return changed.clamp(own.black.minimum(given.black), own.white.maximum(given.white))


def interior(pictures: Tensor) -> Tensor:
    rows, columns = (round(MARGIN * side) for side in pictures.shape[-2:])
    return pictures[..., rows : -rows or None, columns : -columns or None]


def corners(pictures: Tensor, share: float = MARGIN) -> Tensor:
    """The four corners, as `(batch, channels, 4, values)`."""
    height, width = (max(round(share * side), 2) for side in pictures.shape[-2:])
    ends = [(slice(size), slice(-size, None)) for size in (height, width)]
    return torch.stack([pictures[..., rows, columns].flatten(2) for rows in ends[0] for columns in ends[1]], 2)


def in_parts(pictures: Tensor) -> Tensor:
    """Cuts pictures into three by three parts, as `(batch, channels, 9, values)`."""
    height, width = (side // 3 for side in pictures.shape[-2:])
    cut = pictures[..., : 3 * height, : 3 * width].reshape(*pictures.shape[:2], -1, 3, height, 3, width)
    return cut.permute(0, 1, 3, 5, 2, 4, 6).reshape(*pictures.shape[:2], 9, -1)


def smoothed(samples: Tensor, axes: int = 2, reach: int = 1) -> Tensor:
    """Blurs the last `axes` with the weights 1, 2, 1 at a distance of `reach`."""
    for axis in range(-axes, 0):
        size = samples.shape[axis]
        if size > reach:
            ends = samples.narrow(axis, 0, reach), samples.narrow(axis, size - reach, reach)
            padded = torch.cat([ends[0], samples, ends[1]], axis)
            samples = (padded.narrow(axis, 0, size) + padded.narrow(axis, 2 * reach, size)).add_(samples, alpha=2) / 4
    return samples


def logarithm(sizes: Tensor) -> Tensor:
    """The logarithm of sizes in pictures from 0 to 1, with a floor far below one grey level."""
    return (sizes + 2e-5).log()


@dataclass(frozen=True)
class FixedPlace:
    """The swap of one place. `mask` covers the grid, and is stretched for inputs of another size."""

    mask: Tensor

    def __call__(self, recipients: Tensor, donors: Tensor) -> Tensor:
        mask = F.interpolate(sent_like(self.mask, recipients)[None, None], recipients.shape[2:], mode="nearest-exact")
        return torch.where(mask > 0, donors, recipients)


def described_box(box: tuple[slice, ...]) -> Description:
    axes = {1: ["steps"], 2: ["rows", "columns"], 3: ["slices", "rows", "columns"]}[len(box)]
    ranges = ", ".join(f"{axis} {side.start}-{side.stop - 1}" for axis, side in zip(axes, box, strict=True))
    return Description("region", f"the region at {ranges}", {"box": [[side.start, side.stop] for side in box]})
