"""Bounded, evenly spaced selections of runs, with the first and the latest among them."""

from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


def thinned(size: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `size`, from the first to the last."""
    return [int(place) for place in np.linspace(0, size - 1, min(size, most)).round()]


class Thinned(Generic[T]):
    """Keeps at most `most` evenly spaced items of a growing sequence, with the first and the latest among them."""

    def __init__(self, most: int = 12) -> None:
        self._most = most
        self._stride = 1
        self._count = 0
        self._items: list[tuple[int, T]] = []

    def append(self, item: T) -> None:
        if len(self._items) == self._most and self._items[-1][0] % self._stride == 0:
            self._stride *= 2
        self._items = [(number, kept) for number, kept in self._items if number % self._stride == 0]
        self._items.append((self._count, item))
        self._count += 1

    @property
    def items(self) -> list[T]:
        return [item for _, item in self._items]
