"""Tiles for signals and time series: the curves, drawn over the colours of the map."""

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.output.pictures.colours import CARD, INK, Colour, colourise, is_signed, scaled
from probelight.output.pictures.tiles.images import stretched

WIDTH, HEIGHT = 340, 110
MOST_CHANNELS = 6
CYAN = (0, 190, 220)  # shows on both ends of the sequential scale
OVERSAMPLING = 2  # Pillow draws lines without smoothing


class SignalTiles:
    """Draws the first few channels of each signal over a band in the colours of its map."""

    def __init__(self, annotated: AnnotatedSamples) -> None:
        signals = annotated.layout.channels_first(annotated.inputs).float().nan_to_num(0, 0, 0)[:, :MOST_CHANNELS]
        self.curves = [_curves(stretched(signal)) for signal in signals]

    def inputs(self) -> list[Image.Image]:
        return [_drawn_over(Image.new("RGB", (WIDTH, HEIGHT), CARD), curves, INK) for curves in self.curves]

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        signed = is_signed(attribution)
        levels = scaled(F.adaptive_avg_pool1d(attribution.evidence.float(), WIDTH))
        bands = [Image.fromarray(row[None]).resize((WIDTH, HEIGHT)) for row in colourise(levels, signed)]
        return [
            _drawn_over(band, curves, INK if signed else CYAN) for band, curves in zip(bands, self.curves, strict=True)
        ]


def _curves(signal: Tensor) -> Image.Image:
    """Draws a signal's curves as a mask, with the channels one below the other."""
    width, lane = WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING / len(signal)
    if signal.shape[1] > 2 * width:  # too long to draw: its envelope keeps the peaks
        extremes = [sign * F.adaptive_max_pool1d(sign * signal, width) for sign in (-1, 1)]
        signal = torch.stack(extremes, 2).flatten(1)
    mask = Image.new("L", (width, HEIGHT * OVERSAMPLING))
    across = (torch.arange(signal.shape[1], dtype=signal.dtype) + 0.5) * width / signal.shape[1]
    for channel, values in enumerate(signal):
        points = torch.stack([across, (channel + 0.9 - 0.8 * values) * lane], 1)
        ImageDraw.Draw(mask).line(points.flatten().tolist(), fill=255, width=3)
    return mask.reduce(OVERSAMPLING)


def _drawn_over(tile: Image.Image, curves: Image.Image, ink: Colour) -> Image.Image:
    tile.paste(ink, mask=curves)
    return tile
