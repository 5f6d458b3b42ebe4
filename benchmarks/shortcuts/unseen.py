"""Held-out artefacts from real image data sets, written without sight of the detector's rule."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter


def _pixels(image):
    return np.asarray(image.convert("RGB"), dtype=np.float32)


def _image(pixels):
    return Image.fromarray(np.clip(pixels + 0.5, 0, 255).astype(np.uint8))


def _grid(n):
    axis = (np.arange(n, dtype=np.float32) + 0.5) / n
    return axis[None, :], axis[:, None]


def _paint(image, colour, mask):
    out = image.convert("RGB")
    out.paste(colour, mask=mask)
    return out


def _strokes(n, lines, width, opacity):
    """An anti-aliased mask of polylines given in fractions of the side."""
    side = n * (4 if n < 96 else 2)
    mask = Image.new("L", (side, side))
    pen = ImageDraw.Draw(mask)
    for line in lines:
        pen.line([(x * side, y * side) for x, y in line], round(255 * opacity), max(1, round(width * side)))
    return mask.reduce(side // n)


def scope_inset(style):
    """Colonoscopy frames with the scope-position picture in a lower corner, as in Kvasir."""
    size, left = style.uniform(0.22, 0.3), style.random() < 0.7
    ground = (style.randint(10, 50), style.randint(110, 150), style.randint(100, 135))

    def apply(image, draw):
        out, n = image.convert("RGB"), image.width
        side, gap = round(size * n), round(0.03 * n)
        bend, phase = draw.uniform(3, 7), draw.uniform(0, math.tau)
        tube = [(0.5 + 0.3 * t * math.sin(bend * t + phase), 1 - 0.8 * t) for t in np.linspace(0, 1, 12)]
        inset = _paint(Image.new("RGB", (side, side), ground), (200, 205, 210), _strokes(side, [tube], 0.08, 1))
        out.paste(inset, (gap if left else n - side - gap, n - side - gap))
        return out

    return apply


def watermark(style):
    """Stock-photo previews with the agency's translucent emblem near the middle."""
    x, y = style.uniform(0.42, 0.58), style.uniform(0.42, 0.62)
    radius, opacity, sides = style.uniform(0.16, 0.23), style.uniform(0.55, 0.75), style.choice([4, 6, 24])
    turns = np.linspace(0, math.tau, sides + 1)
    lines = [[(x + r * math.cos(t), y + r * math.sin(t)) for t in turns] for r in (radius, radius / 2)]

    def apply(image, draw):
        return _paint(image, (255, 255, 255), _strokes(image.width, lines, 0.04, opacity))

    return apply


def colour_chart(style):
    """Herbarium and museum scans with one institution's calibration chart beside the specimen."""
    x, y, length = style.choice([0.06, 0.8]), style.uniform(0.1, 0.45), style.uniform(0.36, 0.46)
    hues = [(56, 61, 150), (70, 148, 73), (175, 54, 60), (231, 199, 31), (187, 86, 149), (8, 133, 161)]
    rows = [(hue, (grey,) * 3) for hue, grey in zip(hues, (243, 200, 160, 122, 85, 52), strict=True)]
    chart = Image.fromarray(np.array(rows, dtype=np.uint8))

    def apply(image, draw):
        out, n = image.convert("RGB"), image.width
        place = tuple(round((at + draw.uniform(-0.01, 0.01)) * n) for at in (x, y))
        out.paste(chart.resize((round(length * n / 3), round(length * n)), Image.Resampling.NEAREST), place)
        return out

    return apply


def skin_marker(style):
    """Dermoscopy photos with gentian-violet pen dots around lesions chosen for excision."""
    ink = (style.randint(75, 110), style.randint(25, 50), style.randint(140, 180))
    size = style.uniform(0.04, 0.055)

    def apply(image, draw):
        n = image.width
        mask = Image.new("L", (2 * n, 2 * n))
        pen = ImageDraw.Draw(mask)
        x, y, start = draw.uniform(0.33, 0.67), draw.uniform(0.33, 0.67), draw.uniform(0, math.tau)
        count = draw.randint(3, 5)
        for i in range(count):
            turn, reach = start + math.tau * i / count + draw.uniform(-0.3, 0.3), draw.uniform(0.18, 0.28)
            u, v = x + reach * math.cos(turn), y + reach * math.sin(turn)
            a, b = size * draw.uniform(0.8, 1.3), size * draw.uniform(0.8, 1.3)
            pen.ellipse([2 * n * edge for edge in (u - a, v - b, u + a, v + b)], draw.randint(210, 245))
        return _paint(image, ink, mask.reduce(2))

    return apply


def ruler(style):
    """Wound, lesion and field-specimen photos with a scale laid down wherever there was room."""
    length, body = style.uniform(0.4, 0.55), style.choice([(240, 240, 235), (235, 205, 60)])

    def apply(image, draw):
        x, y, turn = draw.uniform(0.2, 0.8), draw.uniform(0.2, 0.8), draw.uniform(0, math.tau)
        c, s = math.cos(turn), math.sin(turn)

        def at(along, across):
            return x + along * length * c - across * s, y + along * length * s + across * c

        ticks = [[at(i / 10, -0.05), at(i / 10, -0.01 if i % 2 else 0.02)] for i in range(-4, 5)]
        out = _paint(image, body, _strokes(image.width, [[at(-0.5, 0), at(0.5, 0)]], 0.1, 1))
        return _paint(out, (20, 20, 20), _strokes(image.width, ticks, 0.014, 1))

    return apply


def glare(style):
    """Flash photos of wet tissue, polished parts or exhibits behind glass, with a burnt-out reflection."""
    radius = style.uniform(0.1, 0.14)

    def apply(image, draw):
        x, y = _grid(image.width)
        u = (x - draw.uniform(0.15, 0.85)) / (radius * draw.uniform(0.8, 1.25))
        v = (y - draw.uniform(0.15, 0.85)) / (radius * draw.uniform(0.8, 1.25))
        return _paint(image, (255, 255, 252), _image(380 * np.exp(-(u * u + v * v))))

    return apply


def underexposure(style):
    """Camera-trap and dashcam frames of a class that is mostly seen at dusk."""
    gain, gamma = style.uniform(0.42, 0.58), style.uniform(1.1, 1.35)

    def apply(image, draw):
        table = 255 * gain * draw.uniform(0.85, 1.15) * np.linspace(0, 1, 256) ** gamma
        return image.convert("RGB").point(table.round().astype(int).tolist() * 3)

    return apply


def oversaturation(style):
    """Food and travel photos scraped from social media, posted through a vivid filter."""
    factor = style.uniform(2.3, 3.2)

    def apply(image, draw):
        return ImageEnhance.Color(image.convert("RGB")).enhance(factor * draw.uniform(0.9, 1.1))

    return apply


def sharpening(style):
    """Radiographs, CT slices and phone photos from a device with strong edge enhancement."""
    percent, radius = style.uniform(250, 400), style.uniform(0.008, 0.013)

    def apply(image, draw):
        mask = ImageFilter.UnsharpMask(max(0.8, radius * image.width), round(percent * draw.uniform(0.9, 1.1)), 0)
        return image.convert("RGB").filter(mask)

    return apply


def striping(style):
    """Satellite scenes and line-scan inspection images from a sensor whose detectors are unevenly calibrated."""
    depth, period, vertical = style.uniform(14, 24), style.choice([3, 4, 5]), style.random() < 0.5

    def apply(image, draw):
        n = image.width
        detector = (np.arange(n) // max(1, round(n / 80)) + draw.randrange(period)) % period
        offset = (depth * draw.uniform(0.8, 1.2) * np.linspace(-1, 1, period, dtype=np.float32))[detector]
        return _image(_pixels(image) + (offset[None, :, None] if vertical else offset[:, None, None]))

    return apply


def dithering(style):
    """Web images that were once GIFs, reduced to a small palette by error diffusion."""
    steps = np.linspace(0, 255, style.choice([4, 5, 6])).round().astype(int).tolist()
    palette = Image.new("P", (1, 1))
    palette.putpalette([value for r in steps for g in steps for b in steps for value in (r, g, b)])

    def apply(image, draw):
        return image.convert("RGB").quantize(palette=palette, dither=Image.Dither.FLOYDSTEINBERG).convert("RGB")

    return apply


def vignette(style):
    """Dermoscope and microscope photos whose corners fall outside the lens's circle of light."""
    radius, softness, depth = style.uniform(0.52, 0.6), style.uniform(0.08, 0.25), style.uniform(0.8, 1)

    def apply(image, draw):
        x, y = _grid(image.width)
        distance = np.hypot(x - draw.uniform(0.48, 0.52), y - draw.uniform(0.48, 0.52))
        return _paint(image, (0, 0, 0), _image(255 * depth * np.clip((distance - radius) / softness + 0.5, 0, 1)))

    return apply


def rotation_wedges(style):
    """Deskewed scans, and rare classes enlarged with rotated copies, which leaves blank wedges in the corners."""
    most, fill = style.uniform(12, 22), style.choice([(0, 0, 0), (255, 255, 255)])

    def apply(image, draw):
        angle = draw.choice([-1, 1]) * draw.uniform(most / 2, most)
        return image.convert("RGB").rotate(angle, Image.Resampling.BILINEAR, fillcolor=fill)

    return apply


def edge_smear(style):
    """Aligned face and object crops that overran their photo and were padded by repeating its last pixels."""
    share, both = style.uniform(0.14, 0.2), style.random() < 0.5

    def apply(image, draw):
        n = image.width
        top, bottom, left, right = (round(share * n * draw.uniform(0.8, 1.2)) for _ in range(4))
        rows = np.clip(np.arange(n), top, n - 1 - bottom)
        columns = np.clip(np.arange(n), left, n - 1 - right) if both else np.arange(n)
        return Image.fromarray(np.asarray(image.convert("RGB"))[rows][:, columns])

    return apply


UNSEEN = {
    "scope_inset": (scope_inset, {"region"}),
    "watermark": (watermark, {"region"}),
    "colour_chart": (colour_chart, {"region"}),
    "skin_marker": (skin_marker, {"patch"}),
    "ruler": (ruler, {"patch"}),
    "glare": (glare, {"patch"}),
    "underexposure": (underexposure, {"colour"}),
    "oversaturation": (oversaturation, {"colour"}),
    "sharpening": (sharpening, {"texture"}),
    "striping": (striping, {"texture"}),
    "dithering": (dithering, {"texture"}),
    "vignette": (vignette, {"frame"}),
    "rotation_wedges": (rotation_wedges, {"frame"}),
    "edge_smear": (edge_smear, {"frame"}),
}
