"""Tiles for volumes and video: the slices or frames that hold most of the attribution."""

from collections.abc import Collection

import torch
from PIL import Image
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import FAINT, PAPER, is_signed, scaled
from probelight.output.pictures.tiles.images import as_pixels, fitted, natural_colours, overlays, smoothed

SLICES = 3
SIDE = 112


class VolumeTiles:
    """Draws a few slices of each volume, along its shortest axis.

    All methods show the same slices, so that they can be compared.
    """

    def __init__(self, annotated: AnnotatedSamples, attributions: Collection[Attribution]) -> None:
        volumes = natural_colours(annotated.layout.channels_first(annotated.inputs), annotated.naming.normalisation)
        grid = list(volumes.shape[2:])
        self.axis = grid.index(min(grid))
        masses = [found.heatmap.movedim(self.axis + 1, 1).sum((2, 3)) for found in attributions]
        shares = torch.stack([(mass / mass.sum(1, keepdim=True)).nan_to_num(0, 0, 0) for mass in masses]).sum(0)
        self.chosen = shares.topk(min(SLICES, min(grid))).indices.sort().values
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
                lettering.write(strips[-1], (place * width, 0), f"slice {number}", width, FAINT)
        return strips
