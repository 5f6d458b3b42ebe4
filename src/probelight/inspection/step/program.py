"""The part of a recorded step that leads from the batch to the scores, cut where the model begins."""

import math
from collections.abc import Callable, Collection, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ProbelightError
from probelight.core.outcome import NO_LABEL
from probelight.core.trees import Path
from probelight.inspection.call import Call, Supervision, parameters_of
from probelight.inspection.step.batches import run_in_batches
from probelight.inspection.step.recording import Event, Recording, Value, sources_of, upstream_events
from probelight.inspection.step.replay import fields_of, has_batch_numbers, replay, trims
from probelight.inspection.step.uses.use import Use, output_behind

PASS_FORWARD = "Pass `forward=`, a function (module, batch) -> output."

_EXTREMES = {"max", "min", "amax", "amin", "aminmax"}
_REORDERING = {"getitem", "index_select", "gather", "take_along_dim"}


class Program:
    """Its first half prepares the model's `inputs` and the labels, and its second half is the model.

    The result is the scores or, with `whole_output`, all that the model's last call returns. With `first_view`, of
    views that the step joins into one batch only the first is followed.
    """

    def __init__(self, recording: Recording, use: Use, whole_output: bool, first_view: bool = False) -> None:
        self.recording, self.use, self.size = recording, use, recording.batch.size
        self.caught = use.inner is not None and use.scores is None and not whole_output
        self.scores = None if whole_output else use.scores
        self.results = [self.scores] if self.scores else list(use.call.outputs.values())
        events = upstream_events(self.results) or upstream_events(use.call.inputs.values())
        events += [use.call] * (use.call not in events)
        self.inputs = self._cut(events, first_view)
        self.model_events = upstream_events(self.results, self.inputs)
        self.model_events += [use.call] * (use.call not in self.model_events)
        self.input_events = upstream_events(self.inputs.values())
        self.label_events = upstream_events(filter(None, [use.labels]))
        self.aliases = self._aliases()

    def prepare(self, batch: Batch, sizes: tuple[int, int] | None = None) -> Batch:
        """For each sample of `batch` its fields, the model's arguments and, if the batch has them, its labels."""
        wanted = [*self.inputs.values(), *filter(None, [self.use.labels])]
        given = self._fields(batch, upstream_events(wanted), wanted)
        if given is None:
            wanted = list(self.inputs.values())
            given = self._fields(self._as_only_input(batch), self.input_events, wanted)
        if given is None:
            raise ProbelightError(
                "The step failed on the probe, whose batch lacks a field that it reads. Pass the batch in the form "
                "that the loader yields, or `forward=`."
            )
        tensors = replay(upstream_events(wanted), given, sizes)
        tree = {
            "batch": batch.tree,
            "arguments": dict(zip(self.aliases, (tensors[x] for x in self.inputs.values()), strict=True)),
        }
        labels = tensors[wanted[-1]] if len(wanted) > len(self.inputs) else None
        if labels is not None and self.use.labels is self.use.scores:  # joined views: the partner is the second
            labels = labels[batch.size : 2 * batch.size]
        return Batch.of(tree | {"labels": labels}, batch.size)

    def call(self, model: nn.Module, prepared: Batch, resize: bool, own_size: bool = False) -> Call:
        """The call for prepared samples. It puts in the weights that the step used, so it must be made in isolation.

        With `own_size`, it runs batches of the recorded size, one after another.
        """
        for event in self.model_events:
            for weight, tensor in event.weights.items():
                getattr(*weight).data = tensor.clone() if tensor.is_inference() else tensor
        tree, use = prepared.tree, self.use
        arguments, batch = Batch.of(tree["arguments"], prepared.size), Batch.of(tree["batch"], prepared.size)
        if len(arguments.fields) != len(self.inputs):
            raise ProbelightError(f"The step does not give the model a row for each sample. {PASS_FORWARD}")
        labels = tree["labels"]
        if use.inner is not None and use.inner_labels:
            labels = caught_labels(arguments, self.size, lambda some: self._catch(some, resize))
        keys = dict(zip(self.inputs, self.aliases, strict=True))
        target_fields = use.labels.fields if use.labels else frozenset()
        targets = [(key,) for value, key in keys.items() if value in use.targets or value.fields <= target_fields]
        aliases: dict[Path, list[Hashable]] = {(key,): own for key, own in self.aliases.items()}
        supervision = self.supervision(targets)
        function = partial(self._run, resize=resize)
        function = partial(run_in_batches, function, self.size) if own_size else function
        return Call(model, function, arguments, batch, (), aliases, supervision, without_ignored(labels, use))

    def supervision(self, targets: Collection[Path]) -> Supervision:
        use = self.use
        behind = use.scores and output_behind(use.scores)
        paths = [()] if self.scores or self.caught else [path for path, x in use.call.outputs.items() if x is behind]
        reconstructs = use.labels is not None and all(x.fields <= use.labels.fields for x in self.inputs)
        family = "values" if reconstructs and use.family == "binary" else use.family
        partner = None
        if family == "similarity" and use.labels is not None:
            own = frozenset().union(*(value.fields for value in self.inputs.values()))
            fields = [x for x in sources_of([use.labels]) if x.field is not None and x.field not in own and x.dtype]
            partner = max(fields, key=lambda x: math.prod(x.shape), default=Value((), None)).field
        return Supervision(family, next(iter(paths), None), use.classes, frozenset(targets), use.knows_labels, partner)

    def sketches(self) -> dict[Path, Tensor]:
        """Sketches of the real result: of its tensors with a row for each sample, or else of all, as for a detector."""
        outputs = {(): self.scores} if self.scores else self.use.call.outputs
        outputs = {path: x for path, x in outputs.items() if x.shape[:1] == (self.size,)} or outputs
        return {path: x.sketch for path, x in outputs.items() if x.sketch is not None and x.shape}

    @property
    def needs_step(self) -> bool:
        """Whether only the step itself can prepare other samples: it depends on its batch, or leaves torch."""
        values = sources_of([*self.inputs.values(), *filter(None, [self.use.labels])])
        branches = any(event.after_branch for event in self.model_events if event.is_model)
        takes_numbers = has_batch_numbers(self.input_events + self.label_events) or self.may_be_ragged
        # The check may miss the use of the batch's extremes, because its few samples may hold those.
        extremes = [x for x in values if x.producer and x.producer.name in _EXTREMES and x.shape[:1] != (self.size,)]
        return (
            branches
            or takes_numbers
            or any(x.single or x.from_outside or (x in extremes and x.from_data) for x in values)
        )

    @property
    def may_be_ragged(self) -> bool:
        """Whether the model's inputs may have another length in each batch, as when the step trims or tokenizes."""
        return trims(self.input_events) or any(x.from_outside and not x.floating for x in self.inputs.values())

    @property
    def modules(self) -> list[nn.Module]:
        return [event.module for event in self.model_events if event.module is not None and event.is_model]

    @property
    def stitches(self) -> bool:
        """Whether the scores are a grid, and the model gets crops: in several calls, or as a batch of another size."""
        inputs = [x for call in self._calls for x in call.inputs.values() if x.from_data and len(x.shape) > 3]
        crops = any(event.name == "getitem" for event in upstream_events(inputs))
        is_grid = self.scores is not None and len(self.scores.shape) > 3
        return crops and is_grid and (len(self._calls) > 1 or any(x.shape[0] != self.size for x in inputs))

    @cached_property
    def windows(self) -> set[Event]:
        """The calls on those crops, if there are several, and each is from one tensor to one tensor."""
        forms = [(list(x.inputs), len(x.arguments[0]), x.arguments[1], list(x.outputs)) for x in self._calls]
        are_plain = len(forms) > 1 and all(form == ([(0, 0)], 1, {}, [()]) for form in forms)
        return set(self._calls) if are_plain and self.stitches else set()

    @property
    def _calls(self) -> list[Event]:
        return [event for event in self.model_events if event.module is self.use.call.module and event.is_model]

    @property
    def may_reorder(self) -> bool:
        """Whether the step may sort the samples before the model gets them."""
        picks = [event for event in self.input_events if event.name in _REORDERING]
        return any(
            x.shape == (self.size,) and x.fields
            for event in picks
            if event.inputs[0, 0].fields
            for x in list(event.inputs.values())[1:]
        )

    def _run(self, arguments: dict[Any, Any], resize: bool) -> Any:
        return self._catch(arguments, resize)[0] if self.caught else self._replay(arguments, resize)

    def _catch(self, arguments: dict[Any, Any], resize: bool) -> tuple[Tensor, Tensor]:
        assert self.use.inner is not None
        scores, labels = self.use.inner.catch(partial(self._replay, arguments, resize))
        count = len(next(iter(arguments.values())))
        by_token = scores.ndim == 2 and len(scores) > count and not len(scores) % count
        return scores.unflatten(0, (count, -1)) if by_token else scores, labels

    def _replay(self, arguments: dict[Any, Any], resize: bool) -> Any:
        given = dict(zip(self.inputs, arguments.values(), strict=True))
        sizes = (self.size, len(next(iter(given.values())))) if resize else None
        tensors = replay(self.model_events, given, sizes, self.windows)
        return tensors[self.scores] if self.scores else tensors.last

    def _cut(self, events: list[Event], first_view: bool) -> dict[Value, Value]:
        """What the model's events get from the batch, each with the value that stands in for it.

        The cut moves back towards the batch past anything that would make a map meaningless or partial.
        """
        model = [event for event in events if event.is_model or any(x.from_model for x in event.inputs.values())]
        cut = {x: x for event in model for x in event.inputs.values() if x.from_data}
        for value in cut if first_view else ():
            if value.producer is not None and value.producer.name in ("cat", "concat") and value.shape[0] > self.size:
                cut[value] = next(iter(value.producer.inputs.values()))
        sorts = _permutations_among(cut)
        while moved := [x for x, own in cut.items() if x is own and x.producer and self._is_too_late(x, cut, sorts)]:
            event = max((x.producer for x in moved if x.producer), key=lambda event: event.number)
            cut = {x: own for x, own in cut.items() if x.producer is not event}
            cut |= {x: cut.get(x, x) for x in (*event.inputs.values(), *event.rewritten) if x.from_data}
        return cut

    def _is_too_late(self, value: Value, cut: Collection[Value], sorts: set[Event]) -> bool:
        if value.shape[:1] != (self.size,):
            return True  # time comes first, or tiles are folded into the batch
        if not sorts.isdisjoint(upstream_events([value])):
            return True  # sorted for packing. A permutation is no sample's own.
        sources = [x for x in sources_of([value]) if x.field is not None]
        if len(value.shape) == 2 and any(
            len(x.shape) > 2 and math.prod(x.shape) == math.prod(value.shape) for x in sources
        ):
            return True  # a flattened image
        # Of two ways from one field into the model, each would show only a part of the evidence.
        return value.floating and any(x is not value and x.floating and x.fields & value.fields for x in cut)

    def _aliases(self) -> dict[Hashable, list[Hashable]]:
        """For each input a key, and what a user may call it: the most telling name first."""
        single_call, aliases = len([event for event in self.model_events if event.is_model]) == 1, {}
        for number, value in enumerate(self.inputs):
            in_batch = [
                name
                for path in value.fields
                if len(value.fields) == 1 and not value.from_outside
                for name in (trees.dotted(path), *path[-1:])
            ]
            in_call: list[Hashable] = []
            for event in self.model_events:
                for path in (path[1:] for path, x in event.inputs.items() if x is value and event.module is not None):
                    if event.module is not None and len(path) == 1 and isinstance(path[0], int):
                        in_call += list(parameters_of(event.module))[path[0] : path[0] + 1]
                    in_call += [trees.dotted(path), path[-1]]
            own = in_call + in_batch if single_call else in_batch + [x for x in in_call if not str(x).isdigit()]
            key = next((name for name in own[:1] if name not in aliases), number)
            aliases[key] = own or [number]
        return aliases

    def _fields(self, batch: Batch, events: list[Event], wanted: list[Value]) -> dict[Value, Any] | None:
        try:
            return fields_of(batch, events, wanted)
        except KeyError:
            return None

    def _as_only_input(self, batch: Batch) -> Batch:
        """Puts a probe that is nothing but inputs in the place of the one field that the model reads."""
        fields = frozenset().union(*(value.fields for value in self.inputs.values()))
        if len(batch.fields) != 1 or len(fields) != 1:
            return batch
        (tree,) = batch.fields.values()
        for key in reversed(next(iter(fields))):
            tree = {key: tree}
        return Batch.of(tree, batch.size)


def _permutations_among(values: Collection[Value]) -> set[Event]:
    """The sorts whose indices are among these values."""
    sorts = {x.producer for x in values if x.producer and x.producer.name in ("sort", "argsort")}
    return {event for event in sorts if list(event.outputs.values())[-1] in values}


@torch.no_grad()
def caught_labels(batch: Batch, most: int, catch: Callable[[Any], tuple[Tensor, Tensor]]) -> Tensor | None:
    """The labels that a loss gets for these samples, `most` at a time. None unless each sample has as many."""
    parts = [batch.take(rows.tolist()) for rows in torch.arange(batch.size).split(max(most, 2))]
    each = [(torch.atleast_1d(catch(part.tree)[1]), part.size) for part in parts]
    if any(labels.numel() % size for labels, size in each):
        return None
    return torch.cat([labels if len(labels) == size else labels.reshape(size, -1) for labels, size in each])


def without_ignored(labels: Tensor | None, use: Use) -> Tensor | None:
    if labels is None or use.ignored is None or labels.is_floating_point():
        return labels
    return labels.long().masked_fill(labels.long() == use.ignored, NO_LABEL)
