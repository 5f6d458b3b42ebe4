"""Working out the explained input's layout from the operations that read it."""

from probelight.core.layout import GRID_AXES, Kind, Layout, Shape
from probelight.core.messages import ArgumentError, Messages, ProbelightError
from probelight.inspection.trace import SizedOperation, Trace

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
CONVOLUTIONS = {"conv1d": 1, "conv2d": 2, "conv3d": 3}


def find_layout(trace: Trace, kind: Kind | None, messages: Messages) -> Layout:
    """The input's kind and channel axis, judged by the first operation with weights that reads it."""
    shape = tuple(trace.input.shape)
    readers = [op for op in trace.recorder.operations if op.name in {*CONVOLUTIONS, *RECURRENT, "linear"}]
    error = ProbelightError if kind is None else ArgumentError
    kind = kind or _find_kind(shape, readers, messages)
    spare_axes = len(shape) - 1 - GRID_AXES[kind]
    if spare_axes not in (0, 1):
        raise error(
            f"An input of shape (batch, {', '.join(map(str, shape[1:]))}) cannot be read as {kind} data. "
            "Pass another `kind=`, or `input=` to explain another input."
        )
    return Layout(kind, _find_channel_axis(shape, readers) if spare_axes else None)


def _find_kind(shape: Shape, readers: list[SizedOperation], messages: Messages) -> Kind:
    first = readers[0] if readers else None
    if len(shape) <= 2:
        sequential = first is not None and (first.name != "linear" or len(first.input_shape) == 3)
        return "signal" if sequential else "table"
    if len(shape) == 3:
        if first and first.name == "conv2d" and first.input_shape[-2:] == shape[1:] and shape[1] == shape[2]:
            return "image"
        if first and (first.name != "linear" or len(first.input_shape) == 3):
            return "signal" if first.name != "conv2d" or first.input_shape[-2:] != shape[1:] else "image"
        kind: Kind = "image" if shape[1] == shape[2] else "signal"
        messages.inform(f"a sample of shape {shape[1:]} may be an image or a signal. Taken as: {kind}; set `kind=`.")
        return kind
    return "image" if len(shape) == 4 else "volume"


def _find_channel_axis(shape: Shape, readers: list[SizedOperation]) -> int:
    axes = (1, 2, 4) if len(shape) == 5 else (1, len(shape) - 1)
    if readers:
        first = readers[0]
        if first.name in CONVOLUTIONS:
            channels, preferred = first.input_shape[1], axes
        else:
            channels, preferred = first.input_shape[-1], axes[::-1]
        # A linear layer across an image's last axis more likely reads rows or patches than channels.
        if first.name in CONVOLUTIONS or len(shape) == 3:
            for axis in preferred:
                if shape[axis] == channels:
                    return axis
    return min(axes, key=lambda axis: shape[axis])
