"""The head of a picture: its title, and what a reader needs to know about its maps, colours and captions."""

from collections.abc import Collection
from dataclasses import dataclass

from PIL import Image

from probelight.core.attribution import Attribution
from probelight.metrics.functional import beats_chance, where_usable
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import FAINT, MISTAKE, PAPER, colour_table

MARGIN = 8
LIKE_CHANCE, IN_DOUBT = "no better than chance", "may be chance"
SMALL_LEAD = 0.1  # a larger one that fails the test may only lack samples


@dataclass(frozen=True)
class Legend:
    """`scales` says for each colour bar whether it is signed. `captions` are those that turn red at a mistake."""

    title: str
    subtitle: str
    scales: Collection[bool] = ()
    captions: bool = False

    def above(self, body: Image.Image) -> Image.Image:
        """The picture with this head on top."""
        size = letter_size(body.width)
        least = min(int(lettering.length(self.title, size + 4)) + 2 * MARGIN + 4, 900)
        width, line = max(body.width, least, 560), size + 6
        words = [_words(word, size) for word in self.subtitle.split()]
        keys = [_scale(signed, size) for signed in self.scales]
        if self.captions:
            keys.append(_key("", Image.new("RGB", (size, size), MISTAKE), "red caption: wrong prediction", size))
        rows = _in_rows(words, width) + _in_rows(keys, width)
        picture = Image.new("RGB", (width, MARGIN + line * (1 + len(rows)) + 4 + body.height), PAPER)
        lettering.write(picture, (MARGIN, MARGIN - 4), self.title, width - 2 * MARGIN, size=size + 4)
        for number, row in enumerate(rows, start=1):
            for left, piece in row:
                picture.paste(piece, (left, MARGIN + number * line))
        picture.paste(body, (0, picture.height - body.height))
        return picture


def letter_size(width: int) -> int:
    """The size of the print on a picture this wide. It grows, because dashboards shrink a wide picture more."""
    return min(max(width // 56, 16), 24)


def trust_in(maps: Attribution) -> list[str]:
    """How far a method's maps can be trusted, in up to two short lines, if that was measured."""
    values = where_usable(maps.heatmap, maps.measures.get("faithfulness"))
    values = values[values.isfinite()]
    if not len(values):
        return []
    mean = float(values.mean())
    verdict = [] if beats_chance(values) else [LIKE_CHANCE if mean < SMALL_LEAD else IN_DOUBT]
    return [f"faithfulness {mean:.{2 if abs(mean) >= 0.01 else 4}f}", *verdict]


def _scale(signed: bool, size: int) -> Image.Image:
    """A colour bar with a word at each end."""
    low, high = ("against", "for") if signed else ("none", "most")
    return _key(low, Image.fromarray(colour_table(signed)[None]).resize((5 * size, size)), high, size)


def _key(before: str, sample: Image.Image, after: str, size: int) -> Image.Image:
    first, last = _words(before, size), _words(after, size)
    left = first.width * bool(before)
    key = Image.new("RGB", (left + sample.width + 6 + last.width + size, last.height), PAPER)
    key.paste(first)
    key.paste(sample, (left, 2))
    key.paste(last, (left + sample.width + 6, 0))
    return key


def _words(text: str, size: int) -> Image.Image:
    """The text, and a space after it."""
    text = lettering.shortened(text, 520, size)
    piece = Image.new("RGB", (int(lettering.length(f"{text} ", size)) + 1, size + 6), PAPER)
    lettering.write(piece, (0, 0), text, piece.width, FAINT, size)
    return piece


def _in_rows(pieces: list[Image.Image], width: int) -> list[list[tuple[int, Image.Image]]]:
    """Places the pieces from left to right, and wraps them at `width`."""
    rows: list[list[tuple[int, Image.Image]]] = []
    left = width
    for piece in pieces:
        if left + piece.width > width:
            rows.append([])
            left = MARGIN
        rows[-1].append((left, piece))
        left += piece.width
    return rows
