"""The number that is explained for each sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.messages import ArgumentError
from probelight.core.outcome import NO_LABEL, Outcome
from probelight.core.rows import select, sent
from probelight.core.trees import Path
from probelight.inspection.call import Call
from probelight.inspection.operations import Squash
from probelight.inspection.outputs import Readout
from probelight.objectives.regression import Regression
from probelight.objectives.task import Task

MADE_BY_STEP: Path = ("made by the step",)  # in the place of a field's path, for labels that equal no field


@dataclass(frozen=True)
class Objective:
    """The task, where its logits and labels are, and which class is meant."""

    task: Task | None  # None where only the user's function can read the output
    readout: Readout | None
    label_path: Path | None
    target: str | Tensor | Callable[[Any, Any], Tensor]  # a tensor holds a class for each sample of the probe
    labels_from_step: bool = False  # they are the call's `labels`
    possible_tasks: tuple[Task, ...] = ()  # for the output, among which the labels chose

    @property
    def linear_in_logits(self) -> bool:
        """Whether the score only picks and adds logits, as that of every task but detection does."""
        return self.readout is not None and not callable(self.target)

    @torch.no_grad()
    def read(self, output: Any, squashes: list[Squash], call: Call, samples: list[int], positions: Tensor) -> Outcome:
        """The outcome of an output for the `samples` of `call`, which stand at `positions` in the probe."""
        if self.task is None:
            return Outcome()
        labels = call.labels if self.labels_from_step else call.batch.tensors.get(self.label_path or ())
        labels = self.task.labels_in(call, None if self.label_path is None else labels)
        labels = None if labels is None else select(labels, samples).to(positions.device)
        outcome = self.task.read(self.logits(output, squashes), labels, partial(self._choose, positions))
        return (replace(outcome, target=None, probability=None) if callable(self.target) else outcome).apply(
            Tensor.detach
        )

    def score(self, output: Any, squashes: list[Squash], call: Call, samples: list[int], outcome: Outcome) -> Tensor:
        if not callable(self.target):
            assert self.task is not None
            return self.task.score(self.logits(output, squashes), outcome)
        batch = call.batch.take(samples)
        scores = self.target(output, batch.tree)
        if not isinstance(scores, Tensor) or scores.numel() != batch.size:
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise ArgumentError(f"`target` must return one score per sample, but for {batch.size} it returned {found}.")
        return scores.flatten()

    def describe(self) -> str:
        if callable(self.target) or self.task is None:
            return "the value of the `target` function"
        whose = "the given class" if isinstance(self.target, Tensor) else "the predicted class"
        if self.label_path is not None and isinstance(self.target, str) and self.target != "predicted":
            field = "" if self.label_path == MADE_BY_STEP else "batch field "
            whose = f"the label ({field}{trees.dotted(self.label_path)})"
        if isinstance(self.task, Regression):
            whose = "the given output" if isinstance(self.target, Tensor) else "the first output"
            whose += ", summed over its positions" * (len(self.task.shape) > 1)
        return f"the {self.task.score_name}, for {self.task.subject or whose}; task: {self.task.name}"

    def logits(self, output: Any, squashes: list[Squash]) -> Any:
        return output if self.readout is None else self.readout.logits(output, squashes)

    def _choose(self, positions: Tensor, label: Tensor | None, prediction: Tensor) -> Tensor:
        if isinstance(self.target, Tensor):
            return sent(self.target, positions.device)[positions]
        if label is None or self.target == "predicted":
            return prediction
        return torch.where(label == NO_LABEL, prediction, label)
