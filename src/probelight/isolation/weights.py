"""Undoing writes to weights. They are too large to copy for every run, so each is saved just before its first write."""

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

# These write to their first argument, though their names do not end in a single "_".
_WRITERS = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__ipow__"}
_LENDERS = {"numpy", "__array__"}  # they hand out its memory


@contextmanager
def restored_weights(held: list[Any]) -> Iterator[None]:
    """Guards the weights and the TorchScript modules among `held`."""
    weights = [value for value in held if isinstance(value, Tensor) and isinstance(value, nn.Parameter)]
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
    """Saves the weights that operations write to. It goes by memory, because `weight.data` is another tensor."""

    def __init__(self, weights: list[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self.unsaved = _memories(weights)
        self.undo = undo

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if writes_first(name) or name in _LENDERS or kwargs.get("inplace"):
            self.save(args[0] if args else kwargs)
        elif not kwargs:
            return func(*args)
        elif kwargs.get("out") is not None:
            self.save(kwargs["out"])
        elif kwargs.get("max_norm") is not None:  # an embedding shortens the rows that it reads
            self.save(args[1:2])
        elif name == "batch_norm" and kwargs.get("training"):  # its running statistics may be frozen weights
            self.save(args[1:3])
        return func(*args, **kwargs)

    def save(self, written: Any) -> None:
        tensors = [written] if isinstance(written, Tensor) else trees.tensors(written).values()
        for memory in self.unsaved & _memories(tensors):
            self.unsaved.remove(memory)
            current = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
            self.undo.callback(_put_back, current, current.clone())


def _put_back(current: Tensor, saved: Tensor) -> None:
    # Memory that was only read may be a read-only file. On a device, comparing would make the host wait.
    if not current.is_cpu or not torch.equal(current, saved):
        current.data.copy_(saved)


@cache
def writes_first(name: str) -> bool:
    """Whether the torch function of this name writes to its first argument."""
    name = name.partition(".")[0]  # `torch.ops.aten.add_.Tensor` is called "add_.Tensor"
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage. Sparse and lazy tensors have none, and nor do wrappers such as a sharded weight."""
    has_own = not nn.parameter.is_lazy(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.untyped_storage() if has_own and torch._C._has_storage(tensor) else None


def _memories(tensors: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    return {memory for memory in map(memory_of, tensors) if memory is not None}
