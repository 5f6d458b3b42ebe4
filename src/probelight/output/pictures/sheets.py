"""Lays tiles out with their captions, a title and the colour scales."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from PIL import Image

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples, Caption
from probelight.core.rows import spaced
from probelight.metrics.functional import is_empty, is_nonfinite
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import CARD, FAINT, INK, MISTAKE, PAPER, colour_table, is_signed
from probelight.output.pictures.lettering import LINE
from probelight.output.pictures.tiles.images import TILE, ImageTiles
from probelight.output.pictures.tiles.signals import SignalTiles
from probelight.output.pictures.tiles.tables import TableTiles
from probelight.output.pictures.tiles.texts import TextTiles
from probelight.output.pictures.tiles.volumes import VolumeTiles

MOST_SAMPLES = 64  # in one picture; statistics still cover the whole probe
GAP = 8


class Tiles(Protocol):
    """Draws one kind of data: a tile for each sample, all of one size."""

    def inputs(self) -> list[Image.Image] | None: ...

    def maps(self, attribution: Attribution) -> list[Image.Image]: ...


def tiles_for(annotated: AnnotatedSamples, attributions: list[Attribution]) -> Tiles:
    """The `Tiles` for this kind of data."""
    if annotated.layout.kind == "volume":
        return VolumeTiles(annotated, attributions)
    kinds: dict[str, Callable[[AnnotatedSamples], Tiles]] = {
        "image": ImageTiles,
        "signal": SignalTiles,
        "text": TextTiles,
        "table": TableTiles,
    }
    return kinds[annotated.layout.kind](annotated)


class Sheets:
    """Draws one run's maps of a probe, as tiles and as sheets of many samples.

    Of a large probe, evenly spaced samples are drawn. `shown` holds their rows.
    """

    def __init__(
        self,
        annotated: AnnotatedSamples,
        attributions: Mapping[str, Attribution],
        when: str,
        subtitle: str | None = None,
    ) -> None:
        self.attributions, self.when = attributions, when
        known = "sample" if annotated.outcome.label is None else "label"
        self.subtitle = subtitle or f"Evidence for {annotated.explained()}. Captions: {known} → prediction."
        self.shown = shown = spaced(len(annotated), MOST_SAMPLES)
        self.annotated = annotated.take(shown)
        self.captions = [annotated.caption(row) for row in shown]
        attributions = {name: attribution.take(shown) for name, attribution in attributions.items()}
        tiles = tiles_for(self.annotated, list(attributions.values()))
        self.inputs = tiles.inputs()
        self.maps = {name: _flagged(tiles, attribution) for name, attribution in attributions.items()}

    def heatmaps(self, name: str) -> Image.Image:
        """A sheet of one method's maps."""
        attribution = self.attributions[name]
        title = name if attribution.layer is None else f"{name} at {attribution.layer}"
        return self._sheet(title, [self.maps[name]], [], [is_signed(attribution)])

    def comparison(self, title: str) -> Image.Image:
        """A sheet of the samples in pairs, one pair to a row."""
        return self._sheet(title, [*filter(None, [self.inputs]), *self.maps.values()], [], [], across=2)

    def of_tiles(self, title: str, tiles: list[Image.Image]) -> Image.Image:
        """A sheet of the given tiles, one for each sample in `shown`."""
        return self._sheet(title, [tiles], [], [])

    def overview(self) -> Image.Image:
        """A sheet with each sample's input and all its maps side by side."""
        scales = sorted({is_signed(attribution) for attribution in self.attributions.values()})
        columns = [("input", self.inputs)] if self.inputs else []
        headings, tiles = zip(*columns, *self.maps.items(), strict=True)
        return self._sheet("overview", list(tiles), list(headings), scales)

    def _sheet(
        self, title: str, columns: list[list[Image.Image]], headings: list[str], scales: list[bool], across: int = 0
    ) -> Image.Image:
        """Lays out a card for each sample, with a tile from each of `columns`.

        `scales` says for each colour bar whether it is signed. `across` is the cards in a row, or 0 to choose.
        """
        cards = [_card(tiles, caption) for *tiles, caption in zip(*columns, self.captions, strict=True)]
        width, height = cards[0].width + GAP, cards[0].height + GAP
        across = across or _cards_across(len(cards), width, height)
        full_width = max(across * width + GAP, 560)
        size = min(max(full_width // 56, 16), 24)  # dashboards shrink a wider sheet more
        line = size + 6
        top = GAP + line * (2 + bool(scales) + bool(headings)) + 4
        sheet = Image.new("RGB", (full_width, top + math.ceil(len(cards) / across) * height), PAPER)
        lettering.write(sheet, (GAP, GAP - 4), f"{self.when}: {title}", full_width - 2 * GAP, size=size + 4)
        lettering.write(sheet, (GAP, GAP + line), self.subtitle, full_width - 2 * GAP, FAINT, size)
        for place, signed in enumerate(scales):
            _draw_scale(sheet, (GAP + 16 * size * place, GAP + 2 * line), signed, size)
        for place, card in enumerate(cards):
            sheet.paste(card, (GAP + place % across * width, top + place // across * height))
        for place in range(across):
            left = GAP + place * width
            for heading, tiles in zip(headings, columns, strict=False):
                fitting = max(min(size, int(size * (tiles[0].width - 8) / lettering.length(heading, size))), 12)
                lettering.write(sheet, (left + 2, top - fitting - 8), heading, tiles[0].width - 4, size=fitting)
                left += tiles[0].width + 2
        return sheet


def _flagged(tiles: Tiles, attribution: Attribution) -> list[Image.Image]:
    """A method's tiles, with a label on each empty or non-finite map, which would pass for one that found little."""
    drawn = tiles.maps(attribution)
    for text, rows in (("empty map", is_empty(attribution.heatmap)), ("not finite", is_nonfinite(attribution.heatmap))):
        for row in rows.nonzero().flatten().tolist():
            drawn[row].paste(PAPER, (0, 0, int(lettering.length(text)) + 8, LINE + 2))
            lettering.write(drawn[row], (4, 0), text, TILE, MISTAKE)
    return drawn


def _card(tiles: Sequence[Image.Image], caption: Caption) -> Image.Image:
    """One sample's tiles side by side, above its caption."""
    width = max(sum(tile.width + 2 for tile in tiles) - 2, TILE)
    one_line = width >= 3 * TILE
    size = 20 if width >= 4 * TILE and len(tiles) > 1 else lettering.SIZE
    top = max(tile.height for tile in tiles)
    card = Image.new("RGB", (width, top + 4 + (size + 4) * (1 if one_line else 2)), PAPER)
    left = 0
    for tile in tiles:
        card.paste(tile, (left, 0))
        left += tile.width + 2
    card.paste(MISTAKE if caption.mistaken else CARD, (0, top, width, card.height))
    ink = PAPER if caption.mistaken else INK
    room = width / 2 - 8 if one_line else width - 6
    # The class name gives way, so that a long one does not push the confidence out.
    prediction = f"{'✗' if caption.mistaken else '→'} {caption.prediction}" if caption.prediction else ""
    prediction = lettering.shortened(prediction, room - lettering.length(f" {caption.confidence}", size) - 2, size)
    lettering.write(card, (4, top + 1), caption.label, room, ink, size)
    at = (min(lettering.length(caption.label, size), room) + 14, top + 1) if one_line else (4, top + 5 + size)
    lettering.write(card, at, f"{prediction} {caption.confidence}", room, ink, size)
    return card


def _cards_across(count: int, width: int, height: int) -> int:
    """How many cards to put in a row, for full rows and a nearly square sheet, which dashboards show largest."""

    def misfit(across: int) -> float:
        return (
            abs(math.log(across * width / (math.ceil(count / across) * height) / 1.1)) + (-count % across) / count * 3
        )

    return min(range(1, count + 1), key=misfit)


def _draw_scale(sheet: Image.Image, at: tuple[int, int], signed: bool, size: int) -> None:
    """Draws a colour bar with a word at each end."""
    low, high = ("against", "for") if signed else ("none", "most")
    left = at[0] + int(lettering.length(low, size)) + 6
    lettering.write(sheet, at, low, 6 * size, FAINT, size)
    sheet.paste(Image.fromarray(colour_table(signed)[None]).resize((6 * size, size)), (left, at[1] + 2))
    lettering.write(sheet, (left + 6 * size + 6, at[1]), high, 6 * size, FAINT, size)
