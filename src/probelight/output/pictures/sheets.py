"""Lays tiles out with their captions and headings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples, Caption
from probelight.core.rows import spaced
from probelight.metrics.functional import is_empty, is_nonfinite
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import CARD, FAINT, INK, MISTAKE, PAPER, is_signed
from probelight.output.pictures.legends import LIKE_CHANCE, MARGIN, Legend, letter_size, trust_in
from probelight.output.pictures.lettering import LINE
from probelight.output.pictures.tiles.images import TILE, ImageTiles
from probelight.output.pictures.tiles.signals import SignalTiles
from probelight.output.pictures.tiles.spectrograms import SpectrogramTiles
from probelight.output.pictures.tiles.tables import TableTiles
from probelight.output.pictures.tiles.texts import TextTiles
from probelight.output.pictures.tiles.volumes import VolumeTiles

MOST_SAMPLES = 64  # in one picture; statistics still cover the whole probe
GAP = 8  # between cards
FRAME = 2
OF_MISTAKE = "for the prediction"


class Tiles(Protocol):
    """Draws one kind of data: a tile for each sample, all of one size."""

    def inputs(self) -> list[Image.Image] | None: ...

    def maps(self, attribution: Attribution) -> list[Image.Image]: ...


def tiles_for(annotated: AnnotatedSamples, attributions: list[Attribution]) -> Tiles:
    """The `Tiles` for this kind of data."""
    if annotated.layout.frequency_axis is not None:
        return SpectrogramTiles(annotated)
    if annotated.layout.kind == "volume":
        return VolumeTiles(annotated, attributions)
    kinds: dict[str, Callable[[AnnotatedSamples], Tiles]] = {
        "image": ImageTiles,
        "signal": SignalTiles,
        "text": TextTiles,
        "table": TableTiles,
    }
    return kinds[annotated.layout.kind](annotated)


@dataclass(frozen=True)
class Column:
    """A tile for each sample, under a heading and some lines of smaller print."""

    tiles: list[Image.Image]
    heading: str = ""
    notes: Sequence[str] = ()


class Sheets:
    """Draws one run's maps of a probe, as tiles and as sheets of many samples.

    Of a large probe, evenly spaced samples are drawn. `shown` holds their rows. `of_predictions` are maps of the
    predicted classes, which are shown for the mistakes.
    """

    def __init__(
        self,
        annotated: AnnotatedSamples,
        attributions: Mapping[str, Attribution],
        when: str,
        subtitle: str | None = None,
        of_predictions: Mapping[str, Attribution] | None = None,
    ) -> None:
        self.attributions, self.when = attributions, when
        known = "sample" if annotated.outcome.label is None else "label"
        self.explains = f"Maps show the evidence for {annotated.explained()}, each on its own scale."
        self.explains += " The explained tokens have a green frame." * (annotated.outcome.span is not None)
        self.subtitle = subtitle or f"{self.explains} Captions: {known} → prediction."
        self.shown = shown = spaced(len(annotated), MOST_SAMPLES)
        self.annotated = annotated.take(shown)
        self.captions = [annotated.caption(row) for row in shown]
        self.trust = {name: trust_in(attribution) for name, attribution in attributions.items()}
        attributions = {name: attribution.take(shown) for name, attribution in attributions.items()}
        tiles = tiles_for(self.annotated, list(attributions.values()))
        self.inputs = tiles.inputs()
        self.maps = {name: _flagged(tiles, attribution) for name, attribution in attributions.items()}
        self.maps_of_mistakes = {
            name: self._for_mistakes(tiles, attribution.take(shown))
            for name, attribution in (of_predictions or {}).items()
            if any(caption.mistaken for caption in self.captions)
        }

    def heatmaps(self, name: str) -> Image.Image:
        """A sheet of one method's maps."""
        attribution = self.attributions[name]
        title = name if attribution.layer is None else f"{name} at {attribution.layer}"
        return self._sheet(", ".join([title, *self.trust[name]]), [Column(self.maps[name])], [is_signed(attribution)])

    def comparison(self, title: str) -> Image.Image:
        """A sheet of the samples in pairs, one pair to a row."""
        columns = [Column(tiles) for tiles in (self.inputs, *self.maps.values()) if tiles]
        return self._sheet(title, columns, [False] * bool(self.maps), across=2)

    def of_tiles(self, title: str, tiles: list[Image.Image]) -> Image.Image:
        """A sheet of the given tiles, one for each sample in `shown`."""
        return self._sheet(title, [Column(tiles)])

    def overview(self, beside: "Mapping[str, Sheets] | None" = None) -> Image.Image:
        """A sheet with each sample's input and all its maps side by side, and then those of the other inputs."""
        columns = [Column(self.inputs, "input")] if self.inputs else []
        for name, tiles in self.maps.items():
            columns.append(Column(tiles, name, self.trust[name]))
            if name in self.maps_of_mistakes:
                columns.append(Column(self.maps_of_mistakes[name], name, [OF_MISTAKE]))
        for name, other in (beside or {}).items():
            columns += [Column(other.inputs, name)] if other.inputs else []
            columns += [Column(tiles, method or name, [name] * bool(method)) for method, tiles in other.maps.items()]
        scales = sorted({is_signed(attribution) for attribution in self.attributions.values()})
        return self._sheet("overview", columns, scales)

    def _for_mistakes(self, tiles: Tiles, attribution: Attribution) -> list[Image.Image]:
        drawn = tiles.maps(attribution)
        blank = Image.new("RGB", drawn[0].size, PAPER)
        return [tile if caption.mistaken else blank for tile, caption in zip(drawn, self.captions, strict=True)]

    def _sheet(self, title: str, columns: list[Column], scales: Sequence[bool] = (), across: int = 0) -> Image.Image:
        """Lays out a card for each sample, with a tile from each column. `across` is the cards in a row, if fixed."""
        rows = zip(*(column.tiles for column in columns), self.captions, strict=True)
        cards = [_card(tiles, caption) for *tiles, caption in rows]
        width, height = cards[0].width + GAP, cards[0].height + GAP
        across = across or _cards_across(len(cards), width, height)
        headings = _headings(columns, width, letter_size(across * width))
        body = Image.new("RGB", (across * width + MARGIN, headings.height + -(-len(cards) // across) * height), PAPER)
        for place in range(across):
            body.paste(headings, (MARGIN + place * width, 0))
        for place, card in enumerate(cards):
            body.paste(card, (MARGIN + place % across * width, headings.height + place // across * height))
        has_red = self.annotated.outcome.mistaken is not None
        return Legend(f"{self.when}: {title}", self.subtitle, scales, has_red).above(body)


def _headings(columns: list[Column], width: int, size: int) -> Image.Image:
    """The strip above a card. Each text is as large as its column allows."""
    lines = max(bool(column.heading) + len(column.notes) for column in columns)
    strip, left = Image.new("RGB", (width, lines * (size + 2) + 6), PAPER), FRAME
    for column in columns:
        room = column.tiles[0].width - 4
        for line, text in enumerate(filter(None, [column.heading, *column.notes])):
            fitting = max(min(size - 3 * bool(line), int(size * (room - 2) / lettering.length(text, size))), 11)
            ink = MISTAKE if text in (LIKE_CHANCE, OF_MISTAKE) else FAINT if line else INK
            lettering.write(strip, (left, line * (size + 2) + size - fitting), text, room, ink, fitting)
        left += room + 6
    return strip


def _flagged(tiles: Tiles, attribution: Attribution) -> list[Image.Image]:
    """A method's tiles, with a label on each empty or non-finite map, which would pass for one that found little."""
    drawn = tiles.maps(attribution)
    for text, rows in (("empty map", is_empty(attribution.heatmap)), ("not finite", is_nonfinite(attribution.heatmap))):
        for row in rows.nonzero().flatten().tolist():
            drawn[row].paste(PAPER, (0, 0, int(lettering.length(text)) + 8, LINE + 2))
            lettering.write(drawn[row], (4, 0), text, TILE, MISTAKE)
    return drawn


def _card(tiles: Sequence[Image.Image], caption: Caption) -> Image.Image:
    """One sample's caption, and under it its tiles side by side, in one frame."""
    width = max(sum(tile.width + 2 for tile in tiles) - 2, TILE) + 2 * FRAME
    one_line = width >= 2.5 * TILE
    size = 20 if width >= 4 * TILE and len(tiles) > 1 else lettering.SIZE
    top, height = 4 + (size + 4) * (1 if one_line else 2), max(tile.height for tile in tiles)
    card = Image.new("RGB", (width, top + height + FRAME), MISTAKE if caption.mistaken else CARD)
    card.paste(PAPER, (FRAME, top, width - FRAME, top + height))
    left = FRAME
    for tile in tiles:
        card.paste(tile, (left, top))
        left += tile.width + 2
    ink = PAPER if caption.mistaken else INK
    room = width / 2 - 8 if one_line else width - 8
    # The class name gives way, so that a long one does not push the confidence out.
    prediction = f"{'✗' if caption.mistaken else '→'} {caption.prediction}" if caption.prediction else ""
    prediction = lettering.shortened(prediction, room - lettering.length(f" {caption.confidence}", size) - 2, size)
    lettering.write(card, (4, 1), caption.label, room, ink, size)
    at = (min(lettering.length(caption.label, size), room) + 14, 1) if one_line else (4, 5 + size)
    lettering.write(card, at, f"{prediction} {caption.confidence}", room, ink, size)
    return card


def _cards_across(count: int, width: int, height: int) -> int:
    """How many cards to put in a row, for full rows and a nearly square sheet, which dashboards show largest."""

    def misfit(across: int) -> float:
        return (
            abs(math.log(across * width / (math.ceil(count / across) * height) / 1.1)) + (-count % across) / count * 3
        )

    return min(range(1, count + 1), key=misfit)
