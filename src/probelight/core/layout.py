"""The kind of data that an input is, and which of its axes holds the channels."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Shape = tuple[int, ...]
Kind = Literal["image", "volume", "signal", "text", "table"]


GRID_AXES: dict[Kind, int] = {"table": 1, "text": 1, "signal": 1, "image": 2, "volume": 3}


@dataclass(frozen=True)
class Layout:
    """The kind of an input, and where its channels are."""

    kind: Kind
    channel_axis: int | None  # counting the batch axis; None where the input has no channels
    frequency_axis: int | None = None  # counting the batch axis, where the input is known to be a spectrogram

    def channels_first(self, tensor: Tensor) -> Tensor:
        """An input-shaped tensor as `(batch, channels, *grid)`."""
        return tensor.unsqueeze(1) if self.channel_axis is None else tensor.movedim(self.channel_axis, 1)

    def like_input(self, tensor: Tensor) -> Tensor:
        """The inverse of `channels_first`."""
        return tensor.squeeze(1) if self.channel_axis is None else tensor.movedim(1, self.channel_axis)

    def grid(self, tensor: Tensor) -> Shape:
        return tuple(self.channels_first(tensor).shape[2:])
