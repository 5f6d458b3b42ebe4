"""Reading a layer's output as feature maps, however it arranges channels, positions and tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probelight.core.layout import Layout, Shape
from probelight.inspection.layout import CONVOLUTIONS
from probelight.inspection.trace import TRACED, Trace


@dataclass(frozen=True)
class Arrangement:
    """Where the samples, channels and positions are in a layer's output."""

    grid: Shape
    channels_last: bool = False
    first_token: int | None = None  # where the patches start, if the grid is flattened into tokens
    batch_second: bool = False
    frames: int = 0  # the number of frames or tiles, if the model folds them into the batch
    frames_outer: bool = False  # they are folded as (frames, batch), not as (batch, frames)

    @property
    def cells(self) -> Shape:
        """The grid of the feature maps, frames included."""
        return (self.frames, *self.grid) if self.frames else self.grid

    def feature_maps(self, tensor: Tensor) -> Tensor:
        """A view of the layer's output as `(batch, channels, *grid)`."""
        if self.batch_second:
            tensor = tensor.transpose(0, 1)
        if self.first_token is not None:
            tensor = tensor.narrow(1, self.first_token, math.prod(self.grid)).unflatten(1, self.grid)
        if self.channels_last:
            tensor = tensor.movedim(-1, 1)
        if self.frames_outer:
            return torch.unflatten(tensor, 0, (self.frames, -1)).movedim(0, 2)
        return tensor.unflatten(0, (-1, self.frames)).movedim(1, 2) if self.frames else tensor

    def by_sample(self, output: Tensor) -> Tensor:
        """A view of the layer's whole output, class tokens included, with a row for each sample."""
        output = output.transpose(0, 1) if self.batch_second else output
        if self.frames_outer:
            return torch.unflatten(output, 0, (self.frames, -1)).transpose(0, 1)
        return torch.unflatten(output, 0, (-1, self.frames)) if self.frames else output

    def as_output(self, rows: Tensor) -> Tensor:
        """The inverse of `by_sample`."""
        if self.frames:
            rows = (rows.transpose(0, 1) if self.frames_outer else rows).flatten(0, 1)
        return rows.transpose(0, 1) if self.batch_second else rows

    def by_frame(self, maps: Tensor) -> Tensor:
        """Flattens feature maps to `(batch x frames, channels, positions)`."""
        return (maps.movedim(2, 1).flatten(0, 1) if self.frames else maps).flatten(2)


def makes_maps(operation: str) -> bool:
    """Whether this operation returns `(batch, channels, *grid)`."""
    return operation in CONVOLUTIONS or "pool" in operation or operation.startswith(("interpolate", "conv_transpose"))


class Grids:
    """The grids that the input is brought to in a pass: by convolution, pooling, resizing or merging patches.

    It knows sizes only, which can agree by chance. `AxisFlow` checks them against the data flow.
    """

    def __init__(self, trace: Trace, layout: Layout) -> None:
        self.input_grid = layout.grid(trace.input)
        self.appended_tokens = trace.recorder.appended_tokens
        self.maps = [op.output_shape[1:] for op in trace.recorder.operations if makes_maps(op.name)]

    def arrangements(self, shape: Shape) -> Iterator[Arrangement]:
        """The ways to read a tensor of this shape as feature maps, the likeliest first."""
        return (found for found in self._of_batch(shape) if math.prod(found.grid) > 1)

    def _of_batch(self, shape: Shape) -> Iterator[Arrangement]:
        if len(shape) < 3:
            return
        if shape[0] == TRACED:
            yield from self._of_sample(shape[1:], self.input_grid)
        elif len(self.input_grid) == 3 and shape[0] == TRACED * self.input_grid[0]:
            for frame in self._of_sample(shape[1:], self.input_grid[1:]):
                yield from (replace(frame, frames=self.input_grid[0], frames_outer=outer) for outer in (False, True))
        if len(shape) == 3 and shape[1] == TRACED:
            for tokens in self._of_sample((shape[0], shape[2]), self.input_grid):
                if tokens.channels_last:
                    yield replace(tokens, batch_second=True)

    def _of_sample(self, shape: Shape, input_grid: Shape) -> Iterator[Arrangement]:
        grids = list(dict.fromkeys(self._grids(input_grid)))
        if len(shape) == len(input_grid) + 1:
            likely = shape in self.maps or (len(input_grid) > 1 and shape[1:] in grids)
            if likely:
                yield Arrangement(shape[1:])
            if shape[:-1] in grids:
                yield Arrangement(shape[:-1], channels_last=True)
            if shape[1:] in grids and not likely:
                yield Arrangement(shape[1:])
        if len(shape) == 2:
            patches, after = self.appended_tokens.get(shape[0], (shape[0], 0))
            for grid in grids:
                if math.prod(grid) == patches:
                    yield Arrangement(grid, channels_last=True, first_token=shape[0] - after - patches)

    def _grids(self, input_grid: Shape) -> Iterator[Shape]:
        """The possible grids. Those seen in the pass come first, because a number of tokens can fit several."""
        seen = [shape[1:] for shape in self.maps if len(shape) == len(input_grid) + 1]
        yield from (*seen, input_grid)
        if not seen:  # patches cut by reshaping
            sizes = [size for size in range(2, 65) if all(length % size == 0 for length in input_grid)]
            seen = [tuple(length // size for length in input_grid) for size in sizes]
            yield from seen
        if len(input_grid) > 1:  # patches merged two by two, in height and width
            for grid in dict.fromkeys(seen):
                for step in (2, 4, 8, 16):
                    yield (*grid[:-2], *(math.ceil(length / step) for length in grid[-2:]))
