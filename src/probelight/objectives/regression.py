"""Tasks whose answer is a number, or a grid or series of numbers."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probelight.core.outcome import Outcome
from probelight.core.results.naming import Naming
from probelight.core.rows import widened
from probelight.objectives.task import Chooser, Task


@dataclass(frozen=True)
class Regression(Task):
    """Numbers for each sample. `target` picks one of several variables, by default the first.

    On a grid, the score is that variable's sum, and the label and the prediction are its mean.
    """

    name = "regression"
    score_name = "value"

    @property
    def classes(self) -> int:
        return self.shape[self.axis - 1]

    @property
    def dense(self) -> bool:
        return len(self.shape) > 1

    def fits(self, labels: Tensor) -> bool:
        return labels[0].numel() == math.prod(self.shape)

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        variable = choose(None, logits.new_zeros(len(logits), dtype=torch.long))
        predicted, label, loss = self._of(logits.float(), variable), None, None
        curves = [predicted]
        if labels is not None:
            true = self._of(labels.reshape(logits.shape).float(), variable)
            curves.append(true)
            label, loss = true.nanmean(1), (true - predicted).abs().nanmean(1)
        outcome = Outcome(variable if self.classes > 1 else None, label, predicted.mean(1), loss=loss)
        if len(self.shape) != 2:
            return outcome
        return replace(outcome, series=torch.stack(curves, 1), variables=torch.full_like(variable, self.classes))

    def named(self, naming: Naming, outcome: Outcome) -> Naming:
        """A forecast's variables are taken to be the input's, if they are as many."""
        are_inputs = len(self.shape) == 2 and naming.features is not None and len(naming.features) == self.classes
        return (
            replace(naming, classes=naming.classes or dict(enumerate(naming.features or ()))) if are_inputs else naming
        )

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        return widened(self._of(logits, outcome.target)).sum(1)

    def _of(self, values: Tensor, variable: Tensor | None) -> Tensor:
        """One variable's values, as `(batch, positions)`."""
        values = values.movedim(self.axis, 1).reshape(len(values), self.classes, -1)
        return values[:, 0] if variable is None else values[torch.arange(len(values), device=values.device), variable]


class RawOutput(Regression):
    """The output as it is, for a loss that we do not know. Integer labels may be classes, and are not shown."""

    name = "unknown, as the step has no loss that we know (for a classifier, pass `task=`)"
    score_name = "raw output"

    def fits(self, labels: Tensor) -> bool:
        return labels.is_floating_point() and super().fits(labels)
