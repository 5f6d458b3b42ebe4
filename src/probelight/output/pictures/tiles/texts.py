"""Tiles for text: each token on the colour of its attribution, and no padding."""

from dataclasses import dataclass

from PIL import Image, ImageDraw

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import PAPER, colourise, is_signed, scaled

WIDTH = 440
LINE = 22
MOST_LINES = 8
MARK = (0, 170, 70)  # neither colour scale has green


@dataclass(frozen=True)
class Token:
    """A token's text, its position in the sequence, and its place on the tile."""

    text: str
    position: int
    line: int
    left: int
    width: int


class TextTiles:
    """Draws each text in wrapped lines, with its tokens coloured by the map."""

    def __init__(self, annotated: AnnotatedSamples) -> None:
        spans = annotated.outcome.span
        self.marked = [range(0)] * len(annotated) if spans is None else [range(a, b + 1) for a, b in spans.tolist()]
        self.texts = []
        for row, ids in enumerate(annotated.inputs):
            positions = (
                list(range(len(ids))) if annotated.mask is None else annotated.mask[row].nonzero()[:, 0].tolist()
            )
            self.texts.append(_set_in_lines(annotated.naming.words(ids[positions].long().tolist()), positions))
        self.lines = min(max((token.line for text in self.texts for token in text), default=0) + 1, MOST_LINES)

    def inputs(self) -> None:
        """There are no tiles of the inputs, because every map shows the text."""

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        levels = scaled(attribution.evidence)
        tiles = []
        for text, marked, sizes, colours in zip(
            self.texts, self.marked, levels.abs().tolist(), colourise(levels, is_signed(attribution)), strict=True
        ):
            tiles.append(Image.new("RGB", (WIDTH + 12, self.lines * LINE + 2), PAPER))
            first = self._first_line(text, sizes, marked)
            for token in text:
                if first <= token.line < first + self.lines:
                    top = (token.line - first) * LINE
                    box = (token.left, top, token.left + token.width, top + LINE - 2)
                    lettering.write_on(tiles[-1], box, token.text, colours[token.position].tolist())
                    if token.position in marked:
                        ImageDraw.Draw(tiles[-1]).rectangle(
                            (box[0], box[1], box[2] - 1, box[3] - 1), outline=MARK, width=3
                        )
        return tiles

    def _first_line(self, text: list[Token], sizes: list[float], marked: range) -> int:
        """The first line to show. A long text is cut to the lines around its marked or else its strongest token."""
        if not text:
            return 0
        strongest = max(text, key=lambda token: (token.position in marked, sizes[token.position]))
        return max(min(strongest.line - self.lines // 2, text[-1].line + 1 - self.lines), 0)


def _set_in_lines(words: list[str], positions: list[int]) -> list[Token]:
    """Places the words from left to right, wrapping at the tile's width."""
    tokens, line, left = [], 0, 0
    for word, position in zip(words, positions, strict=True):
        word = lettering.shortened(str(word).strip() or "␣", WIDTH - 8)
        width = int(lettering.length(word)) + 6
        if left + width > WIDTH:
            line, left = line + 1, 0
        tokens.append(Token(word, position, line, left, width))
        left += width + 2
    return tokens
