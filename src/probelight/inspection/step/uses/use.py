"""Scores with their loss and labels, and how to follow tensors through changes of form."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from probelight.core import trees
from probelight.core.layout import Shape
from probelight.inspection import names
from probelight.inspection.call import Family
from probelight.inspection.step.recording import Event, Value, sources_of, upstream_events
from probelight.inspection.step.uses.losses import COMPARISONS, LossCatcher, LossSite

# After these, a tensor holds the same numbers.
LAYOUT_CHANGES = set(
    """view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim contiguous clone
    detach to type type_as float double half long int cpu""".split()
)


SOFTMAXES = {"softmax", "log_softmax"}


SIGMOIDS = {"sigmoid", "log_sigmoid"}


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
    teaches: bool = False  # the output is the target of another's loss

    @property
    def rank(self) -> tuple[bool, ...]:
        """The lowest is explained."""
        without_loss = self.loss is None and not self.knows_labels
        return (
            not self.trained,
            not self.supervised,
            without_loss,
            self.teaches,
            self.family not in ("classes", "binary"),
        )

    def shares_labels_with(self, other: "Use") -> bool:
        """Whether both are heads of equal rank for the same labels, as under deep supervision."""
        return (
            bool(self.labels and other.labels and self.labels.fields == other.labels.fields) and self.rank == other.rank
        )

    @property
    def trained(self) -> bool:
        return any(value.trained for value in self.call.results)

    @property
    def supervised(self) -> bool:
        return self.labels is not None or self.inner_labels


@dataclass(frozen=True)
class Inside:
    """What a call that returns a loss showed when it was run again."""

    catcher: LossCatcher
    tensors: Mapping[Value, Any]  # its inputs and outputs


def output_behind(scores: Value) -> Value:
    """The value that `scores` are another form of: the same numbers, or their softmax."""
    return forms_before(scores, LAYOUT_CHANGES | SOFTMAXES | SIGMOIDS | {"log"})[-1]


def output_names(use: Use) -> list[Hashable]:
    """What `output=` may call the model's output from which these scores come."""
    if use.scores is None:
        return []
    reached = sources_of([use.scores])
    return [name for path, x in use.call.outputs.items() if x in reached for name in (trees.dotted(path), *path[-1:])]


def prominence(use: Use) -> tuple[bool, int, int]:
    """How likely this is the main head for its labels: it is named like logits, has the finest grid, or is deepest."""
    depth = len({event.module for event in upstream_events(use.call.results) if event.is_model})
    return any(name in names.LOGITS for name in output_names(use)), _grid_size(use), depth


def _grid_size(use: Use) -> int:
    """Of the model's own output, because a step enlarges those of its coarse heads."""
    outputs = [value for value in use.call.outputs.values() if use.scores and value in sources_of([use.scores])]
    return max((math.prod(value.shape[2:]) for value in outputs), default=0)


def labels_for(scores: Value, labels: Value, size: int) -> Value | None:
    """The latest form of `labels` with a row for each sample, shaped like the scores with or without their classes."""

    def squeezed(shape: Shape) -> Shape:
        return tuple(length for length in shape if length > 1)

    fitting = (
        squeezed(scores.shape[1:]),
        squeezed(scores.shape[2:]),
        *[squeezed(scores.shape[1:-1])] * (len(scores.shape) == 3),
    )
    forms = forms_before(labels, LAYOUT_CHANGES | {"filter", "one_hot"})
    return next((form for form in forms if has_rows(form, size) and squeezed(form.shape[1:]) in fitting), None)


def forms_before(value: Value, names: Collection[str]) -> list[Value]:
    """The value and those that it was made from by these operations, the latest first. "filter" is a row mask."""
    forms = [value]
    while (event := forms[-1].producer) is not None and (source := event.argument(0, "input")) is not None:
        is_filter = event.name == "getitem" and any(x.dtype == torch.bool for x in list(event.inputs.values())[1:])
        if ("filter" if is_filter else event.name) not in names:
            break
        forms.append(source)
    return forms


def has_rows(value: Value, size: int) -> bool:
    return value.shape[:1] == (size,) and not value.filtered


def compares(event: Event) -> bool:
    from_model = sum(value.from_model for value in event.inputs.values())
    return event.name in COMPARISONS or (event.name in _PRODUCTS and from_model > 1)


def is_scalar(value: Value) -> bool:
    return value.floating and value.shape == ()


def embeddings_of(call: Event) -> list[Value]:
    """The call's outputs that are named like embeddings."""
    return [x for path, x in call.outputs.items() if path and names.is_embedding(path[-1]) and len(x.shape) == 2]
