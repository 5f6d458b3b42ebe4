"""Tasks whose answer is a vector to compare with others."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from probelight.core.config import Config
from probelight.core.messages import ArgumentError
from probelight.core.outcome import NO_LABEL, Outcome
from probelight.core.rows import widened
from probelight.inspection.call import Call
from probelight.inspection.outputs import Readout
from probelight.objectives.objective import MADE_BY_STEP, Objective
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


class Similarity(Task):
    """The cosine between a sample's vector and its partner's. That is given as the label, so it stays as it is."""

    name = "similarity"
    score_name = "cosine similarity"
    subject = "each sample and its own partner, which is held fixed"

    @property
    def classes(self) -> None:
        return None

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        outcome = Outcome(region=labels)
        similarity = self.score(logits, outcome).float()
        return replace(outcome, prediction=similarity, loss=1 - similarity)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        assert outcome.region is not None
        return F.cosine_similarity(widened(logits), widened(outcome.region))


def similarity_objective(call: Call, output: Tensor, config: Config) -> Objective:
    if not isinstance(config.target, str):
        raise ArgumentError(
            "An embedding has no classes. Leave `target` out, or pass a function (output, batch) -> scores."
        )
    shape = tuple(output.shape[1:])
    return Objective(
        Similarity(shape), Readout((), None, False, shape), MADE_BY_STEP, config.target, labels_from_step=True
    )
