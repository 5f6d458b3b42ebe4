"""The one place that keeps training untouched. Every pass over a user's model runs inside `isolated`."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from probelight.core.messages import ProbelightError
from probelight.isolation.patches import differentiable_kernels, eager_execution, in_any_order, without_checkpointing
from probelight.isolation.randomness import borrowed_randomness
from probelight.isolation.state import restored_state

_SIGNALS = signal.valid_signals()
_ONE_AT_A_TIME = threading.RLock()  # flags and patches are global, and two threads would undo them out of order


@contextmanager
def isolated(module: nn.Module, seed: int = 0) -> Iterator[None]:
    """A context in which `module` is in eval mode with detached weights and autograd is on. Nothing lasts."""
    parts = list(module.modules())
    if is_unbuilt(parts):
        raise ProbelightError("The model has lazy layers that have not run yet. Call it on one batch first.")
    device = device_of(module)
    with (
        _ONE_AT_A_TIME,
        deferred_signals(),
        autograd_on(device),
        eager_execution(),
        without_checkpointing(),
        differentiable_kernels(parts),
        in_any_order(),
        borrowed_randomness(seed, device),
        resharded(parts),
        restored_state(parts, seed),
        eval_mode(parts),
    ):
        yield


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def is_unbuilt(parts: Iterable[nn.Module]) -> bool:
    """Whether any of these modules is lazy, and has not run yet."""
    held = (x for part in parts for tensors in (part._parameters, part._buffers) for x in tensors.values())
    return any(x is not None and nn.parameter.is_lazy(x) for x in held)


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Holds signals back until the block's end, so that no handler sees our state or has its own work undone.

    Python's own handler of Ctrl-C only raises, and stays.
    """
    received: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)

    with ExitStack() as undo:
        undo.callback(deliver)
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                undo.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: received.append(number))
        yield


@contextmanager
def autograd_on(device: torch.device) -> Iterator[None]:
    """Turns autograd on, and inference mode and autocast off."""
    # Anomaly mode would raise on a diverged model, whose maps we want to label instead.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context for our own algebra, where the model's passes around it need autocast."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def resharded(parts: list[nn.Module]) -> Iterator[None]:
    """Starts and ends the block with no weights gathered, because FSDP2 keeps its own record of which are."""
    units: list[Any] = [part for part in parts if hasattr(type(part), "reshard")]
    for unit in units:
        unit.reshard()
    try:
        yield
    finally:
        for unit in units:
            unit.reshard()


@contextmanager
def eval_mode(parts: list[nn.Module]) -> Iterator[None]:
    """Sets eval mode by the flags: an overridden `train()` may edit weights, as LoRA layers do when they merge."""
    with ExitStack() as undo:
        for part in parts:
            if part.training:
                undo.callback(setattr, part, "training", True)  # TorchScript keeps it outside the snapshot state
                part.training = False
        yield
