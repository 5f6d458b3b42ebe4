"""Finding each use of the model's outputs in a step, and the one to explain."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from probelight.inspection.labels import same_numbers
from probelight.inspection.step.recording import Event, Recording, Value, sources_of, upstream_events
from probelight.inspection.step.replay import fields_of, replay
from probelight.inspection.step.uses.evidence import without_known_loss
from probelight.inspection.step.uses.losses import FAMILIES, LossCatcher, LossSite, operands
from probelight.inspection.step.uses.use import (
    LAYOUT_CHANGES,
    Inside,
    Use,
    compares,
    embeddings_of,
    forms_before,
    has_rows,
    is_scalar,
    labels_for,
    prominence,
)


def uses_in(recording: Recording, inside: Mapping[Event, Inside]) -> list[Use]:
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
    others = [use for call in ends for use in without_known_loss(call, recording, inside)]
    uses = sorted(known, key=lambda use: (use.loss or use.call).number) + others
    uses = sorted((replace(use, teaches=use.call in teaching) for use in uses), key=lambda use: use.rank)
    main = max((use for use in uses if use.shares_labels_with(uses[0])), key=prominence, default=None)
    return sorted(uses, key=lambda use: use is not main)


def look_inside(recording: Recording) -> dict[Event, Inside]:
    """Runs the calls that return a loss again, because the real step is not watched inside them."""
    found = {}
    for call in recording.events:
        if call.module is not None and call.is_model and any(is_scalar(x) for x in call.outputs.values()):
            given = replay(
                upstream_events(call.inputs.values()), fields_of(recording.batch, upstream_events(call.results))
            )
            with LossCatcher() as catcher:
                found[call] = Inside(catcher, replay([call], given))
    return found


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
    if not has_rows(scores, size):  # flattened, or without the ignored samples
        scores = forms_before(scores, LAYOUT_CHANGES | {"filter"})[-1]
    after_model = [event for event in upstream_events([scores]) if event.number > calls[-1].number]
    if not labels.from_data and (labels.trained or any(map(compares, after_model))):
        family = "embeddings"
    own = labels_for(scores, labels, size) if labels.from_data else None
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
    if use.family == "classes" or (own := labels_for(scores, labels, size)) is None:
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
        has_towers = len(embeddings_of(call)) == 2 and same_as(labels, given) is None
        yield Use(
            call,
            same_as(scores, call.outputs.values()),
            "embeddings" if has_towers or (found.catcher.compares and not from_data) else family,
            None,
            call,
            LossSite(number, swapped),
            from_data,
            from_data,
            targets,
            scores.shape[1] if family == "classes" and scores.ndim > 1 else None,
            loss.kwargs.get("ignore_index"),
        )


def _is_loss(call: Event) -> bool:
    """Whether this is a loss with parameters of its own: it gets the model's output, and returns single numbers."""
    return all(map(is_scalar, call.outputs.values())) and any(value.from_model for value in call.inputs.values())
