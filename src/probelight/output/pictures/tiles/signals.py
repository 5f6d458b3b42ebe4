"""Tiles for signals and time series: the curves, drawn over the colours of the map, and a forecast after them."""

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import CARD, FAINT, INK, PAPER, Colour, colourise, is_signed, scaled
from probelight.output.pictures.tiles.images import stretched

WIDTH, HEIGHT = 340, 120
NAMES = 84  # pixels for the channels' names
MOST_CHANNELS = 4
CYAN = (0, 190, 220)  # shows on both ends of the sequential scale
FORECAST = (230, 110, 0)
OVERSAMPLING = 2  # Pillow draws lines without smoothing


class SignalTiles:
    """Draws each signal's most attributed channels by name, each over a band in the colours of its own map."""

    def __init__(self, annotated: AnnotatedSamples) -> None:
        self.annotated, self.layout = annotated, annotated.layout
        self.signals = self.layout.channels_first(annotated.inputs).float().nan_to_num(0, 0, 0)
        count, features = self.signals.shape[1], annotated.naming.features
        self.names = features if features and len(features) == count else [f"channel {x}" for x in range(count)]

    def inputs(self) -> list[Image.Image]:
        if self.annotated.outcome.series is not None:
            return [self._forecast(row) for row in range(len(self.signals))]
        first = list(range(min(self.signals.shape[1], MOST_CHANNELS)))
        return [self._lanes(signal, first, Image.new("RGB", (1, 1), CARD), INK) for signal in self.signals]

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        signed, evidence = is_signed(attribution), attribution.evidence.float()[:, None].expand_as(self.signals)
        if attribution.values.shape == self.annotated.inputs.shape:  # a CAM has no channels
            values = self.layout.channels_first(attribution.values.float())
            evidence = values if signed else values.abs()
        ranked = (
            evidence.abs().nan_to_num(0, 0, 0).sum(2).argsort(dim=1, descending=True, stable=True)[:, :MOST_CHANNELS]
        )
        shown = F.adaptive_avg_pool1d(evidence.take_along_dim(ranked[..., None], 1), WIDTH)
        return [
            self._lanes(signal, channels, Image.fromarray(bands), INK if signed else CYAN)
            for signal, channels, bands in zip(
                self.signals, ranked.tolist(), colourise(scaled(shown), signed), strict=True
            )
        ]

    def _lanes(self, signal: Tensor, channels: list[int], bands: Image.Image, ink: Colour) -> Image.Image:
        left, lane = NAMES * (len(signal) > 1), HEIGHT // len(channels)
        tile = Image.new("RGB", (WIDTH, HEIGHT), PAPER)
        tile.paste(bands.resize((WIDTH - left, HEIGHT), Image.Resampling.NEAREST), (left, 0))
        for place, (channel, values) in enumerate(zip(channels, stretched(signal[channels]), strict=True)):
            _draw_curve(tile, values, (left, place * lane, WIDTH, (place + 1) * lane), ink)
            if left:
                lettering.write(tile, (2, place * lane + lane // 2 - 9), self.names[channel], left - 4, size=12)
        return tile

    def _forecast(self, row: int) -> Image.Image:
        """The explained variable's history, if the input has it, and then the truth and the forecast."""
        outcome = self.annotated.outcome
        assert outcome.series is not None
        series, variable = outcome.series[row].float(), 0 if outcome.target is None else int(outcome.target[row])
        is_input = outcome.variables is not None and int(outcome.variables[row]) == len(self.names)
        history = self.signals[row, variable] if is_input else series.new_empty(0)
        values = torch.cat([history, series.flatten()])
        values = stretched(values.nan_to_num(float(values.nanmean()))[None])[0]
        history, series = values[: len(history)], values[len(history) :].view_as(series)
        now = min(round(WIDTH * len(history) / (len(history) + series.shape[1])), 3 * WIDTH // 4)
        tile, top = Image.new("RGB", (WIDTH, HEIGHT), PAPER), 18
        tile.paste(CARD, (now, top, WIDTH, HEIGHT))
        curves = [("history", history, FAINT, 0, now), ("truth", series[1:].flatten(), INK, now, WIDTH)]
        for place, (name, curve, ink, left, right) in enumerate(
            [*curves, ("forecast", series[0], FORECAST, now, WIDTH)]
        ):
            if len(curve):
                _draw_curve(tile, curve, (left, top, right, HEIGHT), ink)
                lettering.write(tile, (4 + 110 * place, 0), name, 100, ink, 13)
        return tile


def _draw_curve(tile: Image.Image, values: Tensor, box: tuple[int, int, int, int], ink: Colour) -> None:
    """Draws values from 0 to 1 across the box."""
    width, height = (box[2] - box[0]) * OVERSAMPLING, (box[3] - box[1]) * OVERSAMPLING
    if len(values) > 2 * width:  # too long to draw: its envelope keeps the peaks
        values = torch.stack(
            [sign * F.adaptive_max_pool1d(sign * values[None], width)[0] for sign in (-1, 1)], 1
        ).flatten()
    values = values.repeat(2) if len(values) == 1 else values
    across = (torch.arange(len(values), dtype=values.dtype) + 0.5) * width / len(values)
    mask = Image.new("L", (width, height))
    ImageDraw.Draw(mask).line(torch.stack([across, (0.9 - 0.8 * values) * height], 1).flatten().tolist(), 255, 3)
    tile.paste(ink, box, mask.reduce(OVERSAMPLING))
