"""Tasks whose answer is a vector to compare with others."""

from typing import Any

from torch import Tensor

from probelight.core.outcome import NO_LABEL, Outcome
from probelight.objectives.task import Chooser, Task


class EmbeddingTask(Task):
    """A vector for each sample. It has no prediction, and no score but a `target` function's."""

    name = "embedding"

    @property
    def classes(self) -> None:
        return None

    def fits(self, labels: Tensor) -> bool:
        return labels[0].numel() == 1 and not labels.is_floating_point()

    def read(self, logits: Any, labels: Tensor | None, choose: Chooser) -> Outcome:
        return Outcome(label=None if labels is None else labels.flatten().long().clamp(min=NO_LABEL))
