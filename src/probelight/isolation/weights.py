"""Weights are too large to copy for every run. One is saved just before an operation writes to it, and put back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probelight.core import trees

# Weights of up to this many bytes in all are saved at once, which costs less than watching every operation.
SMALL = 2**20

# These write to their first argument, or hand out its memory, though their names do not end in a single "_".
_WRITERS = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "numpy", "__array__"}


@contextmanager
def restored_weights(held: list[Any]) -> Iterator[None]:
    """Guards the weights and the TorchScript modules among `held`."""
    weights = [value for value in held if isinstance(value, nn.Parameter)]
    # TorchScript's operations cannot be seen, so all that it holds is saved at once.
    scripts = [value for value in held if isinstance(value, torch.jit.ScriptModule)]
    scripted = [tensor for script in scripts for tensor in (*script.parameters(), *script.buffers())]
    with ExitStack() as undo:
        saver = _Saver([*weights, *scripted], undo)
        saver.save(scripted)
        if sum(memory.nbytes() for memory in saver.unsaved) <= SMALL:
            saver.save(weights)
        with saver if saver.unsaved else nullcontext():
            yield


class _Saver(TorchFunctionMode):
    """Goes by memory, because `weight.data` is another tensor and has its own version counter."""

    def __init__(self, weights: list[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self.unsaved = set(_memory_of(weights))
        self.undo = undo

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _writes_first(name) or kwargs.get("inplace"):
            self.save(args[0] if args else kwargs)
        elif kwargs.get("out") is not None:
            self.save(kwargs["out"])
        elif kwargs.get("max_norm") is not None:  # an embedding shortens the rows that it reads
            self.save(args[1:2])
        elif name == "batch_norm" and kwargs.get("training"):  # its running statistics may be frozen weights
            self.save(args[1:3])
        return func(*args, **kwargs)

    def save(self, written: Any) -> None:
        tensors = [written] if isinstance(written, Tensor) else trees.tensors(written).values()
        for memory in self.unsaved.intersection(_memory_of(tensors)):
            self.unsaved.remove(memory)
            current = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
            self.undo.callback(_put_back, current, current.clone())


def _put_back(current: Tensor, saved: Tensor) -> None:
    if not torch.equal(current, saved):  # memory that was only read may be a read-only file
        current.data.copy_(saved)


@cache
def _writes_first(name: str) -> bool:
    name = name.partition(".")[0]  # `torch.ops.aten.add_.Tensor` is called "add_.Tensor"
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def _memory_of(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    """Sparse tensors have none of their own, and nor do wrappers such as a sharded weight."""
    for tensor in tensors:
        if torch._C._has_storage(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            yield tensor.untyped_storage()
