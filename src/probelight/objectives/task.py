"""What every task has in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from probelight.core.layout import Shape
from probelight.core.messages import ArgumentError
from probelight.core.outcome import Outcome
from probelight.core.results.naming import Naming
from probelight.inspection.call import Call

# (label, prediction) -> the class to explain for each sample
Chooser = Callable[[Tensor | None, Tensor], Tensor]


@dataclass(frozen=True)
class Task:
    """A meaning of the output. It gives the prediction, the class to explain and that class's score."""

    shape: Shape  # of one sample's logits
    axis: int = 1  # of the classes or variables, counting the batch axis

    name: ClassVar[str]
    score_name: ClassVar[str] = "logit"
    subject: ClassVar[str | None] = None  # what the score is for, where that is no class
    multiscale: ClassVar[bool] = False  # there is a head for each scale

    @property
    def classes(self) -> int | None:
        return self.shape[0]

    @property
    def dense(self) -> bool:
        """Whether the prediction lies on a grid."""
        return False

    def fits(self, labels: Tensor) -> bool:
        """Whether a field of the batch has the form of this task's labels."""
        raise NotImplementedError

    def label_classes(self, labels: Tensor) -> Tensor | None:
        """The classes that these labels name."""
        return None

    def labels_in(self, call: Call, labels: Tensor | None) -> Tensor | None:
        """What `read` gets for the samples of a call that has these labels."""
        return labels

    def named(self, naming: Naming, outcome: Outcome) -> Naming:
        """Adds the names of this outcome's classes, where the task knows them."""
        return naming

    def read(self, logits: Any, labels: Tensor | None, choose: Chooser) -> Outcome:
        raise NotImplementedError

    def score(self, logits: Any, outcome: Outcome) -> Tensor:
        assert outcome.target is not None
        scores: Tensor = logits.gather(1, outcome.target[:, None])[:, 0]
        return scores


def are_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or bool((labels == labels.round()).all())


def checked_classes(target: int | Tensor, task: Task, size: int, holds: Callable[[Tensor], bool] = bool) -> Tensor:
    """A class for each sample, in range even if `holds` only assumes so: on a GPU, any other ruins the process."""
    given, count = torch.as_tensor(target).detach().flatten(), task.classes
    classes = given.long().clamp(0, None if count is None else count - 1)
    fits = len(given) in (1, size) and (bool if given.is_cpu else holds)((given == classes).all())
    if not fits and (len(given) not in (1, size) or (given != given.long()).any()):
        raise ArgumentError(f"`target` must hold one class, or one for each of the {size} samples, as whole numbers.")
    if not fits:
        value = int(given[given != classes][0])
        raise ArgumentError(f"`target` class {value} is out of range: the model has {count} classes, from 0.")
    return classes.expand(size)
