"""Undoing whatever is written to a model's attributes.

Objects keep their identity, so closures, bound methods and compiled wrappers go on working. What changes is what they
hold. Weights become detached views whose writes are undone, other tensors become copies, and every container gets its
contents back.
"""

import dataclasses
import inspect
import operator
import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from probelight.core.libraries import is_framework
from probelight.core.trees import PLAIN
from probelight.isolation.randomness import GENERATORS, borrow_generator, generators_named_by
from probelight.isolation.weights import memory_of, restored_weights

# A longer container is data, such as file names or a vocabulary. It is restored, but its items are not visited.
LONGEST_VISITED = 2048
_CONTAINERS = (OrderedDict, dict, set, list, deque)
_ENTRIES = re.compile(r"forward|__call__|__getitem__|\w+_step|\w+_batch_transfer")


@contextmanager
def restored_state(roots: Iterable[Any], seed: int, data: bool = False) -> Iterator[None]:
    """Puts back all that `roots` hold, and seeds their generators meanwhile. Data sets count only with `data`."""
    roots = list(roots)
    with ExitStack() as undo:
        snapshot = _Snapshot(seed, undo, data)
        for root in roots:
            snapshot.enter(root, in_model=False)
        for generator in generators_named_by([*snapshot.functions, *chain(*map(_code_run_by, snapshot.classes))]):
            snapshot.stand_in(generator, in_model=False)
        with restored_weights([*roots, *snapshot.stand_ins.values()]):
            yield


class _Snapshot:
    """Walks objects, and notes how to put each back. It runs at every call, so it skips plain values in bulk."""

    def __init__(self, seed: int, undo: ExitStack, data: bool) -> None:
        self.seed, self.undo, self.data = seed, undo, data
        self.classes: set[type] = set()
        self.functions: list[FunctionType] = []
        self.held: list[Any] = []  # keeps each id in `stand_ins` from being used again
        self.stand_ins: dict[int, Any] = {}
        self.empty: list[Any] = []  # most are a module's unused hook tables
        self.contents: list[tuple[Any, Any]] = []
        undo.callback(self.restore)

    def enter(self, owner: Any, in_model: bool) -> None:
        if isinstance(owner, nn.Module):
            in_model = True
            if is_sharded(owner):
                self.note(owner._parameters, owner._parameters)  # FSDP swaps these itself
        elif inspect.isroutine(owner) or inspect.isclass(owner):
            if type(owner) is FunctionType:
                self.functions.append(owner)
            return
        elif isinstance(owner, Dataset | Sampler) and not self.data:
            return  # our passes do not read it, and a thread of the user's may
        self.classes.add(kind := type(owner))
        for name, slot in vars(kind).items() if hasattr(kind, "__slots__") else ():
            if inspect.ismemberdescriptor(slot) and hasattr(owner, name):
                self.undo.callback(object.__setattr__, owner, name, getattr(owner, name))
                object.__setattr__(owner, name, self.stand_in(getattr(owner, name), in_model))
        self.stand_in(getattr(owner, "__dict__", None), in_model)

    def stand_in(self, value: Any, in_model: bool) -> Any:
        """What takes the place of `value` in the block. Only a model's tensors and arrays are replaced, by copies."""
        if id(value) in self.stand_ins:
            return self.stand_ins[id(value)]
        if isinstance(value, _CONTAINERS):
            self.borrow_container(self.note(value, value), in_model)
        elif isinstance(value, nn.Module):
            self.enter(self.note(value, value), in_model)
        elif type(value) is tuple:
            if len(value) <= LONGEST_VISITED and not PLAIN.issuperset(map(type, value)):
                items = tuple(self.stand_in(item, in_model) for item in value)
                return value if all(map(operator.is_, items, value)) else items
        elif isinstance(value, Tensor):
            if in_model and self.note(value, _stand_in_tensor(value)) is value and memory_of(value) is not None:
                self.undo.callback(setattr, value, "data", value.data)
            return self.stand_ins.get(id(value), value)
        elif isinstance(value, np.ndarray) and in_model and not isinstance(value, np.memmap):
            return self.note(value, value.copy())
        elif isinstance(value, GENERATORS):
            borrow_generator(self.note(value, value), self.seed, self.undo)
        elif not isinstance(value, str | int | float | None) and _is_safe_to_enter(self.note(value, value)):
            self.enter(value, in_model)
        return value

    def note(self, value: Any, stand_in: Any) -> Any:
        self.held.append(value)
        self.stand_ins[id(value)] = stand_in
        return stand_in

    def borrow_container(self, container: Any, in_model: bool) -> None:
        contents = dict(container) if isinstance(container, dict) else list(container)
        self.contents.append((container, contents))
        if isinstance(container, set) or len(container) > LONGEST_VISITED:
            return
        for key, item in contents.items() if isinstance(contents, dict) else enumerate(contents):
            if (kind := type(item)) in PLAIN:
                continue
            if kind in _CONTAINERS and not item:
                self.empty.append(item)
            elif (stand_in := self.stand_in(item, in_model)) is not item:
                container[key] = stand_in

    def restore(self) -> None:
        for container in filter(None, self.empty):
            container.clear()
        for container, contents in reversed(self.contents):
            _restore(container, contents)


def _is_safe_to_enter(value: Any) -> bool:
    """Whether this is a module, a transform, a record or a helper. Other threads may use a Trainer or a queue."""
    if callable(value) or dataclasses.is_dataclass(value) or isinstance(value, Dataset | Sampler | SimpleNamespace):
        return True
    bases = [base.__module__ for base in type(value).__mro__[:-1] if base.__module__ not in ("abc", "typing")]
    attributes = getattr(value, "__dict__", {}).values()
    return not any(map(is_framework, bases)) and all(
        type(x).__module__ not in ("threading", "_thread") for x in attributes
    )


def _code_run_by(kind: type) -> list[FunctionType]:
    """The methods through which our passes enter a class, and those that they name."""
    methods = {
        name: x
        for base in kind.__mro__[::-1]
        if not is_framework(base.__module__)
        for name, x in vars(base).items()
        if type(x) is FunctionType
    }
    pending, found = [name for name in methods if _ENTRIES.fullmatch(name)], {}
    while pending:
        if (name := pending.pop()) in methods and name not in found:
            found[name] = methods[name]
            pending += methods[name].__code__.co_names
    return list(found.values())


def is_sharded(module: nn.Module) -> bool:
    return bool(module._parameters) and any(hasattr(weight, "device_mesh") for weight in module._parameters.values())


def _stand_in_tensor(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().clone()  # the copy of an inference tensor is a normal one, which autograd accepts
    if type(tensor) is not nn.Parameter:
        return tensor  # a subclass may not survive being rebuilt
    weight = nn.Parameter(
        tensor.detach().clone() if tensor.is_inference() or tensor.is_sparse else tensor.detach(), requires_grad=False
    )
    vars(weight).update(vars(tensor))
    return weight


def _restore(container: Any, contents: Any) -> None:
    same_keys = len(container) == len(contents) and all(map(operator.is_, container, contents))
    if isinstance(container, dict):
        if not same_keys:
            container.clear()
        if not same_keys or not all(map(operator.is_, container.values(), contents.values())):
            for key, item in contents.items():
                container[key] = item
    elif not same_keys:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
