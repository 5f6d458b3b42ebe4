"""Tiles for volumes, video and bags: slices through a segmented structure, or else those that hold most attribution."""

from collections.abc import Collection

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import FAINT, PAPER, is_signed, scaled
from probelight.output.pictures.tiles.images import as_pixels, fitted, natural_colours, overlays, smoothed

SLICES = 3
SIDE = 112


class VolumeTiles:
    """Draws a few slices of each volume, along its shortest axis, or a few frames or instances.

    All methods show the same slices, so that they can be compared.
    """

    def __init__(self, annotated: AnnotatedSamples, attributions: Collection[Attribution]) -> None:
        volumes = natural_colours(annotated.layout.channels_first(annotated.inputs), annotated.naming.normalisation)
        grid = list(volumes.shape[2:])
        is_stack = annotated.layout.channel_axis == 2  # of whole images, each with its channels
        self.axis, self.word = (0, "image") if is_stack else (grid.index(min(grid)), "slice")
        masses = [found.heatmap.movedim(self.axis + 1, 1).sum((2, 3)) for found in attributions]
        shares = sum(
            ((x / x.sum(1, keepdim=True)).nan_to_num(0, 0, 0) for x in masses),
            torch.zeros(len(volumes), grid[self.axis]),
        )
        self.chosen = shares.topk(min(SLICES, grid[self.axis])).indices.sort().values
        if (region := annotated.outcome.region) is not None and region.ndim == 4:
            self.chosen = _through(F.interpolate(region[:, None].float(), grid)[:, 0].movedim(self.axis + 1, 1))
        self.images = fitted(self._slices(volumes), SIDE)

    def inputs(self) -> list[Image.Image]:
        return self._strips([Image.fromarray(image) for image in as_pixels(self.images)])

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        slices = fitted(smoothed(self._slices(attribution.evidence[:, None].float()), SIDE), SIDE)[:, 0]
        levels = scaled(slices.unflatten(0, self.chosen.shape)).flatten(0, 1)  # one scale for a sample's slices
        return self._strips(overlays(self.images, levels, is_signed(attribution)))

    def _slices(self, volumes: Tensor) -> Tensor:
        """The chosen slices of all samples, as one batch of images."""
        rows = torch.arange(len(volumes))[:, None]
        return volumes.movedim(self.axis + 2, 1)[rows, self.chosen].flatten(0, 1)

    def _strips(self, slices: list[Image.Image]) -> list[Image.Image]:
        """Joins each sample's slices into one tile, with their numbers above them."""
        width, height, pending = slices[0].width + 2, slices[0].height, iter(slices)
        strips = []
        for numbers in self.chosen.tolist():
            strips.append(Image.new("RGB", (len(numbers) * width + 4, height + lettering.LINE), PAPER))
            for place, number in enumerate(numbers):
                strips[-1].paste(next(pending), (place * width, lettering.LINE))
                lettering.write(strips[-1], (place * width, 0), f"{self.word} {number}", width, FAINT)
        return strips


def _through(regions: Tensor) -> Tensor:
    """The slices that cut each region into parts of equal volume."""
    below = regions.sum((2, 3)).cumsum(1)
    shares = torch.arange(1, SLICES + 1) / (SLICES + 1)
    return torch.searchsorted(below, below[:, -1:] * shares)
