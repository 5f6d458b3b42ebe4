"""A bounded, evenly spaced selection of an endless sequence."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Thinned(Generic[T]):
    """Holds at most `most` items, among them always the first and the latest."""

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
