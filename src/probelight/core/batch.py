"""A batch in any container, from which samples can be taken."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.messages import ProbelightError
from probelight.core.rows import select
from probelight.core.trees import Path


@dataclass(frozen=True)
class Batch:
    """Samples in any container, `tree`. Its `fields` are the tensors, arrays and lists with an entry for each."""

    tree: Any
    size: int
    fields: dict[Path, Any]
    time_first: frozenset[Path] = frozenset()  # the fields that the loader yields with their first two axes exchanged

    @classmethod
    def of(cls, tree: Any, size: int | None = None) -> Self:
        size = _count_samples(tree) if size is None else size
        return cls(tree, size, dict(_find_fields(tree, size)))

    @classmethod
    def from_loader(cls, tree: Any, size: int | None = None) -> Self:
        """Also takes sequences with time on the first axis. A field such as the labels then counts the samples."""
        tensors = trees.tensors(tree)
        count = size or next((len(x) for x in tensors.values() if x.ndim == 1), None)
        turned = {path: x.transpose(0, 1) for path, x in tensors.items() if x.ndim <= 3 and x.shape[1:2] == (count,)}
        steps = {x.shape[1] for x in turned.values()}
        others = [x for path, x in tensors.items() if x.ndim and path not in turned]
        if not turned or count in steps or any(len(x) in steps or (x.ndim > 1 and len(x) == count) for x in others):
            return cls.of(tree, size)
        return replace(cls.of(trees.substitute(tree, turned), count), time_first=frozenset(turned))

    def as_loaded(self, tree: Any) -> Any:
        """A tree like this batch's, with the axes in the loader's order."""
        return trees.substitute(tree, {x: trees.member(tree, x).transpose(0, 1).contiguous() for x in self.time_first})

    def from_loaded(self, tree: Any) -> Self:
        """The inverse of `as_loaded`, as a batch."""
        return replace(self.of(self.as_loaded(tree), self.size), time_first=self.time_first)

    @property
    def tensors(self) -> dict[Path, Tensor]:
        return {path: field for path, field in self.fields.items() if isinstance(field, Tensor)}

    def take(self, rows: Sequence[int]) -> Self:
        """A copy of these samples, which a model may edit in place."""
        return self._with({path: _take(field, list(rows)) for path, field in self.fields.items()}, len(rows))

    def replace(self, path: Path, field: Any) -> Self:
        return self._with(self.fields | {path: field}, self.size)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same fields, with `function` applied to their tensors."""
        return self._with({path: trees.map_tensors(field, function) for path, field in self.fields.items()}, self.size)

    def can_join(self, other: "Batch") -> bool:
        return self.signature() == other.signature()

    def join(self, *others: "Batch") -> Self:
        parts: list[Batch] = [self, *others]
        fields = {path: _join([part.fields[path] for part in parts]) for path in self.fields}
        return self._with(fields, sum(part.size for part in parts))

    def signature(self) -> dict[Path, Any]:
        """The shape and type of one sample in each field."""
        return {
            path: (tuple(field.shape[1:]), field.dtype) if isinstance(field, Tensor | np.ndarray) else None
            for path, field in self.fields.items()
        }

    def _with(self, fields: dict[Path, Any], size: int) -> Self:
        return type(self)(trees.substitute(self.tree, fields), size, fields, self.time_first)


def is_image_list(node: Any) -> bool:
    """Whether this is a list of single images, which is how detectors take images of different sizes."""
    return _is_list(node) and all(isinstance(x, Tensor) and x.ndim == 3 and len(x) in (1, 3) for x in node)


def _is_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and len(node) > 0 and not hasattr(node, "_fields")


def _count_samples(tree: Any) -> int:
    def holds_samples(node: Any) -> bool:
        return is_image_list(node) or (_is_list(node) and all(isinstance(text, str) for text in node))

    found = [leaf for _, leaf in trees.leaves(tree, stop=holds_samples)]
    counts = [
        len(leaf) for leaf in found if is_image_list(leaf) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim)
    ]
    counts += [len(leaf) for leaf in found if holds_samples(leaf)]
    if not counts:
        raise ProbelightError(f"The batch, a {type(tree).__name__}, holds no tensor of samples. Pass batched tensors.")
    return counts[0]


def _find_fields(node: Any, size: int, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Tensor | np.ndarray):
        if node.shape[:1] == (size,):
            yield path, node
    elif _is_list(node) and len(node) == size and not _holds_fields(node, size):
        yield path, node
    else:
        for key, member in trees.children(node).items():
            yield from _find_fields(member, size, (*path, key))


def _holds_fields(node: Sequence[Any], size: int) -> bool:
    """Whether a list as long as the batch holds fields, as `(images, labels)` does for two samples, and not samples."""

    def is_batched(item: Any) -> bool:
        if item is None:  # an optional field
            return True
        if isinstance(item, Mapping):
            return "boxes" not in item and all(map(is_batched, item.values()))
        return item.shape[:1] == (size,) if isinstance(item, Tensor) else _is_list(item) and len(item) == size

    return not is_image_list(node) and all(map(is_batched, node))


def _take(field: Any, rows: list[int]) -> Any:
    if isinstance(field, Tensor):
        return select(plain(field), rows)
    if isinstance(field, np.ndarray):
        return field[rows]
    return type(field)(trees.map_tensors(field[row], torch.clone) for row in rows)


def _join(fields: list[Any]) -> Any:
    first = fields[0]
    if isinstance(first, Tensor):
        return torch.cat([plain(field).to(first.device) for field in fields])
    return np.concatenate(fields) if isinstance(first, np.ndarray) else type(first)(chain.from_iterable(fields))


def plain(tensor: Tensor) -> Tensor:
    """The same numbers as a plain tensor. Subclasses such as MONAI's change how indexing and autograd behave."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor if type(tensor) is Tensor or wraps_others else tensor.as_subclass(Tensor)
