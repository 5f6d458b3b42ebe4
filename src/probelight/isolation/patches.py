"""Every change that we make to torch's own functions and global flags. Each lasts as long as its context."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import CheckpointFunction


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    """A context in which an attribute of an object, a class or a Python module has another value."""
    return patch.object(owner, name, value)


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
