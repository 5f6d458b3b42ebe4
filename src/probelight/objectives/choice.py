"""Choosing the task, the labels and the class to explain."""

from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.config import Config
from probelight.core.layout import Shape
from probelight.core.messages import ArgumentError, Messages
from probelight.core.trees import Path
from probelight.inspection.call import Call
from probelight.inspection.labels import label_fields
from probelight.inspection.outputs import Readout, UnreadableOutputError, find_readout, is_detection
from probelight.inspection.trace import Trace
from probelight.objectives.classification import Binary, Multiclass, Multilabel
from probelight.objectives.detection import Detection
from probelight.objectives.objective import MADE_BY_STEP, Objective
from probelight.objectives.regression import Regression
from probelight.objectives.segmentation import Segmentation
from probelight.objectives.task import Task

TASKS = {task.name: task for task in (Multiclass, Binary, Multilabel, Regression, Segmentation, Detection)}


def find_objective(
    call: Call, input_path: Path, grid: Shape, trace: Trace, config: Config, messages: Messages
) -> Objective:
    target: Any = config.target
    tasks: list[Task]
    if is_detection(trace.output):
        readout, tasks = None, [Detection(())]
    else:
        try:
            # A function may pick any output, so doubts about ours would only be noise.
            readout = find_readout(trace, grid, config, Messages(silent=True) if callable(target) else messages)
        except UnreadableOutputError:
            if not callable(target):
                raise
            return Objective(None, None, None, target)
        tasks = _possible_tasks(readout, config)

    explained = call.arguments.fields[input_path]
    candidates = label_fields(call.batch, config.label, lambda x: x is not explained and not call.is_passed(x))
    known = (
        {MADE_BY_STEP: call.labels}
        if call.labels is not None
        else {p: x for p, x in call.batch.tensors.items() if p == call.label_path}
    )
    if config.label is None and any(task.fits(labels) for task in tasks for labels in known.values()):
        candidates = known
    task, label_path = _match_labels(tasks, candidates, config, messages)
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
    if label_path is None and config.label is not None:
        raise ArgumentError(f"`label={config.label!r}` does not have the form of {task.name} labels. Pass `task=`.")
    if label_path is None and isinstance(target, str) and target == "label":
        raise ArgumentError('`target="label"` needs labels, and the batch has none. Name them with `label=`.')
    if isinstance(target, int | Tensor):
        return Objective(task, readout, label_path, _checked_classes(target, task, call.size))
    return Objective(task, readout, label_path, target)


def _possible_tasks(readout: Readout, config: Config) -> list[Task]:
    """The tasks that logits of this shape can solve, the likeliest first."""
    shape = readout.shape
    kinds: list[type[Task]]
    if len(shape) > 1:
        kinds = [Segmentation]
    elif shape[0] > 1:
        kinds = [Multilabel, Multiclass, Regression] if readout.after_sigmoid else [Multiclass, Multilabel, Regression]
    elif readout.after_sigmoid or isinstance(config.target, int | Tensor) or config.target == "predicted":
        kinds = [Binary, Regression]
    else:
        kinds = [Regression, Binary]
    if config.task is not None:
        if TASKS[config.task] not in kinds:
            fitting = " or ".join(repr(kind.name) for kind in kinds)
            raise ArgumentError(f"`task={config.task!r}` does not fit outputs of shape {shape}. Pass {fitting}.")
        kinds = [TASKS[config.task]]
    return [kind(shape) for kind in kinds]


def _match_labels(
    tasks: list[Task], candidates: dict[Path, Tensor], config: Config, messages: Messages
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
    if out_of_range and isinstance(config.target, str) and config.target != "predicted":
        task, path = out_of_range
        problem = (
            f"batch field {trees.dotted(path)} holds class {_largest_class(task, candidates[path])}, which is out of "
            f'range: the model has {task.classes} classes. Name the labels with `label=`, or pass `target="predicted"`.'
        )
        if config.target == "label":
            raise ArgumentError(f"The {problem}")
        messages.warn(f"predictions are explained, because {problem}")
    if isinstance(tasks[0], Regression) and len(tasks) > 1 and not callable(config.target):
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
