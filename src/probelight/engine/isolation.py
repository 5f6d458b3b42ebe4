"""The one place that keeps training untouched. Every pass over a user's model runs inside `isolated`."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import CheckpointFunction

from probelight.engine.randomness import borrowed_randomness
from probelight.engine.scratch import scratch_state
from probelight.messages import ProbelightError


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
        scratch_state(module.modules(), seed),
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
def eager_execution() -> Iterator[None]:
    """Compiled code would ignore our hooks, or compile again and use up the user's recompile budget."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """A recomputed block hides its activations or runs without our hooks. Chunks bound the memory instead."""

    def run_plainly(function: Any, _preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    with (
        patch.object(CheckpointFunction, "apply", run_plainly),  # the reentrant kind
        patch.multiple(saved_tensors_hooks, __enter__=lambda _: None, __exit__=lambda *_: None),  # the other kind
    ):
        yield


@contextmanager
def differentiable_kernels(module: nn.Module) -> Iterator[None]:
    """Turns off the kernels and checks that would refuse a backward pass in eval mode."""
    with ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(part, nn.RNNBase) for part in module.modules()):
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        if torch.are_deterministic_algorithms_enabled():
            # Training may never differentiate a frozen backbone, whose pooling has no deterministic CUDA backward.
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def in_any_order() -> AbstractContextManager[Any]:
    """Chunks repeat and mix the samples, so sequences come unsorted to a model that packs them."""
    return patch.object(pack_padded_sequence, "__defaults__", (False, False))  # batch_first, enforce_sorted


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
            undo.callback(setattr, part, "training", part.training)  # TorchScript keeps it outside the scratch state
            part.training = False
        yield
