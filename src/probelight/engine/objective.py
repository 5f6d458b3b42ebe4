"""The number that is explained: which task the output solves, where the labels are and which class is meant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probelight.engine import trees
from probelight.engine.call import Call
from probelight.engine.labels import label_fields
from probelight.engine.options import Options
from probelight.engine.outputs import Readout, UnreadableOutputError, find_readout, is_detection
from probelight.engine.rows import select
from probelight.engine.tasks import (
    NO_LABEL,
    TASKS,
    Binary,
    Detection,
    Multiclass,
    Multilabel,
    Outcome,
    Regression,
    Segmentation,
    Task,
)
from probelight.engine.trace import Shape, Trace
from probelight.engine.trees import Path
from probelight.engine.watching import Squash
from probelight.messages import ArgumentError, Messages

MADE_BY_STEP: Path = ("made by the step",)  # stands for a path in the batch


@dataclass(frozen=True)
class Objective:
    task: Task | None  # None where only the user's function can read the output
    readout: Readout | None
    label_path: Path | None
    target: str | Tensor | Callable[[Any, Any], Tensor]  # a tensor holds a class for each sample of the probe

    @property
    def linear_in_logits(self) -> bool:
        """Whether the score only picks and adds logits, as that of every task but detection does."""
        return self.readout is not None and not callable(self.target)

    @torch.no_grad()
    def read(self, output: Any, squashes: list[Squash], call: Call, samples: list[int], positions: Tensor) -> Outcome:
        """`output` is that of the `samples` of `call`, which stand at `positions` in the probe."""
        if self.task is None:
            return Outcome()
        labels = call.labels if self.label_path == MADE_BY_STEP else call.batch.tensors.get(self.label_path or ())
        labels = None if labels is None or self.label_path is None else select(labels, samples).to(positions.device)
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
            whose = f"the label (batch field {trees.dotted(self.label_path)})"
        if isinstance(self.task, Regression):
            whose = "the given output" if isinstance(self.target, Tensor) else "the first output"
        return f"the {self.task.score_name}, for {whose}; task: {self.task.name}"

    def logits(self, output: Any, squashes: list[Squash]) -> Any:
        return output if self.readout is None else self.readout.logits(output, squashes)

    def _choose(self, positions: Tensor, label: Tensor | None, prediction: Tensor) -> Tensor:
        if isinstance(self.target, Tensor):
            return self.target.to(positions.device, non_blocking=True)[positions]
        if label is None or self.target == "predicted":
            return prediction
        return torch.where(label == NO_LABEL, prediction, label)


def find_objective(
    call: Call, input_path: Path, grid: Shape, trace: Trace, options: Options, messages: Messages
) -> Objective:
    target: Any = options.target
    tasks: list[Task]
    if is_detection(trace.output):
        readout, tasks = None, [Detection(())]
    else:
        try:
            # A function may pick any output, so doubts about ours would only be noise.
            readout = find_readout(trace, grid, options, Messages(silent=True) if callable(target) else messages)
        except UnreadableOutputError:
            if not callable(target):
                raise
            return Objective(None, None, None, target)
        tasks = _possible_tasks(readout, options)

    explained = call.arguments.fields[input_path]
    candidates = label_fields(call.batch, options.label, lambda x: x is not explained and not call.is_passed(x))
    known = (
        {MADE_BY_STEP: call.labels}
        if call.labels is not None
        else {p: x for p, x in call.batch.tensors.items() if p == call.label_path}
    )
    if options.label is None and any(task.fits(labels) for task in tasks for labels in known.values()):
        candidates = known
    task, label_path = _match_labels(tasks, candidates, options, messages)
    if (
        isinstance(task, Segmentation)
        and label_path is None
        and task.shape == trace.input.shape[1:]
        and target == "auto"
    ):
        messages.warn(
            "the output is shaped like the input and there are no masks, and it is read as a segmentation. For a "
            "reconstruction, pass `target=`, a function (output, batch) -> one score per sample."
        )
    if label_path is None and options.label is not None:
        raise ArgumentError(f"`label={options.label!r}` does not have the form of {task.name} labels. Pass `task=`.")
    if label_path is None and isinstance(target, str) and target == "label":
        raise ArgumentError('`target="label"` needs labels, and the batch has none. Name them with `label=`.')
    if isinstance(target, int | Tensor):
        return Objective(task, readout, label_path, _checked_classes(target, task, call.size))
    return Objective(task, readout, label_path, target)


def _possible_tasks(readout: Readout, options: Options) -> list[Task]:
    """The tasks that logits of this shape can solve, the likeliest first."""
    shape = readout.shape
    kinds: list[type[Task]]
    if len(shape) > 1:
        kinds = [Segmentation]
    elif shape[0] > 1:
        kinds = [Multilabel, Multiclass, Regression] if readout.after_sigmoid else [Multiclass, Multilabel, Regression]
    elif readout.after_sigmoid or isinstance(options.target, int | Tensor) or options.target == "predicted":
        kinds = [Binary, Regression]
    else:
        kinds = [Regression, Binary]
    if options.task is not None:
        if TASKS[options.task] not in kinds:
            fitting = " or ".join(repr(kind.name) for kind in kinds)
            raise ArgumentError(f"`task={options.task!r}` does not fit outputs of shape {shape}. Pass {fitting}.")
        kinds = [TASKS[options.task]]
    return [kind(shape) for kind in kinds]


def _match_labels(
    tasks: list[Task], candidates: dict[Path, Tensor], options: Options, messages: Messages
) -> tuple[Task, Path | None]:
    """The labels settle the task where the output's shape leaves it open."""
    out_of_range = None
    for task in sorted(tasks, key=lambda task: isinstance(task, Regression)):  # any numbers fit a regression
        fitting = [path for path, labels in candidates.items() if task.fits(labels)]
        if isinstance(task, Binary) and tasks[0] is not task:
            fitting = [path for path in fitting if set(candidates[path].flatten().tolist()) <= {0, 1}]
        usable = [path for path in fitting if _largest_class(task, candidates[path]) < (task.classes or torch.inf)]
        if fitting and not usable:
            out_of_range = out_of_range or (task, fitting[0])
        if len(usable) > 1:
            usable.sort(key=lambda path: len(candidates[path].unique()))  # ids never repeat; classes do
            names = " and ".join(map(trees.dotted, usable))
            messages.warn(f"batch fields {names} could be the labels. The first is used; choose with `label=`.")
        if usable:
            return task, usable[0]
    if out_of_range and isinstance(options.target, str) and options.target != "predicted":
        task, path = out_of_range
        problem = (
            f"batch field {trees.dotted(path)} holds class {_largest_class(task, candidates[path])}, which is out of "
            f'range: the model has {task.classes} classes. Name the labels with `label=`, or pass `target="predicted"`.'
        )
        if options.target == "label":
            raise ArgumentError(f"The {problem}")
        messages.warn(f"predictions are explained, because {problem}")
    if isinstance(tasks[0], Regression) and len(tasks) > 1 and not callable(options.target):
        messages.inform('the model has one output and there are no labels. For a classifier, pass `task="binary"`.')
    return tasks[0], None


def _largest_class(task: Task, labels: Tensor) -> int:
    classes = task.label_classes(labels)
    return 0 if classes is None else int(classes.max())


def _checked_classes(target: int | Tensor, task: Task, size: int) -> Tensor:
    """Checked on the host: on a GPU, an index out of range would ruin the process."""
    classes = torch.as_tensor(target).detach().cpu().flatten()
    if len(classes) not in (1, size) or bool((classes != classes.long()).any()):
        raise ArgumentError(f"`target` must hold one class, or one for each of the {size} samples, as whole numbers.")
    classes = classes.long()
    for value in (int(classes.min()), int(classes.max())):
        if not 0 <= value < (task.classes or torch.inf):
            raise ArgumentError(
                f"`target` class {value} is out of range: the model has {task.classes} classes, from 0."
            )
    return classes.expand(size).clone()
