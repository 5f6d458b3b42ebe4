"""Reading a layer's output as feature maps, however it arranges channels, positions and tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
    frames: int = 0  # a video's frames, if they are folded into the batch

    def feature_maps(self, tensor: Tensor) -> Tensor:
        """A view of the layer's output as `(batch, channels, *grid)`."""
        if self.batch_second:
            tensor = tensor.transpose(0, 1)
        if self.first_token is not None:
            tensor = tensor.narrow(1, self.first_token, math.prod(self.grid)).unflatten(1, self.grid)
        if self.channels_last:
            tensor = tensor.movedim(-1, 1)
        return tensor.unflatten(0, (-1, self.frames)).transpose(1, 2) if self.frames else tensor


def makes_maps(operation: str) -> bool:
    """Whether this operation returns `(batch, channels, *grid)`."""
    return operation in CONVOLUTIONS or "pool" in operation or operation.startswith(("interpolate", "conv_transpose"))


class Grids:
    """The grids that the input is brought to in a pass: by convolution, pooling, resizing or merging patches."""

    def __init__(self, trace: Trace, layout: Layout) -> None:
        self.input_grid = layout.grid(trace.input)
        self.appended_tokens = trace.recorder.appended_tokens
        self.maps = [op.output_shape[1:] for op in trace.recorder.operations if makes_maps(op.name)]

    def arrangement(self, shape: Shape) -> Arrangement | None:
        """The arrangement of a tensor of this shape, or None if it has no grid."""
        axes = len(self.input_grid)
        if len(shape) < 3:
            return None
        if shape[0] == TRACED:
            found = self._of_sample(shape[1:], self.input_grid)
        elif axes == 3 and shape[0] == TRACED * self.input_grid[0]:
            frame = self._of_sample(shape[1:], self.input_grid[1:])
            found = frame and replace(frame, frames=self.input_grid[0])
        elif len(shape) == 3 and shape[1] == TRACED:
            tokens = self._of_sample((shape[0], shape[2]), self.input_grid)
            found = tokens and replace(tokens, batch_second=True)
        else:
            return None
        return found if found and math.prod(found.grid) > 1 else None

    def _of_sample(self, shape: Shape, input_grid: Shape) -> Arrangement | None:
        grids = list(self._grids(input_grid))
        if len(shape) == len(input_grid) + 1:
            if shape in self.maps or (len(input_grid) > 1 and shape[1:] in grids):
                return Arrangement(shape[1:])
            if shape[:-1] in grids:
                return Arrangement(shape[:-1], channels_last=True)
            if shape[1:] in grids:
                return Arrangement(shape[1:])
        if len(shape) != 2 or any(shape == (known[0], math.prod(known[1:])) != shape[::-1] for known in self.maps):
            return None
        patches, after = self.appended_tokens.get(shape[0], (shape[0], 0))
        for grid in grids:
            if math.prod(grid) == patches:
                return Arrangement(grid, channels_last=True, first_token=shape[0] - after - patches)
        return None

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
