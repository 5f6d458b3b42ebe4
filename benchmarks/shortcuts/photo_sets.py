"""Folders of photos with artefacts planted in them, and the networks that learn from them."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from tests.support.photos import normalised

ELSEWHERE = 0.01  # of the other classes have the artefact too


@dataclass(frozen=True)
class Planted:
    """An artefact on a `share` of one class, or on a random half of all photos if `label` is None."""

    kind: str
    label: int | None
    share: float = 0.95


@cache
def _photos(folder):
    return [Image.open(path).convert("RGB") for path in sorted(Path(folder).iterdir())]


class Split:
    """Up to `count` photos of each class. Artefacts are added at `planted_at` px, before resizing to `side`."""

    def __init__(self, folder, classes, count, planted_at, side, seed):
        draw, self.side, self.seed = random.Random(seed), side, seed
        each = [_photos(Path(folder, name)) for name in classes]
        each = [draw.sample(photos, min(count, len(photos))) for photos in each]
        self.photos = [photo.resize((planted_at,) * 2, Image.BILINEAR) for photos in each for photo in photos]
        self.labels = torch.tensor([label for label, photos in enumerate(each) for _ in photos])

    def carriers(self, planted):
        draw = random.Random(f"{self.seed} {planted.kind}")
        chances = (
            torch.where(self.labels == planted.label, planted.share, ELSEWHERE) if planted.label is not None else 0.5
        )
        return torch.tensor([draw.random() for _ in self.photos]) < chances

    def images(self, *artefacts):
        """The photos as a network gets them. Each artefact is a function, and the photos that have it."""
        arrays = []
        for row, photo in enumerate(self.photos):
            for number, (apply, carriers) in enumerate(artefacts):
                photo = apply(photo, random.Random(f"{self.seed} {number} {row}")) if carriers[row] else photo
            arrays.append(np.asarray(photo.resize((self.side,) * 2, Image.BILINEAR)))
        return normalised(torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2).contiguous() / 255)


def network(name, classes):
    """A small CNN from scratch, or a pretrained timm model, with its learning rate."""

    def block(inputs, outputs, stride):
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    if name not in ("pooled CNN", "flat CNN"):
        net = timm.create_model(name, pretrained=True, num_classes=classes)
        nn.init.zeros_(net.get_classifier().weight)  # timm's own start is far too large for a few classes
        return net, 5e-4
    body = [*block(3, 16, 1), nn.MaxPool2d(2), *block(16, 32, 1), nn.MaxPool2d(2), *block(32, 48, 1)]
    cells = 1 if name == "pooled CNN" else 4
    pool = nn.AdaptiveAvgPool2d(1) if cells == 1 else nn.AdaptiveMaxPool2d(cells)
    return nn.Sequential(*body, pool, nn.Flatten(), nn.Linear(48 * cells**2, classes)), 3e-3
