"""Records a step while it runs, and leaves its results as they are.

Each module with parameters is one event, and nothing is watched inside it: there a watcher would turn off fused
kernels and make compiled code compile again.
"""

import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.libraries import is_a
from probelight.core.trees import Path
from probelight.inspection.layers.choice import plain_name
from probelight.inspection.operations import Interceptor, Operation
from probelight.inspection.step.recording import (
    OUTSIDE,
    Event,
    Recording,
    Value,
    Weight,
    sketch_of,
    sources_of,
)
from probelight.isolation.patches import StepWatch
from probelight.isolation.weights import memory_of

_SIZES = {"size", "len", "shape", "numel"}
_NUMBERS = {"item", "tolist", "numpy", "array", "int", "float", "index"}
_TESTS = {"bool", "equal", "allclose", "contains"}
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}


class StepRecorder(Interceptor):
    """Serves one step. `trained` are the modules that own a parameter which is being trained.

    `recording` is None once compiled code has hidden a part of the step, or the recorder itself has failed.
    It is `busy` while an event runs.
    """

    def __init__(self, model: nn.Module, batch: Any, copy: Batch, trained: Collection[nn.Module]) -> None:
        super().__init__()
        self.recording: Recording | None = Recording(
            copy, {part: plain_name(path) for path, part in model.named_modules()}
        )
        self.on_event: Callable[[Event | None], None] = lambda _: None  # gets None when numbers leave torch
        self._model, self._trained, self._size = model, trained, copy.size
        self._thread, self.busy, self._in_step = threading.get_ident(), False, False
        self._read_size = self._branched = False
        self._watch = StepWatch(self, self._on_call, self._abandon)
        self._values: Any = WeakIdKeyDictionary()
        self._sharing: WeakKeyDictionary[UntypedStorage, WeakValueDictionary[int, Tensor]] = WeakKeyDictionary()
        self._weights = {id(tensor): weight for weight, tensor in _weights_of(model)}
        self._memory = {weight: memory_of(tensor) for weight, tensor in _weights_of(model)}
        self._written: set[UntypedStorage | None] = set()
        self._lists: list[tuple[list[Any], Value]] = []
        for path, part in Batch.of(batch, copy.size).fields.items():
            if path in copy.time_first:
                continue
            if isinstance(part, list | tuple):
                self._lists.append((list(part), Value((len(part),), None, field=path, fields=frozenset([path]))))
            for inner, tensor in trees.tensors(part).items():
                origin = {"field": path + inner, "fields": frozenset([path]), "single": bool(inner)}
                self._assign(tensor, _value_like(tensor, **origin))
        for path in copy.time_first:
            self._assign(trees.member(batch, path), self._turned(path, copy.fields[path], trees.member(batch, path)))
        lists = [part for part in copy.fields.values() if not isinstance(part, Tensor)]
        in_python = [leaf for part in lists for _, leaf in trees.leaves(part[:1])]
        self._has_texts = any(isinstance(leaf, str | bytes) for leaf in in_python)
        self._read_numbers = any(isinstance(leaf, int | float | np.ndarray | np.number) for leaf in in_python)

    def _turned(self, path: Path, field: Tensor, real: Tensor) -> Value:
        """The value of a field with time first, as if the step had made it from the one with samples first."""
        assert self.recording is not None
        source = _value_like(field, field=path, fields=frozenset([path]))
        event = Event(len(self.recording.events), _time_first, None, ((None,), {}), {(0, 0): source}, in_step=False)
        event.outputs[()] = _value_like(real, producer=event, fields=source.fields)
        self.recording.events.append(event)
        return event.outputs[()]

    def start(self) -> None:
        self._watch.start()

    def enter_step(self) -> None:
        """Marks the end of the hooks. From here on, a direct call of a module's `forward` is seen too."""
        self._in_step = True
        with self._bookkeeping():
            self._watch.follow_forward(self._model)

    def stop(self) -> None:
        self._watch.stop()

    def intercept(self, operation: Operation) -> Any:
        return self._record(operation.function, None, operation.args, operation.kwargs, operation.run)

    def _on_call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        run = partial(function, module, *args, **kwargs)
        if self.busy or threading.get_ident() != self._thread:
            return run()
        with self._watch.paused():
            if self._is_one_event(module, (args, kwargs)):
                return self._record(function, module, args, kwargs, run)
        return run()

    def _is_one_event(self, module: nn.Module, arguments: Any) -> bool:
        """False for a wrapper around the step, such as DDP, and for a loss or metric, whose operations tell more."""
        if not self._in_step and any(part is self._model for part in module.modules()):
            return False
        values = [self._values.get(tensor) for tensor in trees.tensors(arguments).values()]
        compares = len(values) > 1 and any(value and value.from_model for value in values)
        return not compares or next(module.parameters(), None) is not None

    def _record(self, function: Any, module: nn.Module | None, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        event = None
        with self._bookkeeping():
            event = self._begin(function, module, (args, kwargs))
            written = None if module is not None else _written_by(Operation(function, args, kwargs))
            if written is not None:
                self._before_write(written)
        self.busy = True
        try:
            result = run()
        finally:
            self.busy = False
        if event is not None and self.recording is not None:
            told: list[Event | None] = []
            with self._bookkeeping():
                told = self._finish(event, result, written, args)
            for news in told:
                self.on_event(news)
        return result

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """A fault in here must not reach the user's step."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception:
            self.recording = None

    def _abandon(self) -> None:
        """Compiled code is about to run. It must find no trace of us."""
        if not self.busy and threading.get_ident() == self._thread:
            self.recording = None
            self.stop()

    def _begin(self, function: Any, module: nn.Module | None, arguments: Any) -> Event | None:
        if self.recording is None:
            return None
        inputs = {}
        for path, leaf in trees.leaves(arguments, stop=partial(self._is_sample_list, made_too=module is not None)):
            if isinstance(leaf, Tensor):
                inputs[path] = self._value_of(leaf)
            elif isinstance(leaf, slice):  # a tensor as its bound is read as a number
                self._read_numbers |= any(isinstance(end, Tensor) for end in (leaf.start, leaf.stop))
            elif isinstance(leaf, list | tuple) and leaf:
                inputs[path] = self._field_list(leaf) or self._made_list(leaf)
        event = self._event(function, module, arguments, inputs)
        own = [value.weight for value in inputs.values() if value.weight]
        own += [] if module is None else [weight for weight, _ in _weights_of(module)]
        event.weights = {weight: getattr(*weight).detach().clone() for weight in own if self._is_swapped(weight)}
        return event

    def _event(self, function: Any, module: nn.Module | None, arguments: Any, inputs: dict[Path, Value]) -> Event:
        assert self.recording is not None
        device = next((x.device.type for x in trees.tensors(arguments).values()), "cpu")
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return Event(
            len(self.recording.events),
            function,
            module,
            trees.substitute(arguments, dict.fromkeys(inputs, torch.empty(0))),
            inputs,
            in_step=self._in_step,
            autocast=torch.get_autocast_dtype(device) if autocast else None,
            after_size=self._read_size,
            after_numbers=self._read_numbers,
            after_branch=self._branched,
        )

    def _finish(self, event: Event, result: Any, written: Tensor | None, args: Any) -> list[Event | None]:
        """Adds the event if it made or changed a tensor. Returns what `on_event` is to hear."""
        assert self.recording is not None
        inputs, module = list(event.inputs.values()), event.module
        outputs = {} if isinstance(result, torch.Size) else trees.tensors(result)
        if not outputs and written is None and module is None:
            name = getattr(getattr(event.function, "__self__", None), "__name__", event.name)  # a property's
            self._read_size |= name in _SIZES and any(value.fields for value in inputs)
            self._read_numbers |= name in _NUMBERS and any(value.from_data for value in inputs)
            self._branched |= (name in _NUMBERS or name in _TESTS) and any(value.from_data for value in inputs)
            return [None] if name in _NUMBERS else []
        parts = [] if module is None or is_a(module, "Metric") else list(module.modules())
        applies_weights = bool(parts) and next(parts[0].parameters(), None) is not None
        fields = frozenset().union(*(value.fields for value in inputs))
        event.is_model = bool(fields) and (applies_weights or any(x.weighted and not x.fields for x in inputs))
        masks = [x for x in inputs[1:] if x.dtype == torch.bool and x.fields] if event.name == "getitem" else []
        origin = {
            "producer": event,
            "fields": fields,
            "weighted": applies_weights or any(value.weighted for value in inputs),
            "trained": any(part in self._trained for part in parts) or any(value.trained for value in inputs),
            "outside": (event.name in _FROM_PYTHON and self._may_come_from_batch) or any(x.outside for x in inputs),
            "filtered": bool(masks) or any(value.filtered for value in inputs),
        }
        if written is not None and memory_of(written) not in self._written:
            for tensor in self._sharers(written):
                old = self._values[tensor]
                event.rewritten[old] = self._assign(
                    tensor, _value_like(tensor, **origin | {"fields": fields | old.fields})
                )
        for path, tensor in outputs.items():
            # An operation such as `to` may hand its input back. That stays the same value, so lists stay known.
            if module is not None or not args or tensor is not args[0]:
                event.outputs[path] = self._assign(tensor, _value_like(tensor, **origin))
        if not event.results and module is None:
            return []
        event.number = len(self.recording.events)
        self.recording.events.append(event)
        return [event]

    def _assign(self, tensor: Tensor, value: Value) -> Value:
        if value.outside and not value.fields and not value.weighted and value.shape[:1] == (self._size,):
            value.fields = frozenset([(OUTSIDE, id(value))])
        self._values[tensor] = value
        if (memory := memory_of(tensor)) is not None:
            self._sharing.setdefault(memory, WeakValueDictionary())[id(tensor)] = tensor
            if value.from_model and value.floating:
                value.sketch = sketch_of(tensor)
        return value

    def _value_of(self, tensor: Tensor) -> Value:
        known: Value | None = self._values.get(tensor)
        if known is not None:
            return known
        if (weight := self._weights.get(id(tensor))) is not None:
            learned = weight[1] in weight[0]._parameters
            origin = {"weight": weight, "weighted": learned, "trained": learned and weight[0] in self._trained}
            return self._assign(tensor, _value_like(tensor, **origin))
        # `as_subclass` and the like make a twin of a tensor without an operation.
        for other in self._sharers(tensor):
            if other.dtype == tensor.dtype and other.is_set_to(tensor):
                return self._assign(tensor, self._values[other])
        return self._assign(tensor, _value_like(tensor, constant=tensor, outside=self._may_come_from_batch))

    @property
    def _may_come_from_batch(self) -> bool:
        """Whether the step's Python data may be made of the batch's: its texts, or numbers taken from its tensors."""
        return self._read_numbers or self._has_texts

    def _sharers(self, tensor: Tensor) -> list[Tensor]:
        """The known tensors that share its memory."""
        memory = memory_of(tensor)
        return [] if memory is None else list(self._sharing.get(memory, {}).values())

    def _before_write(self, tensor: Tensor) -> None:
        memory = memory_of(tensor)
        if memory is not None and memory in self._memory.values():
            self._written.add(memory)
        for other in self._sharers(tensor):
            if self._values[other].constant is other:
                self._values[other].constant = other.detach().clone()

    def _is_swapped(self, weight: Weight) -> bool:
        before, memory = self._memory.get(weight), memory_of(getattr(*weight))
        return before is not None and memory is not None and (memory is not before or memory in self._written)

    def _is_sample_list(self, node: Any, made_too: bool) -> bool:
        """Whether this is a list field of the batch or, with `made_too`, a list that the step made from one."""
        if not isinstance(node, list | tuple) or len(node) != self._size:
            return False
        if self._field_list(node):
            return True
        values = [self._values.get(tensor) for tensor in trees.tensors(node).values()]
        return made_too and isinstance(node, list) and bool(values) and all(map(_is_of_one_sample, values))

    def _field_list(self, node: Sequence[Any]) -> Value | None:
        return next((value for items, value in self._lists if all(map(operator.is_, items, node))), None)

    def _made_list(self, node: Any) -> Value:
        """Adds an event that gathers the list."""
        assert self.recording is not None
        inputs = {path: self._value_of(tensor) for path, tensor in trees.tensors(((node,), {})).items()}
        event = self._event(list, None, ((node,), {}), inputs)
        event.outputs[()] = Value(
            (len(node),), None, event, fields=frozenset().union(*(x.fields for x in inputs.values()))
        )
        self.recording.events.append(event)
        return event.outputs[()]


def _value_like(tensor: Tensor, **origin: Any) -> Value:
    return Value(() if tensor.is_nested else tuple(tensor.shape), tensor.dtype, **origin)


def _weights_of(model: nn.Module) -> list[tuple[Weight, Tensor]]:
    tables = [(part, table) for part in model.modules() for table in (part._parameters, part._buffers)]
    return [((part, name), x) for part, table in tables for name, x in table.items() if x is not None]


def _written_by(operation: Operation) -> Tensor | None:
    written = operation.input if operation.in_place else operation.kwargs.get("out")
    return written if isinstance(written, Tensor) else None


def _is_of_one_sample(value: Value | None) -> bool:
    return value is not None and any(source.single for source in sources_of([value]))


def _time_first(samples: Tensor) -> Tensor:
    return samples.transpose(0, 1).contiguous()
