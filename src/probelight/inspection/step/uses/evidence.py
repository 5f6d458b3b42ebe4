"""What a step shows about outputs that reach no known loss."""

from collections.abc import Iterator, Mapping

import torch

from probelight.core.trees import Path
from probelight.inspection.call import Family
from probelight.inspection.labels import label_fields
from probelight.inspection.step.recording import Event, Recording, Value
from probelight.inspection.step.uses.use import (
    LAYOUT_CHANGES,
    SIGMOIDS,
    SOFTMAXES,
    Inside,
    Use,
    compares,
    forms_before,
    is_scalar,
    labels_for,
)

_CHOOSING = {"argmax", "topk"}


_RECODING = {"add", "sub", "rsub", "getitem", "where", "remainder", "floordiv", "floor_divide"}


def without_known_loss(call: Event, recording: Recording, inside: Mapping[Event, Inside]) -> Iterator[Use]:
    """A use for each output that goes anywhere, or else one for the call's whole result."""
    size, used = recording.batch.size, False
    given = frozenset().union(*(value.fields for value in call.inputs.values()))
    for output in (value for value in call.outputs.values() if value.floating and value.shape):
        later = recording.downstream([output])
        # The labels are the first field that the output is subtracted from, or meets without the model having got it.
        met = [(event, x) for event in later for x in event.inputs.values() if x.from_data]
        meetings = [(event, x) for event, x in met if not x.fields <= given or event.name in ("sub", "rsub")]
        in_floats = [event for event, _ in meetings if any(x.from_model and x.floating for x in event.inputs.values())]
        has_loss = bool(in_floats) or any(is_scalar(x) for event in later for x in event.results if not meetings)
        choosing = [x for event in later if (x := _class_scores_at(event, size))]
        scores = output
        family: Family | None = None
        if any(compares(event) or (event in inside and inside[event].catcher.compares) for event in later):
            family = "embeddings"
        elif choosing:
            scores, family = choosing[0], "classes"
        elif len(output.shape) > 3 and any(event.name in SIGMOIDS for event in later) and meetings:
            family = "binary"
        elif has_loss:
            family = "unknown"
        labels = next(filter(None, (labels_for(scores, x, size) for _, x in meetings[:1])), None)
        recoded = bool(meetings) and _recodes_prediction(meetings[0][0])
        if not meetings and family != "unknown":
            labels = _changed_labels(recording, scores, given)
        if family or labels:
            used = True
            yield Use(call, scores, family, None if recoded else labels, knows_labels=recoded)
    if not used:
        yield Use(call, None, "unknown" if any(map(is_scalar, call.outputs.values())) else None)


def _recodes_prediction(meeting: Event) -> bool:
    """Whether the step shifts or looks up the predicted class before it compares that with the labels."""
    predicted = [x for x in meeting.inputs.values() if x.from_model and not x.floating and x.dtype != torch.bool]
    makers = [forms_before(x, LAYOUT_CHANGES | {"filter"})[-1].producer for x in predicted]
    recoding = [event for event in makers if event is not None and event.name in _RECODING]
    return any(event.name != "getitem" or not event.inputs[0, 0].from_model for event in recoding)


def _changed_labels(recording: Recording, scores: Value, given: frozenset[Path]) -> Value | None:
    """What the step last makes of a field that looks like labels, where it only hands them on beside the scores."""
    likely = set(label_fields(recording.batch)) - given
    made = [x for event in recording.events if event.name in _RECODING for x in event.results if x.from_data]
    classes = [x for x in made if x.fields <= likely and not x.floating and x.shape == (recording.batch.size,)]
    return classes[-1] if classes and len(scores.shape) == 2 else None


def _class_scores_at(event: Event, size: int) -> Value | None:
    """The input of a softmax or argmax over the second axis, which shows that this axis holds classes."""
    scores = event.argument(0, "input")
    picks = event.name in _CHOOSING | SOFTMAXES or (event.name == "max" and len(event.outputs) == 2)
    if not picks or scores is None or scores.shape[:1] != (size,) or len(scores.shape) < 2:
        return None
    args, kwargs = event.arguments
    place = 2 if event.name == "topk" else 1
    axis = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", -1 if place == 2 else None))
    return scores if isinstance(axis, int) and axis % len(scores.shape) == 1 and scores.shape[1] > 1 else None
