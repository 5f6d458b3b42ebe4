"""Reading and rebuilding the nested containers that batches and outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from types import NoneType
from typing import Any

from torch import Tensor, nn

Path = tuple[Hashable, ...]
PLAIN = frozenset({NoneType, bool, int, float, str})  # types whose values hold nothing and cannot change
_LEAVES = PLAIN | {Tensor}


def children(node: Any) -> dict[Any, Any]:
    """The members of a container by key, position or attribute name. Empty for anything else."""
    if type(node) in _LEAVES:  # the commonest case, ahead of the slow tests
        return {}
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
    if isinstance(tree, Tensor):
        return {(): tree}
    return {(key, *path): x for key, member in children(tree).items() for path, x in tensors(member).items()}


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
    """The tree with each tensor replaced. The containers that hold any are new."""
    return _mapped(tree, function)[0]


def _mapped(node: Any, function: Callable[[Tensor], Tensor]) -> tuple[Any, bool]:
    if isinstance(node, Tensor):
        return function(node), True
    members = {key: _mapped(member, function) for key, member in children(node).items()}
    if not any(changed for _, changed in members.values()):
        return node, False
    return _rebuild(node, {key: member for key, (member, _) in members.items()}), True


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
