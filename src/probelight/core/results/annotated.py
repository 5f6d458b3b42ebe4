"""Samples with their labels, predictions and names: all that a picture shows besides the maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from probelight.core.layout import Layout
from probelight.core.outcome import NO_LABEL, Outcome
from probelight.core.results.naming import Naming


@dataclass(frozen=True)
class Caption:
    label: str
    prediction: str
    confidence: str
    mistaken: bool


@dataclass(frozen=True)
class AnnotatedSamples:
    """Inputs with their outcome, their places in the data set, and the names to show."""

    inputs: Tensor
    mask: Tensor | None
    layout: Layout
    outcome: Outcome
    index: Sequence[int | str] | None
    naming: Naming

    def __post_init__(self) -> None:
        if self.naming.tokens is not None:  # the user's tokenizer stays on the training thread
            ids = self.inputs.unique().tolist() if self.layout.kind == "text" else []
            object.__setattr__(self, "naming", self.naming.with_tokens_of(ids))

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: list[int]) -> "AnnotatedSamples":
        mask = None if self.mask is None else self.mask[rows]
        index = [row if self.index is None else self.index[row] for row in rows]
        return AnnotatedSamples(self.inputs[rows], mask, self.layout, self.outcome.take(rows), index, self.naming)

    def caption(self, row: int) -> Caption:
        outcome = self.outcome
        number = f"#{row if self.index is None else self.index[row]}"
        label = number if outcome.label is None else f"{number}: {self.name_of(outcome.label[row])}"
        prediction = "" if outcome.prediction is None else self.name_of(outcome.prediction[row])
        confidence = "" if outcome.confidence is None else f"({float(outcome.confidence[row]):.0%})"
        return Caption(label, prediction, confidence, outcome.mistaken is not None and bool(outcome.mistaken[row]))

    def columns(self) -> dict[str, list[Any]]:
        """What is known of each sample, for a table."""
        outcome = self.outcome
        columns: dict[str, list[Any]] = {"sample": list(self.index or range(len(self)))}
        for name, values in (("label", outcome.label), ("prediction", outcome.prediction)):
            if values is not None:
                columns[name] = values.tolist() if values.is_floating_point() else [self.name_of(one) for one in values]
        for name, values in (("confidence", outcome.confidence), ("mistaken", outcome.mistaken)):
            if values is not None:
                columns[name] = values.tolist()
        return columns

    def name_of(self, value: Tensor) -> str:
        if value.is_floating_point():
            return f"{float(value):.4g}"
        return "none" if value == NO_LABEL else self.naming.classes.get(int(value), str(int(value)))

    def explained(self) -> str:
        """What the maps are evidence for."""
        target, label, prediction = self.outcome.target, self.outcome.label, self.outcome.prediction
        if target is None:
            is_pair = self.outcome.region is not None and self.outcome.region.is_floating_point() and label is None
            return (
                "the score"
                if not is_pair or prediction is None or not prediction.is_floating_point()
                else "the similarity to the partner"
            )
        if prediction is not None and prediction.is_floating_point():
            first = self.naming.classes.get(int(target[0]), f"output {int(target[0])}")
            return first if bool((target == target[0]).all()) else "the given outputs"
        for name, classes in (("the label", label), ("the prediction", prediction)):
            if classes is not None and bool(((target == classes) | (classes == NO_LABEL)).all()):
                return name
        return f"class {self.name_of(target[0])}" if bool((target == target[0]).all()) else "the given classes"
