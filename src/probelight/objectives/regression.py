"""Tasks whose answer is a number."""

import torch
from torch import Tensor

from probelight.core.outcome import Outcome
from probelight.objectives.task import Chooser, Task


class Regression(Task):
    """`target` picks one of several outputs, by default the first. Label and prediction are that output's values."""

    name = "regression"
    score_name = "value"

    def fits(self, labels: Tensor) -> bool:
        return labels[0].numel() == self.shape[0]

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        output = Outcome(choose(None, logits.new_zeros(len(logits), dtype=torch.long)))
        label = None if labels is None else self.score(labels.reshape(logits.shape).float(), output)
        prediction = self.score(logits.float(), output)
        loss = None if label is None else (label - prediction).abs()
        return Outcome(output.target if self.shape[0] > 1 else None, label, prediction, loss=loss)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        return logits[:, 0] if outcome.target is None else super().score(logits, outcome)
