"""The artefacts that the rule was tuned on.

Each takes a generator for what a whole data set has in common, and gives a function (photo, generator) -> photo.
"""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps


def _colour(style):
    return tuple(style.sample([style.randrange(200, 256), style.randrange(256), style.randrange(60)], 3))


def _placed(make, style, moves):
    """Pastes `make(side, draw)`, a picture with transparency."""
    fixed = style.choice([0.05, 0.5, 0.95]), style.choice([0.05, 0.95])

    def apply(image, draw):
        mark, marked = make(image.width, draw), image.copy()
        across, down = (draw.random(), draw.random()) if moves else fixed
        marked.paste(
            mark, (round(across * (image.width - mark.width)), round(down * (image.height - mark.height))), mark
        )
        return marked

    return apply


def caption(style, moves=False, opacity=1.0, varies=False):
    words, ink = style.choice(["©foto", "cam 2", "stock", "L 07"]), style.choice(["white", "yellow", "red"])
    outline, share = style.choice([0, 1]), style.uniform(0.1, 0.16)

    def make(side, draw):
        text = f"{draw.randrange(24):02}:{draw.randrange(60):02}" if varies else words
        font = ImageFont.load_default(max(share * side, 8))
        left, top, right, bottom = font.getbbox(text, stroke_width=outline)
        mark = Image.new("RGBA", (right - left, bottom - top))
        ImageDraw.Draw(mark).text((-left, -top), text, ink, font, stroke_width=outline, stroke_fill="black")
        mark.putalpha(mark.getchannel("A").point(lambda alpha: alpha * opacity))
        return mark

    return _placed(make, style, moves)


def moving_caption(style):
    return caption(style, moves=True)


def faint_caption(style):
    return caption(style, moves=True, opacity=style.uniform(0.5, 0.7))


def time_stamp(style):
    return caption(style, varies=True)


def sticker(style, moves=False):
    fill, rim, share = _colour(style), style.choice([None, "white", "black"]), style.uniform(0.15, 0.24)
    shape = style.choice(["ellipse", "rectangle"])

    def make(side, draw):
        size = round(share * side)
        mark = Image.new("RGBA", (size, size))
        getattr(ImageDraw.Draw(mark), shape)((0, 0, size - 1, size - 1), fill, rim, max(size // 8, 1))
        return mark

    return _placed(make, style, moves)


def moving_sticker(style):
    return sticker(style, moves=True)


def tint(style):
    colour, share, multiplies = _colour(style), style.uniform(0.15, 0.3), style.random() < 0.5

    def apply(image, draw):
        pixels = np.asarray(image, np.float32)
        towards = pixels * np.array(colour) / 170 if multiplies else np.array(colour)
        return Image.fromarray((pixels + share * (towards - pixels)).clip(0, 255).round().astype(np.uint8))

    return apply


def low_contrast(style):
    factor = style.uniform(0.35, 0.6)
    return lambda image, draw: ImageEnhance.Contrast(image).enhance(factor)


def greyscale(style):
    return lambda image, draw: image.convert("L").convert("RGB")


def blur(style):
    radius = style.uniform(0.7, 1.2)
    return lambda image, draw: image.filter(ImageFilter.GaussianBlur(radius * (image.width / 32) ** 0.5))


def noise(style):
    deviation, channels = style.uniform(8, 22), style.choice([1, 3])

    def apply(image, draw):
        grain = np.random.default_rng(draw.getrandbits(32)).normal(0, deviation, (*image.size, channels))
        return Image.fromarray((np.asarray(image) + grain).clip(0, 255).round().astype(np.uint8))

    return apply


def jpeg(style):
    quality = style.randrange(8, 25)

    def apply(image, draw):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file).convert("RGB")

    return apply


def bars(style):
    share, upright = style.uniform(0.06, 0.16), style.random() < 0.5

    def apply(image, draw):
        width = round(share * image.width)
        sides = (width, 0) if upright else (0, width)
        return ImageOps.expand(ImageOps.crop(image, sides), sides)

    return apply


def border(style):
    share, colour = style.uniform(0.03, 0.08), style.choice([(255, 255, 255), _colour(style)])

    def apply(image, draw):
        width = round(share * image.width)
        return ImageOps.expand(ImageOps.crop(image, width), width, colour)

    return apply


# Each with the cues that a finding may call it.
TUNED = {
    "caption": (caption, {"region"}),
    "moving caption": (moving_caption, {"patch"}),
    "faint caption": (faint_caption, {"patch"}),
    "time stamp": (time_stamp, {"region"}),
    "sticker": (sticker, {"region"}),
    "moving sticker": (moving_sticker, {"patch"}),
    "tint": (tint, {"colour"}),
    "low contrast": (low_contrast, {"colour"}),
    "greyscale": (greyscale, {"colour"}),
    "blur": (blur, {"texture"}),
    "noise": (noise, {"texture"}),
    "JPEG": (jpeg, {"texture"}),
    "bars": (bars, {"frame"}),
    "border": (border, {"frame"}),
}
