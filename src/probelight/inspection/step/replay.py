"""Runs recorded events again, on other samples and on any number of them."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch, plain
from probelight.inspection.step.batches import Recomputed
from probelight.inspection.step.recording import Event, Value
from probelight.isolation.patches import without_file_writes

# Operations that are told sizes in Python numbers, among which the recorded batch size may stand.
_RESHAPING = {"view", "reshape", "unflatten"}
_SIZED = _RESHAPING | set(
    """expand broadcast_to repeat tile arange eye zeros ones full empty rand randn new_zeros new_ones new_full
    new_empty split""".split()
)


def replay(
    events: Sequence[Event],
    given: dict[Value, Any],
    sizes: tuple[int, int] | None = None,
    windows: Collection[Event] = (),
) -> "Replayed":
    """Runs `events` from the `given` values. `sizes` are the recorded and the present batch size, to be exchanged.

    The events among `windows` keep no activations.
    """
    replayed = Replayed(given)
    for event in events:
        inputs = {path: replayed[value] for path, value in event.inputs.items()}
        args, kwargs = trees.substitute(event.arguments, inputs)
        if sizes and event.after_size and sizes[0] != sizes[1]:
            args, kwargs = _resized(event, args, kwargs, *sizes)
        run = partial(_run, event, list(inputs.values()))
        result = Recomputed.apply(run, *args) if event in windows else run(*args, **kwargs)
        replayed.last = result
        replayed.update({new: replayed[old] for old, new in event.rewritten.items()})
        for path, value in event.outputs.items():
            with suppress(KeyError):  # a list with an entry for each sample is now shorter
                replayed[value] = trees.member(result, path)
    return replayed


def _run(event: Event, inputs: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    with _autocast(event, inputs), without_file_writes():
        return event.function(*([] if event.module is None else [event.module]), *args, **kwargs)


class Replayed(dict[Value, Any]):
    """The tensor of each value, and the whole result of the `last` event."""

    last: Any = None

    def __missing__(self, value: Value) -> Tensor:
        if value.weight is not None:
            weight: Tensor = getattr(*value.weight)
            return weight
        if value.constant is None:
            raise KeyError("a tensor that the recorded step had is missing for these samples")
        self[value] = copy = plain(value.constant).detach().clone()
        return copy


def has_sizes(events: Iterable[Event]) -> bool:
    """Whether a size that the step read may stand among the arguments of these events."""
    return any(event.after_size and numbers_in(event) for event in events)


def trims(events: Iterable[Event]) -> bool:
    """Whether these events may cut a batch to a length that the step took from it."""
    slices = [x for event in events if event.after_numbers for _, x in trees.leaves(event.arguments)]
    return any(isinstance(x, slice) and x.stop is not None for x in slices)


def has_batch_numbers(events: Iterable[Event]) -> bool:
    """Whether a number that the step took from its batch may stand among them. It would be wrong for other samples."""
    return any(event.after_numbers and numbers_in(event) for event in events)


def numbers_in(event: Event) -> list[Any]:
    """The Python numbers among its arguments, except the small ones, which are axes and the like."""
    leaves = [leaf for _, leaf in trees.leaves(event.arguments)]
    leaves += [end for leaf in leaves if isinstance(leaf, slice) for end in (leaf.start, leaf.stop)]
    leaves = [leaf.tolist() if isinstance(leaf, np.ndarray | Tensor) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, Real | list) and leaf not in (-2, -1, 0, 1, 2, [])]


def _resized(event: Event, args: Any, kwargs: Any, recorded: int, present: int) -> tuple[Any, Any]:
    """The arguments for another batch size. The check shows if they are right.

    A module's repeated lists get the new length. Of an operation's numbers, the likeliest to be the size is exchanged.
    """
    if event.module is not None:
        resize = partial(_repeated_anew, recorded=recorded, present=present)
        return tuple(map(resize, args)), {name: resize(x) for name, x in kwargs.items()}
    source, first = event.inputs.get((0, 0)), args[0] if args else None
    changed = source is not None and isinstance(first, Tensor) and tuple(first.shape) != source.shape
    leaves = dict(trees.leaves((args, kwargs)))
    if event.name == "getitem" and changed:
        rows = args[1][0] if isinstance(args[1], tuple) else args[1]
        if isinstance(rows, range) and rows == range(recorded):
            rows = range(present)
        elif isinstance(rows, slice):
            start, stop = (x // recorded * present if x and x % recorded == 0 else x for x in (rows.start, rows.stop))
            rows = slice(start, stop, rows.step)
        return (first, (rows, *args[1][1:]) if isinstance(args[1], tuple) else rows), kwargs
    numbers = {path: x for path, x in leaves.items() if type(x) is int and "dim" not in path}
    if event.name == "unflatten":
        numbers.pop((0, 1), None)
    if event.name not in _SIZED or (
        event.name in _RESHAPING and (not changed or next(iter(numbers.values()), -1) == -1)
    ):
        return args, kwargs
    multiples = [path for path, x in numbers.items() if x > 0 and x % recorded == 0]
    if not multiples:
        return args, kwargs
    leads = event.name in _RESHAPING and first.shape[:1] != source.shape[:1] if source and first is not None else False
    path = multiples[0] if leads else next((path for path in multiples if numbers[path] == recorded), multiples[0])
    resized: tuple[Any, Any] = trees.substitute((args, kwargs), {path: numbers[path] // recorded * present})
    return resized


def _repeated_anew(argument: Any, recorded: int, present: int) -> Any:
    """A list that holds one and the same entry for each sample, at the present batch size. Anything else as it is."""
    if not isinstance(argument, list) or len(argument) != recorded:
        return argument
    entries = {tuple((path, id(leaf)) for path, leaf in trees.leaves(entry)) for entry in argument}
    return argument[:1] * present if len(entries) == 1 else argument


def _autocast(event: Event, inputs: list[Any]) -> AbstractContextManager[Any]:
    """Passes run without autocast, except where an event gets half-precision tensors and so needs it."""
    half = [x for x in inputs if isinstance(x, Tensor) and x.dtype == event.autocast]
    return torch.autocast(half[0].device.type, event.autocast, cache_enabled=False) if half else nullcontext()


def fields_of(batch: Batch, events: Sequence[Event], also: Iterable[Value] = ()) -> dict[Value, Any]:
    """The fields that these events read, and those among `also`. They are copies if an event may write to them."""
    values = [*also, *(x for event in events for x in (*event.inputs.values(), *event.rewritten))]
    keep = torch.clone if any(event.rewritten or event.module is not None for event in events) else Tensor.detach
    return {x: trees.map_tensors(trees.member(batch.tree, x.field), keep) for x in set(values) if x.field is not None}
