"""Records whose tensors hold one row for each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core import trees

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """A dataclass whose tensors, nested ones included, are sliced, moved and joined together."""

    def apply(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **trees.map_tensors(vars(self), function))

    def take(self, rows: Tensor | slice | list[int]) -> Self:
        return self.apply(lambda tensor: select(tensor, rows) if isinstance(rows, list) else tensor[rows])

    def cpu(self) -> Self:
        return on_host(self)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins the parts' tensors, padded to one size. Other fields come from the first part."""
        if len(parts) == 1:
            return parts[0]
        each = [trees.tensors(vars(part)) for part in parts]
        joined = {path: padded_cat([tensors[path] for tensors in each]) for path in each[0]}
        return replace(parts[0], **trees.substitute(vars(parts[0]), joined))


def indices(rows: Sequence[int], device: torch.device) -> Tensor:
    """`rows` as an index tensor on `device`. Indexing with the list itself would make the host wait for a GPU."""
    return sent(torch.tensor(rows, dtype=torch.long), device)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. Only a copy to CUDA is not waited for: elsewhere it could be read before it has ended."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def on_host(tree: T) -> T:
    """The tree with its tensors on the CPU. From CUDA, all copies are queued and then waited for once."""
    devices = {tensor.device for tensor in trees.tensors(tree).values() if not tensor.is_cpu}
    if not devices:
        return tree
    moved: T = trees.map_tensors(tree, lambda tensor: tensor.to("cpu", non_blocking=tensor.is_cuda))
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
    return moved


def sent_like(tensor: Tensor, other: Tensor) -> Tensor:
    """The tensor with the other's type and device."""
    return sent(tensor.to(other.dtype), other.device)


def select(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.index_select(0, indices(rows, tensor.device))


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least float32, because sums and statistics in half precision are too coarse."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widest(tensor: Tensor) -> Tensor:
    """The tensor in float64. Apple's MPS has none, so from there it goes to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def spaced(size: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `size`, starting at 0."""
    count = min(size, most)
    return [row * size // count for row in range(count)]


def padded_cat(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates samples of different sizes, with zeros at the far end of each axis."""
    if len(tensors) == 1:
        return tensors[0]
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def pad(tensor: Tensor) -> Tensor:
        after = [largest[axis] - tensor.shape[axis] for axis in range(tensor.ndim - 1, 0, -1)]
        return F.pad(tensor, [amount for missing in after for amount in (0, missing)]) if any(after) else tensor

    return torch.cat([pad(tensor) for tensor in tensors])
