"""Reading and rebuilding the nested containers that batches and outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

Path = tuple[Hashable, ...]


def children(node: Any) -> dict[Any, Any]:
    """The members of a container by key, position or attribute name. Empty for anything else."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if isinstance(node, Tensor | nn.Module | type):
        return {}
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    attributes = getattr(node, "__dict__", {})
    return dict(attributes) if any(isinstance(value, Tensor) for value in attributes.values()) else {}


def leaves(tree: Any, stop: Callable[[Any], bool] = lambda _: False, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    members = {} if stop(tree) else children(tree)
    if not members:
        yield path, tree
    for key, member in members.items():
        yield from leaves(member, stop, (*path, key))


def tensors(tree: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, Tensor)}


def member(tree: Any, path: Path) -> Any:
    for key in path:
        tree = children(tree)[key]
    return tree


def substitute(tree: Any, values: Mapping[Path, Any]) -> Any:
    """A copy of `tree` with `values` at their paths. The containers on those paths are new and keep their types."""
    if () in values:
        return values[()]
    below: dict[Hashable, dict[Path, Any]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    if not below:
        return tree
    members = children(tree)
    return _rebuild(tree, members | {key: substitute(members[key], inner) for key, inner in below.items()})


def map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return substitute(tree, {path: function(tensor) for path, tensor in tensors(tree).items()})


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _rebuild(node: Any, members: dict[Any, Any]) -> Any:
    if hasattr(node, "_fields"):
        return type(node)(**members)
    if isinstance(node, list | tuple):
        return type(node)(list(members.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return members
    rebuilt = copy.copy(node)
    for key, value in members.items():
        if isinstance(node, Mapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # also sets the fields of a frozen dataclass
    return rebuilt
