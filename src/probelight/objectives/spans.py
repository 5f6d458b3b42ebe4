"""Question answering: the answer is a span of the text."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.config import Config
from probelight.core.messages import ArgumentError
from probelight.core.outcome import Outcome
from probelight.core.results.naming import Naming
from probelight.core.trees import Path
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.operations import Squash
from probelight.inspection.outputs import Readout
from probelight.objectives.objective import Objective
from probelight.objectives.task import Chooser, Task

LONGEST = 30  # tokens of a predicted answer


@dataclass(frozen=True)
class SpanReadout(Readout):
    """The logits of the start and of the end, as `(batch, 2, positions)`."""

    def logits(self, output: Any, squashes: list[Squash]) -> Tensor:
        return torch.stack([trees.member(output, (*self.path, name)) for name in names.SPAN_LOGITS], 1)


@dataclass(frozen=True)
class SpanExtraction(Task):
    """The score is the logit of the span's start plus that of its end. The label and the prediction are its start."""

    ends: tuple[Path, ...] = ()  # the batch's fields with the true start and end

    name = "question answering"
    score_name = "sum of the start's and the end's logits"

    @property
    def classes(self) -> None:
        return None

    def labels_in(self, call: Call, labels: Tensor | None) -> Tensor | None:
        return torch.stack([call.batch.fields[path].flatten() for path in self.ends], 1) if self.ends else None

    def named(self, naming: Naming, outcome: Outcome) -> Naming:
        return replace(naming, classes={place: f"from token {place}" for place in range(self.shape[1])})

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        probabilities, places = logits.float().softmax(2), torch.arange(logits.shape[2], device=logits.device)
        lengths = places - places[:, None]
        each = probabilities[:, 0, :, None] * probabilities[:, 1, None] * ((lengths >= 0) & (lengths < LONGEST))
        confidence, best = each.flatten(1).max(1)
        predicted = torch.stack([best // len(places), best % len(places)], 1)
        if labels is None:
            return Outcome(predicted[:, 0], None, predicted[:, 0], confidence, span=predicted)
        labels = labels.long().clamp(0, len(places) - 1)
        span = labels.where(choose(torch.zeros_like(best), torch.ones_like(best))[:, None] == 0, predicted)
        loss = -probabilities.gather(2, labels[..., None]).log().mean((1, 2))
        mistaken = (labels != predicted).any(1)
        return Outcome(span[:, 0], labels[:, 0], predicted[:, 0], confidence, mistaken, loss=loss, span=span)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        assert outcome.span is not None
        return logits.gather(2, outcome.span[..., None]).sum((1, 2))


def span_objective(call: Call, output: Any, config: Config) -> Objective | None:
    """The objective for an output with logits of a start and an end, unless the user has asked for something else."""
    found = {path[-1:]: (path, x) for path, x in trees.tensors(output).items()}
    if config.output or config.task or callable(config.target) or not all((x,) in found for x in names.SPAN_LOGITS):
        return None
    if not isinstance(config.target, str):
        raise ArgumentError('An answer\'s span is no class. Pass `target="predicted"`, or `output="start_logits"` too.')
    path, logits = found[names.SPAN_LOGITS[:1]]
    ends = tuple(path for name in names.SPAN_LABELS for path in call.batch.tensors if path[-1:] == (name,))
    task = SpanExtraction((2, logits.shape[1]), ends=ends if len(ends) == 2 else ())
    return Objective(
        task, SpanReadout(path[:-1], None, False, task.shape), task.ends[0] if task.ends else None, config.target
    )
