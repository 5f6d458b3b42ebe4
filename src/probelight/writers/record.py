"""What one run logs, in a form that suits every writer."""

import io
import textwrap
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from PIL import Image
from torch import Tensor


@dataclass(frozen=True)
class Picture:
    """Encoded once, however many loggers there are."""

    png: bytes
    width: int
    height: int

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        encoded = io.BytesIO()
        image.save(encoded, "PNG", compress_level=1)  # several times faster than the default, and little larger
        return cls(encoded.getvalue(), image.width, image.height)


@dataclass(frozen=True)
class Histogram:
    counts: list[int]
    edges: list[float]
    total: float
    squares: float

    @classmethod
    def of(cls, values: Tensor) -> Self | None:
        """Of the finite values. None if there are none."""
        numbers = values.flatten().numpy().astype(np.float64)
        numbers = numbers[np.isfinite(numbers)]
        if not numbers.size:
            return None
        counts, edges = np.histogram(numbers, bins=64)
        return cls(counts.tolist(), edges.tolist(), float(numbers.sum()), float(np.square(numbers).sum()))


@dataclass
class Record:
    step: int
    epoch: int
    when: str  # the moment in words, such as "Epoch 3, step 511"
    moment: str  # and in short, for an axis: "start", "3"
    scalars: dict[str, float] = field(default_factory=dict)
    pictures: dict[str, Picture] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    alerts: list[tuple[str, str]] = field(default_factory=list)  # title and text
    histograms: dict[str, Histogram] = field(default_factory=dict)


def wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in text.splitlines())
