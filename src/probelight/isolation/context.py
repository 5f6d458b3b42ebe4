"""The one place that keeps training untouched. Every pass over a user's model runs inside `isolated`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from probelight.core.messages import ProbelightError
from probelight.isolation.patches import differentiable_kernels, eager_execution, in_any_order, without_checkpointing
from probelight.isolation.randomness import borrowed_randomness
from probelight.isolation.state import restored_state


@contextmanager
def isolated(module: nn.Module, seed: int = 0) -> Iterator[None]:
    """Inside, `module` is in eval mode with detached weights and autograd is on. Nothing done to it lasts."""
    if is_unbuilt(module):
        raise ProbelightError("The model has lazy layers that have not run yet. Call it on one batch first.")
    device = device_of(module)
    with (
        autograd_on(device),
        eager_execution(),
        without_checkpointing(),
        differentiable_kernels(module),
        in_any_order(),
        borrowed_randomness(seed, device),
        resharded(module),
        restored_state(module.modules(), seed),
        eval_mode(module),
    ):
        yield


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def is_unbuilt(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(module.parameters(), module.buffers())))


@contextmanager
def autograd_on(device: torch.device) -> Iterator[None]:
    # Anomaly mode would raise on a diverged model, whose maps we want to label instead.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def resharded(module: nn.Module) -> Iterator[None]:
    """FSDP2 keeps its own record of which weights are gathered, so the block starts and ends with none gathered."""
    units: list[Any] = [part for part in module.modules() if hasattr(type(part), "reshard")]
    for unit in units:
        unit.reshard()
    try:
        yield
    finally:
        for unit in units:
            unit.reshard()


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Sets the flags directly: an overridden `train()` may edit weights, as LoRA layers do when they merge."""
    with ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)  # TorchScript keeps it outside the snapshot state
            part.training = False
        yield
