"""The names of classes, columns and tokens, and the normalisation of images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial


@dataclass(frozen=True)
class Normalisation:
    mean: Sequence[float]
    std: Sequence[float]
    given: bool = False  # by the user; one that we found may not be the one that was applied


@dataclass(frozen=True)
class Naming:
    """How the user's numbers read to a person."""

    classes: Mapping[int, str]
    features: Sequence[str] | None = None
    tokens: Callable[[list[int]], list[str]] | None = None
    normalisation: Normalisation | None = None

    def words(self, ids: list[int]) -> list[str]:
        return list(map(str, ids)) if self.tokens is None else self.tokens(ids)

    def with_tokens_of(self, ids: list[int]) -> "Naming":
        """A copy that has looked these ids up, and knows no others."""
        known = dict(zip(ids, self.words(ids), strict=True)) if ids else {}
        return replace(self, tokens=partial(_looked_up, known))

    def columns(self, count: int) -> Sequence[str]:
        if self.features is not None and len(self.features) == count:
            return self.features
        return [f"feature {number}" for number in range(count)]


def _looked_up(known: Mapping[int, str], ids: list[int]) -> list[str]:
    return [known[number] for number in ids]
