"""Rows of tiles, each row with a name and each column with an optional heading."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from probelight.output.pictures import lettering
from probelight.output.pictures.colours import PAPER
from probelight.output.pictures.legends import Legend
from probelight.output.pictures.tiles.images import as_pixels, fitted


def tiles_of(images: Tensor, side: int) -> list[Image.Image]:
    """Tiles whose longer side is `side`, from images `(tiles, 1 or 3, height, width)` between 0 and 1."""
    return [Image.fromarray(tile) for tile in as_pixels(fitted(images.float().cpu().nan_to_num(0).clamp(0, 1), side))]


def mosaic(
    legend: Legend, rows: Sequence[tuple[str, Sequence[Image.Image]]], headings: Sequence[str] = ()
) -> Image.Image:
    """A grid of tiles. Each of `rows` is a name and its tiles, and `headings` name the columns."""
    width = max(tile.width for _, tiles in rows for tile in tiles) + 3
    height = max(tile.height for _, tiles in rows for tile in tiles) + 3
    left, top = 8 + min(int(max(lettering.length(name) for name, _ in rows)), 170) + 6, 20 * bool(headings)
    image = Image.new(
        "RGB", (left + width * max(len(tiles) for _, tiles in rows) + 5, top + height * len(rows) + 5), PAPER
    )
    for column, heading in enumerate(headings):
        lettering.write(image, (left + column * width, 0), heading, width - 3)
    for row, (name, tiles) in enumerate(rows):
        lettering.write(image, (8, top + row * height + height // 2 - 10), name, left - 12)
        for column, tile in enumerate(tiles):
            image.paste(tile, (left + column * width, top + row * height))
    return legend.above(image)


def gallery(legend: Legend, names: Sequence[str], tiles: Sequence[Image.Image], across: int = 5) -> Image.Image:
    """A grid of tiles, each with its name under it."""
    cards = []
    for name, tile in zip(names, tiles, strict=True):
        cards.append(Image.new("RGB", (tile.width, tile.height + lettering.LINE + 4), PAPER))
        cards[-1].paste(tile)
        lettering.write(cards[-1], (0, tile.height), name, tile.width)
    return mosaic(legend, [("", cards[start : start + across]) for start in range(0, len(cards), across)])
