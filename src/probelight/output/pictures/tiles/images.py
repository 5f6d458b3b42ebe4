"""Tiles for grey, RGB and many-channel images."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.naming import Normalisation
from probelight.output.pictures.colours import Pixels, colourise, is_signed, scaled

TILE = 168  # pixels on the longer side
SMALL = 64  # up to this size, single pixels are worth seeing
CELLS = 28  # the resolution of a smoothed map, on its longer side
IMAGE_WEIGHT = 0.35  # the grey image's share in an overlay


class ImageTiles:
    """Draws each map over a grey copy of its image."""

    def __init__(self, annotated: AnnotatedSamples) -> None:
        images = natural_colours(annotated.layout.channels_first(annotated.inputs), annotated.naming.normalisation)
        self.images = fitted(images if annotated.mask is None else images * annotated.mask[:, None])

    def inputs(self) -> list[Image.Image]:
        return [Image.fromarray(image) for image in as_pixels(self.images)]

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        levels = scaled(fitted(smoothed(attribution.evidence[:, None].float()))[:, 0])
        return overlays(self.images, levels, is_signed(attribution))


def natural_colours(images: Tensor, normalisation: Normalisation | None) -> Tensor:
    """Undoes the images' normalisation, giving `(batch, 1 or 3, *grid)` from 0 to 1.

    Without a known normalisation the range is guessed. Other numbers of channels are shown as their mean.
    """
    images = images.float().nan_to_num(0, 0, 0)
    shown = _undo(images, normalisation)
    if shown is None:
        low, high = float(images.min()), float(images.max())
        if low >= 0 and 0.2 < high <= 1:
            shown = images
        elif low >= 0 and 50 < high <= 255:
            shown = images / 255
        else:
            shown = stretched(images)
    return shown if shown.shape[1] in (1, 3) else stretched(shown.mean(1, keepdim=True))


def fitted(images: Tensor, side: int = TILE) -> Tensor:
    """Resizes images so that their longer side is `side`. Small ones keep their square pixels."""
    size = _fitted_size(images, side)
    if max(images.shape[-2:]) <= SMALL:
        return F.interpolate(images, size, mode="nearest-exact")
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def smoothed(maps: Tensor, side: int = TILE) -> Tensor:
    """Averages large maps locally, and leaves small ones as they are.

    Pixel by pixel, a photo's attributions are a speckle of both signs that hides the regions.
    """
    height, width = maps.shape[-2:]
    factor = CELLS / max(height, width)
    if max(height, width) <= SMALL:
        return maps
    cells = F.interpolate(
        maps, (math.ceil(height * factor), math.ceil(width * factor)), mode="bilinear", antialias=True
    )
    return F.interpolate(cells, _fitted_size(maps, side), mode="bilinear")


def as_pixels(images: Tensor) -> Pixels:
    """Images from 0 to 1 as RGB bytes, `(batch, height, width, 3)`."""
    return (images * 255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().numpy()


def overlays(images: Tensor, levels: Tensor, signed: bool) -> list[Image.Image]:
    """Blends each map with its image. The image is made grey, so that every colour is the map's."""
    grey = (stretched(images.mean(1)) * (255 * IMAGE_WEIGHT)).byte().numpy()[..., None]
    colours = (colourise(levels, signed) * np.float32(1 - IMAGE_WEIGHT)).astype(np.uint8)
    return [Image.fromarray(tile) for tile in colours + grey]


def _fitted_size(images: Tensor, side: int) -> tuple[int, int]:
    """The size whose longer side is `side`. The shorter is at least a quarter of that, to stay visible."""
    height, width = images.shape[-2:]
    factor = side / max(height, width)
    return max(round(height * factor), side // 4), max(round(width * factor), side // 4)


def _undo(images: Tensor, normalisation: Normalisation | None) -> Tensor | None:
    """Reverses a normalisation. None if it does not fit the channels, or is a guess that leaves the range 0 to 1."""
    if normalisation is None or not {len(normalisation.mean), len(normalisation.std)} <= {1, images.shape[1]}:
        return None
    per_channel = (1, -1, *[1] * (images.ndim - 2))
    mean, std = (images.new_tensor(values).view(per_channel) for values in (normalisation.mean, normalisation.std))
    undone = images * std + mean
    if max(normalisation.mean) > 1:  # the mean and std are on the scale 0 to 255
        undone = undone / 255
    return undone.clamp(0, 1) if normalisation.given or (undone.min() > -0.1 and undone.max() < 1.1) else None


def stretched(images: Tensor) -> Tensor:
    """Scales each item so that its values span 0 to 1. A constant one becomes 0.5."""
    axes = tuple(range(1, images.ndim))
    low, high = images.amin(axes, keepdim=True), images.amax(axes, keepdim=True)
    return ((images - low) / (high - low)).nan_to_num(0.5)


def cut_out(images: Tensor, objects: Tensor) -> list[Image.Image]:
    """Each image, dimmed outside its object, with the object's box."""
    inside = fitted(objects[:, None].float()) > 0.5
    tiles = [Image.fromarray(tile) for tile in as_pixels(fitted(images) * torch.where(inside, 1, 0.25))]
    for tile, mask in zip(tiles, inside[:, 0].numpy(), strict=True):
        if box := Image.fromarray(mask).getbbox():
            ImageDraw.Draw(tile).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), outline=(0, 220, 120), width=2)
    return tiles


def natural_images(annotated: AnnotatedSamples) -> Tensor:
    """The samples as `(batch, channels, height, width)` in their natural colours."""
    return natural_colours(annotated.layout.channels_first(annotated.inputs), annotated.naming.normalisation)
