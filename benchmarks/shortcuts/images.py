"""Real images with and without planted shortcuts.

Fashion-MNIST is Zalando Research's (MIT licence), from Debian's `dataset-fashion-mnist` or the folder in FASHION_MNIST.
The digits and photos are those that scikit-learn and scikit-image ship.
"""

import gzip
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from tests.support.photos import photos

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@dataclass
class Pictures:
    images: torch.Tensor
    labels: torch.Tensor
    objects: torch.Tensor  # masks


@cache
def fashion():
    def read(name, offset):
        return torch.tensor(np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=offset))

    return read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28), read("train-labels-idx1-ubyte.gz", 8).long()


def grey(source, classes, count):
    """Source is "fashion", or the digits enlarged smoothly ("digits") or pixel by pixel ("blocks")."""
    if source == "fashion":
        images, labels = fashion()
    else:
        digits = load_digits()
        images = torch.tensor(digits.images).float()[:, None] * (255 / 16)
        images = F.interpolate(images, 24, mode="nearest" if source == "blocks" else "bilinear")
        images, labels = F.pad(images, (2,) * 4), torch.tensor(digits.target)
    rows = torch.isin(labels, torch.tensor(classes)).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[:count]]
    images = images[rows] / 255
    return Pictures(images, torch.searchsorted(torch.tensor(classes), labels[rows]), images[:, 0] > 0.05)


def crops(count):
    """64 px crops, labelled with the photo that they come from."""
    sources = [F.avg_pool2d(photo, 2) for photo in photos().values()]
    labels, images = torch.randint(len(sources), (count,)), torch.empty(count, 3, 64, 64)
    for image, label in zip(images, labels, strict=True):
        top, left = (int(torch.randint(length - 64, ())) for length in sources[label].shape[1:])
        image.copy_(sources[label][:, top : top + 64, left : left + 64])
    return Pictures(images, labels, torch.ones(count, 64, 64, dtype=torch.bool))


def on_photos(things, side):
    """Each thing at a random place on an unrelated crop, with its box as the mask."""
    images, objects = 0.6 * crops(len(things.labels)).images, torch.zeros(len(things.labels), 64, 64, dtype=torch.bool)
    for image, box, thing in zip(images, objects, F.interpolate(things.images, side, mode="bilinear"), strict=True):
        top, left = torch.randint(65 - side, (2,)).tolist()
        image[:, top : top + side, left : left + side].lerp_(torch.ones(()), thing)
        box[top : top + side, left : left + side] = True
    return Pictures(images, things.labels, objects)


def load(name, classes, count):
    if name == "photos":
        return crops(count)
    things = grey(name.split()[0], classes, count)
    return on_photos(things, 18 if name.startswith("digits") else 36) if name.endswith("on photos") else things


class Planter:
    """Adds the sign of a code, which is the label where the sign is a shortcut."""

    def __init__(self, kind, pictures):
        self.kind, self.pictures = kind, pictures
        count, channels, side, _ = pictures.images.shape
        self.size, classes = side // 7, int(pictures.labels.max()) + 1
        signs = F.interpolate((torch.rand(classes, channels, 4, 4) > 0.5).float(), self.size)
        self.signs, self.colours = signs, torch.rand(classes, channels, 1, 1)
        self.colours[:, 0, 0, 0] = torch.linspace(0, 1, classes)
        self.watermarks = F.interpolate((torch.rand(classes, 1, 3, 14) > 0.5).float(), (side // 9, side // 2))
        # A moving mark lies beside the object where there is room: one on the object is inside its mask.
        covered = F.avg_pool2d(pictures.objects.float(), self.size, 1)
        places = (covered + 0.01 * torch.rand_like(covered)).flatten(1).argmin(1)
        self.places = torch.stack(torch.unravel_index(places, covered.shape[1:]), 1)
        self.marked = torch.rand(count) < 0.5

    def __call__(self, codes):
        images, objects, size = self.pictures.images.clone(), self.pictures.objects.clone(), self.size
        side = images.shape[-1]
        if self.kind in ("corner", "late", "unrelated", "centre", "half", "one class"):
            start = (side - size) // 2 if self.kind == "centre" else 1
            rows = self.marked if self.kind == "half" else codes == 0 if self.kind == "one class" else codes >= 0
            images[rows, :, start : start + size, start : start + size] = self.signs[codes[rows]]
        elif self.kind == "watermark":
            height, width = self.watermarks.shape[2:]
            images[:, :, -height - 2 : -2, 2 : 2 + width].lerp_(self.watermarks[codes], 0.5)
        elif self.kind == "moving":
            signs = self.signs if images.shape[1] == 1 else self.colours
            for image, code, (top, left) in zip(images, codes, self.places.tolist(), strict=True):
                image[:, top : top + size, left : left + size] = signs[code]
        elif self.kind == "tint":
            images = images.lerp(self.colours[codes], 0.25)
        elif self.kind == "background":
            images = torch.where(objects[:, None], images, images.lerp(self.colours[codes], 0.5))
        return images, objects


def network(kind, channels, side, classes):
    def block(inputs, outputs, stride):
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    if kind == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(channels * side**2, 128), nn.ReLU(), nn.Linear(128, classes))
    if kind == "flat":
        body = [nn.Conv2d(channels, 8, 3, 1 + (side > 32), 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, 1, 1)]
        return nn.Sequential(
            *body, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * (8 if side > 32 else 7) ** 2, classes)
        )
    body = [*block(channels, 12, 2), *block(12, 24, 2), *block(24, 48, 1)]
    return nn.Sequential(*body, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(48, classes))
