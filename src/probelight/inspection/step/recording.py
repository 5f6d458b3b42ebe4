"""A step as data: its operations and module calls, and which tensor goes where."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core.batch import Batch, plain
from probelight.core.layout import Shape
from probelight.core.trees import Path

CHECKED_ROWS = 3
SKETCH_WIDTH = 2048
OUTSIDE = "made outside torch"  # starts the path that stands for the field of what NumPy or a tokenizer made

Weight = tuple[nn.Module, str]  # a parameter or buffer, by its owner and its name there


@dataclass(eq=False)
class Value:
    """One tensor of the step, or one list of samples. A write in place makes a new value.

    It is made by an event, or else is a `field` of the batch, a `weight` or a `constant`.
    """

    shape: Shape
    dtype: torch.dtype | None  # None for a list
    producer: "Event | None" = None
    field: Path | None = None
    weight: Weight | None = None
    constant: Tensor | None = None
    fields: frozenset[Path] = frozenset()  # of the batch, on which it depends
    weighted: bool = False  # it depends on parameters
    trained: bool = False  # on parameters that are being trained
    single: bool = False  # it belongs to one sample of a list
    outside: bool = False  # it was made from Python data, at a time when that may have been the batch's
    filtered: bool = False  # a mask chose its rows
    sketch: Tensor | None = None  # some of its real numbers, if it is the model's

    @property
    def from_model(self) -> bool:
        return self.weighted and bool(self.fields)

    @property
    def from_data(self) -> bool:
        """Whether it comes from the batch without going through the model."""
        return bool(self.fields) and not self.weighted

    @property
    def from_outside(self) -> bool:
        return any(path[:1] == (OUTSIDE,) for path in self.fields)

    @property
    def floating(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point


@dataclass(eq=False)
class Event:
    """One call that the step makes: of a torch operation, or of a whole `module`."""

    number: int
    function: Callable[..., Any]
    module: nn.Module | None
    arguments: Any  # (args, kwargs), with placeholders at the paths of `inputs`
    inputs: dict[Path, Value]
    outputs: dict[Path, Value] = field(default_factory=dict)
    rewritten: dict[Value, Value] = field(default_factory=dict)  # the values that its write in place replaces
    weights: dict[Weight, Tensor] = field(default_factory=dict)  # those that the step had swapped in for it
    is_model: bool = False  # it applies parameters to something from the batch
    in_step: bool = True  # False in the hooks before the step
    autocast: torch.dtype | None = None
    after_size: bool = False  # the step had read a tensor's size
    after_numbers: bool = False  # the step had numbers of the batch in Python
    after_branch: bool = False  # it had read those from a tensor, or tested the batch in an `if`

    @property
    def name(self) -> str:
        """The operation's, as in `Operation`. A module's call has none."""
        return "" if self.module is not None else getattr(self.function, "__name__", "").strip("_")

    @property
    def results(self) -> list[Value]:
        return [*self.outputs.values(), *self.rewritten.values()]

    def argument(self, position: int, name: str) -> Value | None:
        return self.inputs.get((0, position)) or self.inputs.get((1, name))


@dataclass
class Recording:
    """The events of one step, and a copy of its batch from before they touched it."""

    batch: Batch
    paths: dict[nn.Module, str]  # of the model's parts
    events: list[Event] = field(default_factory=list)

    @property
    def calls_model(self) -> bool:
        return any(event.is_model and event.in_step for event in self.events)

    def downstream(self, values: Iterable[Value]) -> list[Event]:
        """The events that depend on these values, in order."""
        reached, found = set(values), []
        for event in self.events:
            if not reached.isdisjoint(event.inputs.values()):
                found.append(event)
                reached.update(event.results)
        return found


def upstream_events(values: Iterable[Value], given: Collection[Value] = ()) -> list[Event]:
    """The events that make these values from those `given`, in order."""
    found: set[Event] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if (event := value.producer) is not None and value not in given and event not in found:
            found.add(event)
            pending += [*event.inputs.values(), *event.rewritten]
    return sorted(found, key=lambda event: event.number)


def sources_of(values: Iterable[Value]) -> list[Value]:
    """These values, and all that they are made from."""
    values = list(values)
    return values + [source for event in upstream_events(values) for source in event.inputs.values()]


def sketch_of(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced numbers from each of the first rows: enough to recognise the tensor by."""
    rows: Tensor = torch.atleast_1d(plain(tensor).detach())[:CHECKED_ROWS]
    flat = rows.flatten(1) if rows.ndim > 1 else rows[:, None]
    return flat[:, :: flat.shape[1] // SKETCH_WIDTH + 1].clone()
