"""Which of a step's tensors are the scores, what kind they are, and which are their labels."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.layout import Shape
from probelight.inspection import names
from probelight.inspection.call import Family
from probelight.inspection.labels import same_numbers
from probelight.inspection.step.losses import COMPARISONS, FAMILIES, LossCatcher, LossSite, operands
from probelight.inspection.step.recording import Event, Recording, Value, sources_of, upstream_events
from probelight.inspection.step.replay import fields_of, replay

# After these, a tensor holds the same numbers.
_LAYOUT = set(
    """view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim contiguous clone
    detach to type type_as float double half long int cpu""".split()
)
_SOFTMAX = {"softmax", "log_softmax"}
_SIGMOID = {"sigmoid", "log_sigmoid"}
_CHOOSING = {"argmax", "topk"}
_PRODUCTS = {"matmul", "mm", "bmm", "einsum"}


@dataclass(frozen=True)
class Use:
    """Scores, and what the step does with them. Without a `family`, it does nothing that tells what they are."""

    call: Event  # the last of the model's events on the way to the scores
    scores: Value | None  # None where only `call`'s whole result is known, or they stay inside it
    family: Family | None = None
    labels: Value | None = None
    loss: Event | None = None  # the known loss, or the call inside which it lies
    inner: LossSite | None = None  # that loss within the call
    inner_labels: bool = False  # its labels are the data's
    knows_labels: bool = False  # no other field of the batch may be taken for them
    targets: frozenset[Value] = frozenset()  # arguments of the call that are targets of its losses
    classes: int | None = None
    ignored: int | None = None  # the label that the loss passes over

    @property
    def trained(self) -> bool:
        return any(value.trained for value in self.call.results)

    @property
    def supervised(self) -> bool:
        return self.labels is not None or self.inner_labels


def uses_in(recording: Recording, inside: Mapping[Event, "Inside"]) -> list[Use]:
    """Every use of the model's outputs, the one to explain first: the trained model's supervised loss."""
    events = [event for event in recording.events if event.in_step]
    known = [use for event in events if event.name in FAMILIES and (use := _at_loss(event, recording))]
    known = [_with_siblings(use, known, recording.batch.size) for use in known]
    known += [use for call, found in inside.items() for use in _inside(call, found)]
    losses = [use.loss for use in known if use.loss]
    calls = [event for event in events if event.is_model and not _is_loss(event)]
    spent = set(sources_of(value for event in losses + calls for value in event.inputs.values()))
    ends = [call for call in calls if spent.isdisjoint(call.results) and all(use.call is not call for use in known)]
    # A model whose output is a loss's target is a teacher.
    teaching = set(upstream_events(filter(None, (loss.argument(1, "target") for loss in losses if loss.name))))

    def rank(use: Use) -> tuple[bool, ...]:
        return (
            not use.trained,
            not use.supervised,
            not use.knows_labels and use.loss is None,
            use.call in teaching,
            use.family not in ("classes", "binary"),
        )

    others = [use for call in ends for use in _without_known_loss(call, recording, inside)]
    uses = sorted(sorted(known, key=lambda use: (use.loss or use.call).number) + others, key=rank)
    heads = [use for use in uses if use.labels and uses[0].labels and use.labels.fields == uses[0].labels.fields]
    main = max((use for use in heads if rank(use) == rank(uses[0])), key=prominence, default=None)
    return sorted(uses, key=lambda use: use is not main)


@dataclass(frozen=True)
class Inside:
    """What a call that returns a loss showed when it was run again."""

    catcher: LossCatcher
    tensors: Mapping[Value, Any]  # its inputs and outputs


def look_inside(recording: Recording) -> dict[Event, Inside]:
    """Runs the calls that return a loss again, because the real step is not watched inside them."""
    found = {}
    for call in recording.events:
        if call.module is not None and call.is_model and any(_is_scalar(x) for x in call.outputs.values()):
            given = replay(
                upstream_events(call.inputs.values()), fields_of(recording.batch, upstream_events(call.results))
            )
            with LossCatcher() as catcher:
                found[call] = Inside(catcher, replay([call], given))
    return found


def output_behind(scores: Value) -> Value:
    """The value that `scores` are another form of: the same numbers, or their softmax."""
    return _before(scores, _LAYOUT | _SOFTMAX | _SIGMOID | {"log"})[-1]


def _at_loss(loss: Event, recording: Recording) -> Use | None:
    scores, labels = loss.argument(0, "input"), loss.argument(1, "target")
    if scores is None or labels is None:
        return None
    if (labels.from_model, labels.trained) > (scores.from_model, scores.trained):
        scores, labels = labels, scores
    calls = [event for event in upstream_events([scores]) if event.is_model]
    if not calls:
        return None
    family, size = FAMILIES[loss.name], recording.batch.size
    classes = scores.shape[1] if family == "classes" and len(scores.shape) > 1 else None
    if not _has_rows(scores, size):  # flattened, or without the ignored samples
        scores = _before(scores, _LAYOUT | {"filter"})[-1]
    after_model = [event for event in upstream_events([scores]) if event.number > calls[-1].number]
    if not labels.from_data and (labels.trained or any(map(_compares, after_model))):
        family = "embeddings"
    own = _labels_for(scores, labels, size) if labels.from_data else None
    return Use(
        calls[-1],
        scores,
        family,
        own,
        loss,
        knows_labels=labels.from_data,
        classes=classes,
        ignored=loss.arguments[1].get("ignore_index"),
    )


def _with_siblings(use: Use, known: list[Use], size: int) -> Use:
    """One use for a loss that is called once for each class or variable, on a slice of the scores."""
    siblings = [x.loss for x in known if x.loss and use.loss and (x.call, x.loss.name) == (use.call, use.loss.name)]
    if len(siblings) < 2 or not use.knows_labels:
        return use
    scores = _latest_source([loss.argument(0, "input") for loss in siblings])
    labels = _latest_source([loss.argument(1, "target") for loss in siblings])
    if not (scores and labels and scores.from_model and labels.from_data) or scores.shape[:2] != (size, len(siblings)):
        return use
    if use.family == "classes" or (own := _labels_for(scores, labels, size)) is None:
        return use
    one_for_all = use.family == "binary" and math.prod(own.shape) < math.prod(scores.shape)
    return replace(use, scores=scores, labels=own, family="classes" if one_for_all else use.family, loss=None)


def _latest_source(values: list[Value | None]) -> Value | None:
    """The last value from the batch that all of these are made from."""
    each = [sources_of([value]) for value in values if value]
    shared = [x for x in each[0] if x.fields and all(x in sources for sources in each)] if each else []
    return max(shared, key=lambda x: x.producer.number if x.producer else -1, default=None)


def _inside(call: Event, found: Inside) -> Iterator[Use]:
    def same_as(tensor: Tensor, values: Iterable[Value]) -> Value | None:
        return next((value for value in values if same_numbers(tensor, found.tensors.get(value))), None)

    given = [value for value in call.inputs.values() if value.from_data]
    pairs = [operands(loss) for loss in found.catcher.losses]
    targets = frozenset(filter(None, (same_as(tensor, given) for pair in pairs for tensor in pair)))
    for number, (loss, (scores, labels)) in enumerate(zip(found.catcher.losses, pairs, strict=True)):
        swapped = same_as(scores, given) is not None
        scores, labels = (labels, scores) if swapped else (scores, labels)
        family = FAMILIES[loss.name]
        from_data = same_as(labels, given) is not None or (
            not labels.is_floating_point() and any(not value.floating for value in given)
        )
        yield Use(
            call,
            same_as(scores, call.outputs.values()),
            "embeddings" if found.catcher.compares and not from_data else family,
            None,
            call,
            LossSite(number, swapped),
            from_data,
            from_data,
            targets,
            scores.shape[1] if family == "classes" and scores.ndim > 1 else None,
            loss.kwargs.get("ignore_index"),
        )


def _without_known_loss(call: Event, recording: Recording, inside: Mapping[Event, Inside]) -> Iterator[Use]:
    """A use for each output that goes anywhere, or else one for the call's whole result."""
    size, used = recording.batch.size, False
    given = frozenset().union(*(value.fields for value in call.inputs.values()))
    for output in (value for value in call.outputs.values() if value.floating and value.shape):
        later = recording.downstream([output])
        # The labels are the first field that the output is subtracted from, or meets without the model having got it.
        met = [(event, x) for event in later for x in event.inputs.values() if x.from_data]
        meetings = [(event, x) for event, x in met if not x.fields <= given or event.name in ("sub", "rsub")]
        in_floats = [event for event, _ in meetings if any(x.from_model and x.floating for x in event.inputs.values())]
        has_loss = bool(in_floats) or any(_is_scalar(x) for event in later for x in event.results if not meetings)
        choosing = [x for event in later if (x := _class_scores_at(event, size))]
        scores = output
        family: Family | None = None
        if any(_compares(event) or (event in inside and inside[event].catcher.compares) for event in later):
            family = "embeddings"
        elif choosing:
            scores, family = choosing[0], "classes"
        elif len(output.shape) > 3 and any(event.name in _SIGMOID for event in later) and meetings:
            family = "binary"
        elif has_loss:
            family = "unknown"
        labels = next(filter(None, (_labels_for(scores, x, size) for _, x in meetings[:1])), None)
        if family or labels:
            used = True
            yield Use(call, scores, family, labels)
    if not used:
        yield Use(call, None, "unknown" if any(map(_is_scalar, call.outputs.values())) else None)


def _class_scores_at(event: Event, size: int) -> Value | None:
    """The input of a softmax or argmax over the second axis, which shows that this axis holds classes."""
    scores = event.argument(0, "input")
    picks = event.name in _CHOOSING | _SOFTMAX or (event.name == "max" and len(event.outputs) == 2)
    if not picks or scores is None or scores.shape[:1] != (size,) or len(scores.shape) < 2:
        return None
    args, kwargs = event.arguments
    place = 2 if event.name == "topk" else 1
    axis = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", -1 if place == 2 else None))
    return scores if isinstance(axis, int) and axis % len(scores.shape) == 1 and scores.shape[1] > 1 else None


def _labels_for(scores: Value, labels: Value, size: int) -> Value | None:
    """The latest form of `labels` with a row for each sample, shaped like the scores with or without their classes."""

    def squeezed(shape: Shape) -> Shape:
        return tuple(length for length in shape if length > 1)

    fitting = (squeezed(scores.shape[1:]), squeezed(scores.shape[2:]))
    forms = _before(labels, _LAYOUT | {"filter", "one_hot"})
    return next((form for form in forms if _has_rows(form, size) and squeezed(form.shape[1:]) in fitting), None)


def _before(value: Value, names: Collection[str]) -> list[Value]:
    """The value and those that it was made from by these operations, the latest first. "filter" is a row mask."""
    forms = [value]
    while (event := forms[-1].producer) is not None and (source := event.argument(0, "input")) is not None:
        is_filter = event.name == "getitem" and any(x.dtype == torch.bool for x in list(event.inputs.values())[1:])
        if ("filter" if is_filter else event.name) not in names:
            break
        forms.append(source)
    return forms


def _has_rows(value: Value, size: int) -> bool:
    return value.shape[:1] == (size,) and not value.filtered


def _compares(event: Event) -> bool:
    from_model = sum(value.from_model for value in event.inputs.values())
    return event.name in COMPARISONS or (event.name in _PRODUCTS and from_model > 1)


def _is_scalar(value: Value) -> bool:
    return value.floating and value.shape == ()


def _is_loss(call: Event) -> bool:
    """Whether this is a loss with parameters of its own: it gets the model's output, and returns single numbers."""
    return all(map(_is_scalar, call.outputs.values())) and any(value.from_model for value in call.inputs.values())


def output_names(use: Use) -> list[Hashable]:
    """What `output=` may call the model's output from which these scores come."""
    if use.scores is None:
        return []
    reached = sources_of([use.scores])
    return [name for path, x in use.call.outputs.items() if x in reached for name in (trees.dotted(path), *path[-1:])]


def prominence(use: Use) -> tuple[bool, int]:
    """How likely this is the main head among those for one label: it is named like logits, or has the finest grid."""
    return any(name in names.LOGITS for name in output_names(use)), _grid_size(use)


def _grid_size(use: Use) -> int:
    """Of the model's own output, because a step enlarges those of its coarse heads."""
    outputs = [value for value in use.call.outputs.values() if use.scores and value in sources_of([use.scores])]
    return max((math.prod(value.shape[2:]) for value in outputs), default=0)
