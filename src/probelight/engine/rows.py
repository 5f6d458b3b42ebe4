"""Records whose tensors hold one row for each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Rows:
    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def apply(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(tensor) for name, tensor in self._tensors.items()})

    def take(self, rows: Tensor | slice | list[int]) -> Self:
        return self.apply(lambda tensor: tensor[rows])

    def cpu(self) -> Self:
        return self.apply(Tensor.cpu)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return replace(
            parts[0], **{name: padded_cat([vars(part)[name] for part in parts]) for name in parts[0]._tensors}
        )


def padded_cat(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates samples of different sizes, with zeros at the far end of each axis."""
    if len(tensors) == 1:
        return tensors[0]
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def pad(tensor: Tensor) -> Tensor:
        after = [largest[axis] - tensor.shape[axis] for axis in range(tensor.ndim - 1, 0, -1)]
        return F.pad(tensor, [amount for missing in after for amount in (0, missing)]) if any(after) else tensor

    return torch.cat([pad(tensor) for tensor in tensors])
