"""What one run logs, in a form that suits every logger."""

import io
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor

from probelight.core.results.moment import Moment
from probelight.output.bounded_files import BoundedFiles


class Picture:
    """An image with its encoded bytes, which all loggers share.

    `encoded` is what dashboards get. For a photo it is JPEG, which is faster and a third of the size.
    """

    def __init__(self, image: Image.Image, photo: bool = False) -> None:
        self.image = image
        self.ending = "jpg" if photo else "png"
        self.encoded = self._as("JPEG", quality=85, subsampling=0) if photo else self.png

    @cached_property
    def png(self) -> bytes:
        return self._as("PNG", compress_level=1)  # several times faster than the default, and little larger

    def _as(self, kind: str, **options: int) -> bytes:
        self.image.save(encoded := io.BytesIO(), kind, **options)
        return encoded.getvalue()


@dataclass(frozen=True)
class Histogram:
    """Bin counts and edges, with the sum and the sum of squares that TensorBoard asks for."""

    counts: list[int]
    edges: list[float]
    total: float
    squares: float

    @classmethod
    def of(cls, values: Tensor) -> Self | None:
        """The histogram of the finite values, or None if there are none."""
        numbers = values.flatten().numpy().astype(np.float64)
        numbers = numbers[np.isfinite(numbers)]
        if not numbers.size:
            return None
        counts, edges = np.histogram(numbers, bins=64)
        return cls(counts.tolist(), edges.tolist(), float(numbers.sum()), float(np.square(numbers).sum()))


@dataclass(frozen=True)
class Embedding:
    """A vector for each sample, with columns that describe the samples."""

    vectors: Tensor
    columns: dict[str, list[Any]]


@dataclass
class Record:
    """Everything that one run writes, by its full key."""

    moment: Moment
    scalars: dict[str, float] = field(default_factory=dict)
    pictures: dict[str, Picture] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    alerts: list[tuple[str, str]] = field(default_factory=list)  # title and text
    histograms: dict[str, Histogram] = field(default_factory=dict)
    tables: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # columns of text, numbers or images
    embeddings: dict[str, Embedding] = field(default_factory=dict)
    files: BoundedFiles = field(default_factory=BoundedFiles)  # the same for all records of a training


def wrapped(text: str) -> str:
    """The text in lines of at most 100 characters, because dashboards do not wrap preformatted text."""
    return "\n".join(
        textwrap.fill(line, 100, subsequent_indent="  ", replace_whitespace=False) for line in text.splitlines()
    )
