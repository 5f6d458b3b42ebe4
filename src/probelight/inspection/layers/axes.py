"""Whether an axis of a layer's output follows the input's positions, read from the autograd graph.

Sizes cannot tell: a layer may have as many hidden units as the input has steps. So the axis is traced back, operation
by operation, until it reaches the input or an operation that made it, such as a matrix product. One path is enough,
as through a residual connection. The answer does not depend on the weights.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from probelight.core.layout import Layout, Shape
from probelight.inspection.graph import node_of, operation_name, upstream
from probelight.inspection.layers.grids import Arrangement, Grids
from probelight.inspection.trace import TRACED, ModuleOutput, Trace

Edge = tuple[Node, int]  # a tensor: the node that made it, and which of that node's outputs it is
Span = tuple[float, float]  # a part of an axis, as fractions of its length
WHOLE: Span = (0.0, 1.0)
# A map is stretched over the whole input, so a layer that sees only a small part of an axis has no grid on it.
LEAST_SPAN = 0.6

_RESHAPES = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_SPLITS = {"Slice", "Split", "UnsafeSplit", "SplitWithSizes", "UnsafeSplitWithSizes", "Select", "Unbind"}
_RESIZES = ("Convolution", "Pool", "Upsample", "Pad", "Pixel", "Slice", "Split", "Cat", "Unfold", "Repeat")
_SCRAMBLES = ("Fft", "Sort", "Topk")
# For each operand of a matrix product, the dimension of the result that comes from the other operand.
_PRODUCTS = dict.fromkeys(("Mm", "Bmm"), (-1, -2)) | dict.fromkeys(("Addmm", "Baddbmm"), (None, -1, -2))


class Axis(NamedTuple):
    """An axis of a tensor, or the slowest-changing part of one."""

    edge: Edge
    outer: int  # the product of the sizes before it. Unlike the number of its dimension, this survives a reshape.
    flipped: bool = False


class AxisFlow:
    """Finds the grids of a trace's layers. It holds the trace's graph, so it must not outlive the trace."""

    def __init__(self, trace: Trace, layout: Layout) -> None:
        self._grids, self._input = Grids(trace, layout), node_of(trace.input)
        dims = [dim for dim in range(1, trace.input.ndim) if dim != layout.channel_axis]
        self._input_outers = [math.prod(trace.input.shape[:dim]) for dim in dims]
        self._confirmed: set[tuple[Axis, Span, int]] = set()  # spares later layers the walk through earlier ones

    def arrangement(self, output: ModuleOutput) -> Arrangement | None:
        """How to read this output as feature maps, or None if it has no axes that follow the input's."""
        edge = (output.edge.node, output.edge.output_nr)
        for found in self._grids.arrangements(output.shape):
            span = _span_of_patches(found, output.shape)
            if all(
                self._follows(Axis(edge, outer), span, self._input_outers[place])
                for place, outer in _outers(found, output.shape).items()
            ):
                return found
        return None

    def _follows(self, start: Axis, start_span: Span, input_outer: int) -> bool:
        reached: dict[Axis, Span] = {}
        pending = [(start, start_span)]
        while pending:
            axis, (low, high) = pending.pop()
            before = reached.get(axis)
            span = (low, high) if before is None else (min(low, before[0]), max(high, before[1]))
            if span == before:
                continue
            reached[axis] = span
            at_input = axis.edge[0] is self._input and (axis.outer, axis.flipped) == (input_outer, False)
            if (at_input and span[1] - span[0] >= LEAST_SPAN) or (axis, span, input_outer) in self._confirmed:
                self._confirmed.add((start, start_span, input_outer))
                return True
            pending += _sources(axis, span)
        return False


def _span_of_patches(arrangement: Arrangement, shape: Shape) -> Span:
    """The part of the token axis that is left without class tokens and the like."""
    if arrangement.first_token is None:
        return WHOLE
    tokens = shape[0 if arrangement.batch_second else 1]
    return arrangement.first_token / tokens, (arrangement.first_token + math.prod(arrangement.grid)) / tokens


def _outers(arrangement: Arrangement, shape: Shape) -> dict[int, int]:
    """For each axis of the input's grid, the `outer` of the layer's axis that should follow it."""
    first = 0 if arrangement.batch_second else 1 if arrangement.channels_last else 2
    outer, found = math.prod(shape[:first]), {}
    if arrangement.frames > 1:
        found[0] = 1 if arrangement.frames_outer else TRACED
    for place, size in enumerate(arrangement.grid, start=bool(arrangement.frames)):
        if size > 1:
            found[place] = outer
            if arrangement.first_token is not None:
                break  # extra tokens shift the faster axes
        outer *= size
    return found


def _sources(axis: Axis, span: Span) -> Iterator[tuple[Axis, Span]]:
    """Where this part of the axis lies in the operands of the operation that made its tensor."""
    node, shape = axis.edge[0], _shape(axis.edge)
    name = operation_name(node)
    operands = {place: (source, nr) for place, (source, nr) in enumerate(node.next_functions) if source is not None}
    if name in _RESHAPES or shape is None or not operands:
        yield from ((axis._replace(edge=edge), span) for edge in operands.values())
        return
    dim = next((dim for dim in range(len(shape)) if math.prod(shape[: dim + 1]) > axis.outer), None)
    if dim is None:
        return
    merged = axis.outer // math.prod(shape[:dim])  # above 1 if slower axes were merged into the same dimension
    joined = name in ("Stack", "Cat") and merged == 1 and dim in _saved_dims(node, len(shape))
    if joined and (dim == 0 or len(node.next_functions) == shape[dim]):
        yield from ((source._replace(flipped=axis.flipped), WHOLE) for source in _looped_over(list(operands.values())))
    flipped = axis.flipped != (name == "Flip" and dim in _saved_dims(node, len(shape)))
    for place, edge in operands.items():
        before = _shape(edge)
        if before is None:
            yield axis._replace(edge=edge), span
            continue
        dims = _dims_before(node, place, dim, shape, before)
        if dims is None:
            yield from ((source._replace(flipped=flipped), WHOLE) for source in _by_marking(axis, place, edge, before))
        for source in dims or ():
            part = _span_before(axis.edge, place, span, dim, shape, before) if merged == 1 else span
            if before[source] > merged and part[0] < part[1]:
                yield Axis(edge, math.prod(before[:source]) * merged, flipped), part


def _dims_before(node: Node, place: int, dim: int, shape: Shape, before: Shape) -> list[int] | None:
    """The dimension of operand `place` that becomes `dim`, as a list of one or none. None where no rule tells."""
    name, rank = operation_name(node), len(shape)
    if name == "Permute":
        return [_saved_dims(node, rank)[dim]]
    if name in ("Transpose", "T"):
        first, second = (0, 1) if name == "T" else (_saved(node, key) % rank for key in ("dim0", "dim1"))
        return [{first: second, second: first}.get(dim, dim)]
    if _is_made_here(node, place, dim, shape, before):
        return []
    if name == "CopySlices" and place > 0:  # assignment to a part of a tensor
        return None
    if name == "Stack":
        return [dim - (dim > _saved_dims(node, rank)[0])]
    if len(before) > rank:  # a reduction or a selection
        kept = [d for d in range(len(before)) if d not in _saved_dims(node, len(before))]
        return [kept[dim]] if len(kept) == rank else None
    if any(word in name for word in _RESIZES) and (len(before) == rank or name == "Unfold"):
        return [dim]
    if all(size in (1, full) for size, full in zip(before[::-1], shape[::-1], strict=False)):  # broadcasting
        return [source] if (source := dim - rank + len(before)) >= 0 else []
    return [dim] if len(before) == rank and before[dim] == shape[dim] else None


def _is_made_here(node: Node, place: int, dim: int, shape: Shape, before: Shape) -> bool:
    """Whether the dimension is new, or each of its entries mixes all those of the operand."""
    name, rank = operation_name(node), len(shape)
    if name in _PRODUCTS:
        return dim - rank == _PRODUCTS[name][place]
    if name == "Convolution":
        return dim == 1 or place > 0
    if "Attention" in name:  # the output has the positions of the queries
        return dim == rank - 1 or place > 0
    if "Rnn" in name:
        return dim == rank - 1 or before[:-1] != shape[:-1]
    if name in ("Linear", "Unfold"):
        return dim == rank - 1
    return (name == "Stack" or name.startswith(_SCRAMBLES)) and dim in _saved_dims(node, rank)


def _span_before(edge: Edge, place: int, span: Span, dim: int, shape: Shape, before: Shape) -> Span:
    """The part of operand `place`'s axis that this part of the result's axis comes from."""
    (node, output), (low, high) = edge, span
    name, along = operation_name(node), dim in _saved_dims(node, len(shape))
    if along and name == "Flip":
        return 1 - high, 1 - low
    if along and name == "Cat":
        start = _start_of_part(node, place, dim, shape[dim])
        if start is not None and len(before) == len(shape) and before[dim]:
            return max((low * shape[dim] - start) / before[dim], 0), min((high * shape[dim] - start) / before[dim], 1)
    if along and (name == "Slice" or "Split" in name):
        if name == "Slice":
            start, stop, _ = slice(_saved(node, "start"), _saved(node, "end")).indices(before[dim])
        else:
            start = sum(piece.shape[dim] for piece in node._input_metadata[:output])
            stop = start + shape[dim]
        return (start + low * (stop - start)) / before[dim], (start + high * (stop - start)) / before[dim]
    if (name == "Convolution" or "Pad" in name) and len(before) == len(shape) and before[dim] < shape[dim]:
        # Padding that is cut off again, as in a causal convolution, loses nothing.
        length = min((high - low) * shape[dim] / before[dim], 1)
        return min(low, 1 - length), min(low + length, 1)
    return span


def _start_of_part(node: Node, place: int, dim: int, total: int) -> int | None:
    """Where a concatenation's operand starts. The graph lacks the sizes of constants, so None between two of them."""
    shapes = [None if source is None else _shape((source, nr)) for source, nr in node.next_functions]
    if all(shapes[:place]):
        return sum(shape[dim] for shape in shapes[:place] if shape and len(shape) > dim)
    if all(shapes[place:]):
        return total - sum(shape[dim] for shape in shapes[place:] if shape and len(shape) > dim)
    return None


def _by_marking(axis: Axis, place: int, operand: Edge, before: Shape) -> Iterator[Axis]:
    """The axis in an operand of any other operation: where NaN arrives when it is sent back from half of the axis."""
    node = axis.edge[0]
    dims = [dim for dim, size in enumerate(before) if size > 1]
    marks = _marks(axis, place)
    if marks is None:  # it may be any of them
        yield from (Axis(operand, math.prod(before[:dim])) for dim in dims)
        return
    for dim in dims:
        size, along = before[dim], marks.movedim(dim, 0).reshape(before[dim], -1).any(1)
        # A pattern that repeats belongs to a faster part of the dimension.
        period = next(n for n in range(1, size + 1) if size % n == 0 and (along.view(-1, n) == along[:n]).all())
        if period > 1:
            yield Axis(operand, math.prod(before[:dim]) * size // period)
    earlier, nr = node.next_functions[0]
    if operation_name(node) == "CopySlices" and earlier is not None and marks.all() == marks.any():
        yield from _looped_over([(earlier, nr), operand])  # a loop fills the axis, one entry at a time


def _marks(axis: Axis, place: int) -> Tensor | None:
    """Which elements of the operand the first half of the axis depends on. None if the node cannot be run alone."""
    node: Any = axis.edge[0]
    if isinstance(node, BackwardCFunction):  # the user's own backward may have side effects
        return None
    try:
        gradients = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in node._input_metadata]
        marked = gradients[axis.edge[1]]
        end = next(size for size in accumulate(marked.shape, mul) if size > axis.outer)
        steps = marked.view(axis.outer, end // axis.outer, -1)
        steps[:, : steps.shape[1] // 2] = torch.nan
        with torch.no_grad():
            found = node(*gradients)
        marks: Tensor = (found if isinstance(found, Tensor) else found[place]).isnan().cpu()
    except Exception:
        return None
    return marks


def _looped_over(parts: list[Edge]) -> Iterator[Axis]:
    """The axes that a loop went along, if it made these parts: those cut differently for the first and the last."""
    first, last = (
        {edge for node in upstream([part[0]]) for edge in node.next_functions} | {part}
        for part in (parts[0], parts[-1])
    )
    for node in {node for node, _ in first ^ last if node is not None and operation_name(node) in _SPLITS}:
        source, nr = node.next_functions[0]
        if source is not None and (shape := _shape((source, nr))):
            yield from (Axis((source, nr), math.prod(shape[:d])) for d in _saved_dims(node, len(shape)) if shape[d] > 1)


def _shape(edge: Edge) -> Shape | None:
    """None for a nested tensor."""
    metadata = edge[0]._input_metadata[edge[1]]
    return None if metadata.is_nested_tensor else tuple(metadata.shape)


def _saved(node: Node, argument: str) -> Any:
    """An argument of the node's operation, or None if it is not saved."""
    value = getattr(node, f"_saved_{argument}", None)
    return _signed(value) if isinstance(value, int) else value


def _saved_dims(node: Node, rank: int) -> list[int]:
    """The operation's `dim` or `dims` argument, counted from 0."""
    dims = next((found for key in ("dim", "dims") if (found := _saved(node, key)) is not None), ())
    return [_signed(dim) % rank for dim in ((dims,) if isinstance(dims, int) else dims)]


def _signed(value: int) -> int:
    """Autograd shows negative arguments as unsigned 64-bit numbers."""
    return value - 2**64 if value >= 2**63 else value
