"""Choosing the task, the labels and the class to explain."""

from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.config import Config
from probelight.core.layout import Layout
from probelight.core.messages import ArgumentError, Messages
from probelight.core.trees import Path
from probelight.inspection.call import Call, Family
from probelight.inspection.inputs import Feed, Tokens
from probelight.inspection.labels import label_fields, same_numbers
from probelight.inspection.outputs import Readout, UnreadableOutputError, family_of, find_readout, is_detection
from probelight.inspection.trace import Trace
from probelight.objectives.classification import Binary, Multiclass, Multilabel
from probelight.objectives.detection import Detection
from probelight.objectives.embedding import EmbeddingTask, similarity_objective
from probelight.objectives.objective import MADE_BY_STEP, Objective
from probelight.objectives.regression import RawOutput, Regression
from probelight.objectives.segmentation import Segmentation
from probelight.objectives.spans import span_objective
from probelight.objectives.task import Task, checked_classes
from probelight.objectives.tokens import token_objective

TASKS = {task.name: task for task in (Multiclass, Binary, Multilabel, Regression, Segmentation, Detection)}


def find_objective(
    call: Call, feed: Feed, layout: Layout, trace: Trace, config: Config, messages: Messages
) -> Objective:
    """The step's loss gives the task and the labels. Without one, the shapes of the output and the batch do."""
    target: Any = config.target
    family, readout = family_of(config, call.supervision), None
    tasks: list[Task]
    if family == "similarity":
        return similarity_objective(call, trace.output, config)
    if span := span_objective(call, trace.output, config):
        return span
    if is_detection(trace.output):
        tasks = [Detection(())]
    elif family == "embeddings":
        tasks = [EmbeddingTask(())]
    else:
        try:
            # A function may pick any output, so doubts about ours would only be noise.
            doubts = Messages(silent=True) if callable(target) else messages
            readout = find_readout(trace, layout, config, call.supervision, doubts)
        except UnreadableOutputError:
            if not callable(target):
                raise
            return Objective(None, None, None, target)
        if isinstance(feed, Tokens) and readout.by_token:
            return token_objective(call, feed, readout, config)
        tasks = _possible_tasks(readout, family, config)

    candidates, from_step = _label_candidates(call, feed.path, tasks, family, config)
    task, label_path = _match_labels(tasks, candidates, config, messages)
    reconstructs = isinstance(task, Segmentation) and task.shape == trace.input.shape[1:]
    if reconstructs and family is None and label_path is None and isinstance(target, str) and target == "auto":
        messages.warn(
            "the output is shaped like the input and there are no masks, and it is read as a segmentation. For a "
            'reconstruction, pass `task="regression"`, or `target=`, a function (output, batch) -> scores.'
        )
    if label_path is None and config.label is not None:
        raise ArgumentError(f"`label={config.label!r}` does not have the form of {task.name} labels. Pass `task=`.")
    if label_path is None and isinstance(target, str) and target == "label":
        raise ArgumentError('`target="label"` needs labels, and the batch has none. Name them with `label=`.')
    if isinstance(target, int | Tensor):
        target = checked_classes(target, task, call.size)
    return Objective(task, readout, label_path, target, from_step, tuple(tasks))


def fits_labels(objective: Objective, call: Call, input_path: Path, config: Config, messages: Messages) -> bool:
    """Whether another batch of the same form gives the same task and labels. Their values can decide that."""
    if not (tasks := list(objective.possible_tasks)):
        return True
    candidates, _ = _label_candidates(call, input_path, tasks, family_of(config, call.supervision), config)
    return _match_labels(tasks, candidates, config, messages) == (objective.task, objective.label_path)


def _possible_tasks(readout: Readout, family: Family | None, config: Config) -> list[Task]:
    """The tasks that this output can solve under this kind of loss, the likeliest first."""
    shape = readout.shape
    asks_for_class = isinstance(config.target, int | Tensor) or config.target == "predicted"
    kinds: list[type[Task]]
    if len(shape) > 1:
        kinds = [Segmentation, Regression] if family == "binary" or config.task else [Segmentation]
    elif shape[0] > 1:
        several = readout.after_sigmoid or family == "binary"
        kinds = [Multilabel, Multiclass, Regression] if several else [Multiclass, Multilabel, Regression]
    else:
        kinds = [Binary, Regression] if readout.after_sigmoid or asks_for_class or family else [Regression, Binary]
    if config.task is not None:
        if TASKS[config.task] not in kinds:
            fitting = " or ".join(repr(kind.name) for kind in kinds)
            raise ArgumentError(f"`task={config.task!r}` does not fit outputs of shape {shape}. Pass {fitting}.")
        kinds = [TASKS[config.task]]
    elif family in ("values", "unknown"):
        kinds = [Regression if family == "values" else RawOutput]
    elif family is None and kinds[0] is Regression and not readout.may_be_logits:
        kinds = [RawOutput]
    elif family is not None and len(shape) == 1:
        kinds = kinds[:1] if family == "binary" else kinds[:-1]
    return [kind(shape, readout.axis) for kind in kinds]


def _label_candidates(
    call: Call, input_path: Path, tasks: list[Task], family: Family | None, config: Config
) -> tuple[dict[Path, Tensor], bool]:
    """The tensors that may be the labels, and whether they are those of the step."""
    labels = call.labels
    if config.label is None:
        if labels is not None and any(task.fits(labels) for task in tasks):
            same = (path for path, field in call.batch.tensors.items() if same_numbers(labels, field))
            return {next(same, MADE_BY_STEP): labels}, True
        if family in ("values", "unknown"):
            return {}, False
    explained = call.arguments.fields[input_path]
    guesses = label_fields(call.batch, config.label, lambda x: x is not explained and not call.is_passed(x))
    if config.label is None and call.supervision and call.supervision.knows_labels:
        # No field holds the step's labels. One that is out of range is never used, and tells the user why.
        task, classes = tasks[0], tasks[0].classes or torch.inf
        guesses = {path: x for path, x in guesses.items() if task.fits(x) and _largest_class(task, x) >= classes}
    return guesses, False


def _match_labels(
    tasks: list[Task], candidates: dict[Path, Tensor], config: Config, messages: Messages
) -> tuple[Task, Path | None]:
    """The first task that some candidate fits as its labels, and that candidate."""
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
            listed = " and ".join(map(trees.dotted, usable))
            messages.warn(f"batch fields {listed} could be the labels. The first is used; choose with `label=`.")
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
