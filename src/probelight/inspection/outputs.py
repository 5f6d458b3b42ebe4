"""Finding the logits in a model's output."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from probelight.core import trees
from probelight.core.config import Config
from probelight.core.layout import Layout, Shape
from probelight.core.messages import Messages, ProbelightError, unknown
from probelight.core.trees import Path
from probelight.inspection import names
from probelight.inspection.call import Family, Supervision
from probelight.inspection.graph import is_linear, node_of, only_source, operation_name, upstream
from probelight.inspection.layers.grids import makes_maps
from probelight.inspection.operations import Squash
from probelight.inspection.trace import TRACED, Trace

CUSTOM_SCORE = (
    "Pass `target=`, a function (output, batch) -> one score per sample, or a `forward=` that returns logits."
)

# After these, a probability is still that probability, in another shape or on another scale.
_RESHAPING = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Alias", "Select"}
KEEPS_ORDER = _RESHAPING | {"ToCopy", "Clone", "Log", "Exp", "Clamp", "ClampMin", "Add"}


class UnreadableOutputError(ProbelightError):
    def __init__(self, found: str) -> None:
        super().__init__(f"The model's output cannot be read as class scores: {found}. {CUSTOM_SCORE}")


@dataclass(frozen=True)
class Readout:
    """Where the logits are: at `path` in the output, or going into the pass's `squash`th softmax or sigmoid."""

    path: Path
    squash: int | None  # counted from the end, as a pass may skip earlier ones
    after_sigmoid: bool
    shape: Shape  # of one sample's logits
    axis: int = 1  # of the classes or variables, counting the batch axis
    may_be_logits: bool = True  # False for a distance, an error or the like
    by_token: bool = False  # a text's positions have logits of their own

    def logits(self, output: Any, squashes: list[Squash]) -> Tensor:
        if self.squash is None:
            logits: Tensor = trees.member(output, self.path)
        else:
            logits = _classes_second(squashes[self.squash])
        # The reshape also restores the batch axis that a model's `squeeze()` took from a chunk of one.
        return logits if logits.shape[1:-2] == self.shape[:-2] and logits.ndim > 3 else logits.reshape(-1, *self.shape)


def is_detection(output: Any) -> bool:
    """Whether this is a mapping of boxes, labels and scores for each image, as torchvision's detectors return."""
    return isinstance(output, list | tuple) and all(
        isinstance(found, Mapping) and {"boxes", "labels", "scores"} <= found.keys() for found in output or [None]
    )


def find_readout(
    trace: Trace, layout: Layout, config: Config, supervision: Supervision | None, messages: Messages
) -> Readout:
    """Finds the scores in the output, and the logits behind them unless the scores are plain values."""
    family = family_of(config, supervision)
    if supervision and supervision.scores_at is not None:
        path, scores = _choose_tensor(trace, trees.dotted(supervision.scores_at), messages)
    else:
        path, scores = _choose_tensor(trace, config.output, messages)
    if family in ("values", "unknown"):
        return _value_readout(path, tuple(scores.shape[1:]), layout.grid(trace.input), layout)
    squash = _final_squash(scores, trace.squashes)
    if squash is not None:
        scores = _classes_second(trace.squashes[squash])
    elif scores.ndim == 2 and scores.shape[1] > 1 and _are_probabilities(scores):
        messages.warn(
            "the model returns probabilities, and no final softmax is in sight, so the probabilities are explained. "
            "They can rise merely because other classes fall. Pass `forward=`, a function that returns logits."
        )
    elif family is None and isinstance(config.target, str) and config.task is None and _is_embedding(scores):
        raise UnreadableOutputError("it is normalised, as an embedding is")
    shape, input_grid = tuple(scores.shape[1:]), layout.grid(trace.input)
    classes = supervision.classes if supervision else None
    if layout.kind == "text" and len(shape) == 2 and min(shape) > 1 and config.task is None and family != "binary":
        axis = 1 if squash is not None or (classes == shape[0] and classes != shape[1]) else 2
        if classes == shape[axis - 1] or (classes is None and (squash is not None or _ends_in_layer(scores))):
            return Readout(path, squash, False, shape, axis, by_token=True)
    if (sum(size > 1 for size in shape) <= 1 and len(shape) != len(input_grid) > 1) or scores[0].numel() == 1:
        shape = (scores[0].numel(),)
    elif len(shape) == len(input_grid) > 1:
        shape = (1, *shape)  # a mask without its channel axis
    declared = config.task == "segmentation" or (layout.kind != "text" and (bool(classes) or family == "binary"))
    is_mask = (declared or layout.kind != "text") and _is_mask(shape, input_grid, trace, declared)
    if (len(shape) > 1 and not is_mask) or classes not in (None, shape[0]):
        raise UnreadableOutputError(
            f"it has shape (batch, {', '.join(map(str, scores.shape[1:]))}), "
            "which is neither one score for each class nor a mask over the input with its classes first"
        )
    return Readout(
        path,
        squash,
        squash is not None and trace.squashes[squash].axis is None,
        shape,
        1,
        squash is not None or _ends_in_layer(scores),
    )


def family_of(config: Config, supervision: Supervision | None) -> Family | None:
    """The kind of the step's loss, unless the user's `task` overrules it."""
    if config.task is not None:
        return "values" if config.task == "regression" else None
    return supervision.family if supervision else None


def _value_readout(path: Path, shape: Shape, input_grid: Shape, layout: Layout) -> Readout:
    """The readout of plain values. Their variables are taken to stand where the input has its channels."""
    if len(shape) == len(input_grid) > 1 or not shape:
        shape = (1, *shape)
    if len(input_grid) == 1 and len(shape) > 2:
        shape = (shape[0], math.prod(shape[1:]))  # steps, and then each series' parameters or quantiles
    while len(shape) > len(input_grid) + 1 and shape[-1] == 1:
        shape = shape[:-1]
    if len(shape) == len(input_grid) + 1 and layout.channel_axis is not None and 1 not in (shape[0], shape[-1]):
        return Readout(path, None, False, shape, layout.channel_axis)
    first = shape[0] == 1 or (len(input_grid) > 1 and shape[-1] > 1)
    return Readout(path, None, False, shape, 1 if first else len(shape))


def _ends_in_layer(scores: Tensor) -> bool:
    """Whether only linear operations follow the last dense or convolutional layer."""
    pending, seen = [node_of(scores)], set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and is_linear(node):
            if operation_name(node) in ("Addmm", "Mm", "Mv", "Linear", "Convolution"):
                return True
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return False


def _is_embedding(scores: Tensor) -> bool:
    """Whether these are rows of length one, or come from a LayerNorm. No classifier ends in either."""
    if scores.ndim != 2 or scores.shape[1] == 1:
        return False
    node = scores.grad_fn
    while node is not None and operation_name(node) in _RESHAPING | {"Slice", "Mean", "Clone"}:
        node = only_source(node)
    has_length_one = bool(((scores.detach().float().norm(dim=1) - 1).abs() < 1e-5).all())
    return has_length_one or (node is not None and "LayerNorm" in operation_name(node))


def _is_mask(shape: Shape, input_grid: Shape, trace: Trace, declared: bool) -> bool:
    """Whether the axes after the first lie over the input. Queries by classes have as many axes as an image."""
    channels, grid = shape[0], shape[1:]
    if len(grid) != len(input_grid):
        return False
    if declared:
        return True
    if len(grid) == 1:
        return grid == input_grid and channels != grid[0]  # if they are as many, the classes may well be last
    scales = [((cells - 1) / size, (cells + 1) / size) for cells, size in zip(grid, input_grid, strict=True)]
    in_proportion = max(least for least, _ in scales) < min(most for _, most in scales)
    return in_proportion or any(
        op.output_shape[2:] == grid and (makes_maps(op.name) or op.name == "pixel_shuffle")
        for op in trace.recorder.operations
    )


def _choose_tensor(trace: Trace, wanted: Hashable | None, messages: Messages) -> tuple[Path, Tensor]:
    found = trees.tensors(trace.output)
    usable = {path: x for path, x in found.items() if x.is_floating_point() and x.shape[:1] == (TRACED,)}
    if not usable:
        shapes = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in found.values()) or "no tensor"
        raise UnreadableOutputError(
            f"for {TRACED} samples it is a {type(trace.output).__name__} with {shapes}, "
            "and holds no floating-point tensor with a row for each sample"
        )
    for name in names.LOGITS if wanted is None else [wanted]:
        for path, tensor in usable.items():
            if name in (trees.dotted(path), *path[-1:]):
                return path, tensor
    if wanted is not None:
        raise unknown("output", str(wanted), map(trees.dotted, usable))
    # Features and hidden states lead to the logits, and the logits lead to nothing else.
    sources = {path: upstream([node_of(x)]) - {node_of(x)} for path, x in usable.items()}
    ends = [path for path, x in usable.items() if not any(node_of(x) in nodes for nodes in sources.values())]
    ends.sort(key=lambda path: (not usable[path].requires_grad, len(path)))
    if len({id(usable[path]) for path in ends if usable[path].requires_grad}) > 1:
        listed = ", ".join(map(trees.dotted, ends))
        messages.warn(f"the model has several outputs ({listed}). The first is explained; choose with `output=`.")
    return ends[0], usable[ends[0]]


def _final_squash(scores: Tensor, squashes: list[Squash]) -> int | None:
    """The softmax or sigmoid that the model ends in. Of two in a row, the first."""
    batched = {
        index: squash for index, squash in enumerate(squashes, -len(squashes)) if squash.input.shape[:1] == (TRACED,)
    }
    by_node = {squash.output.grad_fn: index for index, squash in batched.items()}
    found = next((index for index, squash in batched.items() if squash.output is scores), None)
    node = scores.grad_fn
    while node is not None:
        if node in by_node:
            found = by_node[node]
            node = squashes[found].input.grad_fn
        else:
            node = only_source(node) if operation_name(node) in KEEPS_ORDER else None
    return found


def _classes_second(squash: Squash) -> Tensor:
    return squash.input if squash.axis is None or squash.input.ndim < 3 else squash.input.movedim(squash.axis, 1)


def _are_probabilities(scores: Tensor) -> bool:
    scores = scores.detach().float()
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all())
