"""Draws the user's text literally, in any script for which the system has a font."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from probelight.output.pictures.colours import INK, PAPER, Colour

# Dashboards shrink pictures without smoothing, which only large, bold letters survive.
SIZE = 14
LINE = 18


def write(
    image: Image.Image, at: tuple[float, float], text: str, width: float, colour: Colour = INK, size: int = SIZE
) -> None:
    """Writes one line from the top left, shortened to `width`."""
    text = shortened(text, width, size)
    image.paste(colour, (int(at[0]), int(at[1])), _letters(text, size))


@lru_cache(maxsize=1024)  # names come again on every tile and at every run
def _letters(text: str, size: int) -> Image.Image:
    """The text as a mask."""
    mask = Image.new("L", (int(length(text, size)) + 2, size * 3 // 2))
    ImageDraw.Draw(mask).text((0, size), text, fill=255, font=font_for(text, size), anchor="ls")
    return mask


def write_on(image: Image.Image, box: tuple[int, int, int, int], text: str, colour: Sequence[int]) -> None:
    """Fills the box and writes on it in the ink that shows best."""
    red, green, blue = colour
    image.paste((red, green, blue), box)
    ink = INK if 0.3 * red + 0.6 * green + 0.1 * blue > 130 else PAPER
    write(image, (box[0] + 3, (box[1] + box[3] - LINE) // 2 - 1), text, box[2] - box[0], ink)


@lru_cache(maxsize=4096)
def length(text: str, size: int = SIZE) -> float:
    """The text's width in pixels."""
    return font_for(text, size).getlength(_one_line(text))


def shortened(text: str, width: float, size: int = SIZE) -> str:
    """The text on one line, cut with an ellipsis if it is wider than `width` pixels."""
    text = _one_line(text[:300])
    if length(text, size) <= width:
        return text
    text = text[: int(len(text) * width / length(text, size)) + 1]
    while text and length(f"{text}…", size) > width:
        text = text[:-1]
    return f"{text}…"


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def font_for(text: str, size: int = SIZE) -> ImageFont.FreeTypeFont:
    """The font that best covers the text's characters."""
    return _font(_font_file(frozenset(character for character in text if not character.isascii())), size)


@cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@lru_cache(maxsize=4096)
def _font_file(characters: frozenset[str]) -> str:
    """Matplotlib's own font if it has these characters, else the system font that has most of them."""
    import matplotlib

    bundled = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans-Bold.ttf"))

    def covered(face: Any) -> int:
        return sum(face.get_char_index(ord(character)) != 0 for character in characters)

    if not characters or covered(_face(bundled)) == len(characters):
        return bundled
    best, most = bundled, covered(_face(bundled))
    for file in _system_fonts():
        if (face := _face(file)) and covered(face) > most:
            best, most = file, covered(face)
            if most == len(characters):
                break
    return best


@cache
def _system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda file: ("Sans" not in file, "Bold" not in file, file))


@lru_cache(maxsize=32)
def _face(file: str) -> Any:
    """The font in a file, or None if it is unreadable or has fixed sizes."""
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(file)
    except (OSError, RuntimeError):
        return None
    return face if face.scalable else None
