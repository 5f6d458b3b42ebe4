"""Finding each sample's partner in a step that compares embeddings: the other tower, view or member of a pair."""

from dataclasses import replace

from probelight.inspection.step.recording import Event, Recording, Value, upstream_events
from probelight.inspection.step.uses.use import Use, embeddings_of


def with_partner(use: Use, recording: Recording) -> Use | None:
    """The use whose scores are each sample's embedding, and whose labels are its partner's. None if it has none."""
    size = recording.batch.size
    pair = _where_two_meet(recording, size) or _within_call(use.call, size)
    if pair is None:
        return None
    own, partner = sorted(pair, key=lambda value: not value.trained)
    call = [event for event in upstream_events([own]) if event.is_model][-1]
    return replace(Use(call, own, "similarity", partner), knows_labels=True)


def _where_two_meet(recording: Recording, size: int) -> list[Value] | None:
    """The first two operands that come from different outputs of the model."""
    outputs: dict[Value, frozenset[Value]] = {}  # the latest ones behind each value
    for event in recording.events:
        operands = [value for value in event.inputs.values() if value in outputs]
        if event.is_model and event.module is not None:
            outputs |= {value: frozenset([value]) for value in event.results}
        elif operands:
            others = [value for value in operands if outputs[value].isdisjoint(outputs[operands[0]])]
            pair = [_as_rows(value, size) for value in (operands[0], *others[:1])]
            if others and pair[0] and pair[1] and pair[0].shape == pair[1].shape:
                return [pair[0], pair[1]]
            outputs |= dict.fromkeys(event.results, frozenset().union(*(outputs[value] for value in operands)))
    return None


def _within_call(call: Event, size: int) -> list[Value] | None:
    """Two outputs named like embeddings, as CLIP's are, or one output for two views that were joined into one batch."""
    if len(named := embeddings_of(call)) == 2:
        return named[::-1]  # the image's comes last, and the largest input is explained
    events = upstream_events(call.inputs.values())
    joins = any(
        x.name in ("cat", "concat") and len(x.inputs) > 1 and all(y.shape[:1] == (size,) for y in x.inputs.values())
        for x in events
    )
    views = [x for x in call.outputs.values() if len(x.shape) == 2 and x.shape[0] >= 2 * size]
    return views[:1] * 2 if joins and views else None


def _as_rows(value: Value | None, size: int) -> Value | None:
    """The latest form of it with one vector for each sample, as before a transposition."""
    while value is not None and value.producer is not None:
        is_turned = value.producer.name in ("t", "transpose", "permute", "get", "T", "mT")
        if len(value.shape) == 2 and value.shape[0] == size and value.shape[1] > 1 and not is_turned:
            return value
        value = (
            None if value.producer.is_model else next((x for x in value.producer.inputs.values() if x.from_model), None)
        )
    return None
