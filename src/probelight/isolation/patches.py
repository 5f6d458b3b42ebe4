"""Every change that we make to torch's own functions and global flags. Each lasts as long as its context."""

import builtins
import copy
import inspect
import io
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data._utils import worker

_MISSING = object()
_TORCH_DRAWS = "rand randn randint randperm normal bernoulli multinomial poisson".split()
_TENSOR_DRAWS = "uniform_ normal_ random_ bernoulli_ exponential_".split()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute of an object, a class or a Python module another value."""
    original = vars(owner).get(name, _MISSING)
    assign = partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    assign(name, value)
    try:
        yield
    finally:
        if original is not _MISSING:
            assign(name, original)
        elif isinstance(owner, type):
            delattr(owner, name)
        else:
            vars(owner).pop(name, None)


@contextmanager
def replaced_in_this_thread(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replaces a function, except for the other threads."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (function if threading.get_ident() == thread else original)(*args, **kwargs)

    with replaced(owner, name, either):
        yield


@contextmanager
def without_file_writes(only_appending: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Sends to the null device what this thread writes to the files that it opens.

    While `only_appending()`, it can still make new files: a model may compile a kernel, and need its cache.
    """
    real_open = builtins.open

    def open_to_read(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = set(mode) & set("a" if only_appending() else "wax+")
        if writes and not isinstance(file, int) and not kwargs.get("opener"):
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    with replaced_in_this_thread(builtins, "open", open_to_read), replaced_in_this_thread(io, "open", open_to_read):
        yield


class DrawSwitch:
    """While it is `on`, other threads draw from these generators in the place of the global ones.

    It is turned under its `lock`, so that no draw falls between the turn and the copying of the states.
    """

    def __init__(self) -> None:
        self.python, self.cpu = random.Random(), torch.Generator()
        self.numpy = np.random.RandomState(copy.copy(np.random.mtrand._rand._bit_generator))
        self.on, self.lock, self._thread = False, threading.RLock(), threading.get_ident()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for library, generator in ((random, self.python), (np.random, self.numpy)):
                originals = {
                    name: function
                    for name, function in vars(library).items()
                    if isinstance(getattr(function, "__self__", None), type(generator))
                }
                undo.callback(vars(library).update, originals)
                vars(library).update({x: self._either(originals[x], getattr(generator, x)) for x in originals})
            for owner, draws in ((torch, _TORCH_DRAWS), (Tensor, _TENSOR_DRAWS)):
                for name in draws:
                    draw = getattr(owner, name)
                    undo.enter_context(replaced(owner, name, self._either(draw, partial(self._from_cpu, draw))))
            yield

    def _either(self, original: Callable[..., Any], diverted: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread:
                return original(*args, **kwargs)
            with self.lock:
                return (diverted if self.on else original)(*args, **kwargs)

        return draw

    def _from_cpu(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), "cpu")
        by_default = kwargs.get("generator") is None and torch.device(device).type == "cpu"
        return draw(*args, **kwargs | ({"generator": self.cpu} if by_default else {}))


def as_loader_worker(dataset: Any, seed: int) -> AbstractContextManager[Any]:
    """Makes `get_worker_info` say that this process is a loader's only worker. For None, that it is no worker."""
    info = None if dataset is None else worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)
    return replaced(worker, "_worker_info", info)


class StepWatch:
    """Shows a step's operations to `mode` and its module calls to `on_call`, and can get out of the way at any time.

    `on_call(module, function, args, kwargs)` makes the call. `on_compiled` is called just before compiled code runs.
    """

    def __init__(self, mode: TorchFunctionMode, on_call: Callable[..., Any], on_compiled: Callable[[], None]) -> None:
        self._mode, self._on_call, self._on_compiled = mode, on_call, on_compiled
        self._patches: list[tuple[Any, str, Any]] = []
        self._undo: ExitStack | None = None
        self._depth = 0  # of the mode in torch's stack, where the step's own may come to lie above it

    def start(self) -> None:
        self._patches = [(nn.Module, "__call__", self._reporting(nn.Module.__call__))]
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            self._patches.append(
                (frames, "_callback_from_stance", partial(self._entering, frames._callback_from_stance))
            )
        self._depth = torch._C._len_torch_function_stack()
        self._install()

    def follow_forward(self, model: nn.Module) -> None:
        """Also reports direct calls of `forward`. Classes are patched, so that a copy of a module is not."""
        kinds = {kind for part in model.modules() for kind in type(part).__mro__ if kind is not nn.Module}
        with self.paused():
            for kind in kinds:
                if isinstance(forward := vars(kind).get("forward"), FunctionType):
                    self._patches.append((kind, "forward", self._reporting(forward)))
            if inspect.ismethod(own := vars(model).get("forward")):  # DDP leaves one there
                self._patches.append((model, "forward", partial(self._reporting(own.__func__), own.__self__)))

    def stop(self) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        running = self._undo is not None
        self.stop()
        try:
            yield
        finally:
            if running:
                self._install()

    def _install(self) -> None:
        self._undo = ExitStack()
        for patch in self._patches:
            self._undo.enter_context(replaced(*patch))
        _edit_mode_stack(lambda modes: [*modes[: self._depth], self._mode, *modes[self._depth :]])
        self._undo.callback(_edit_mode_stack, lambda modes: [mode for mode in modes if mode is not self._mode])

    def _reporting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def report(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._undo is None:
                return function(module, *args, **kwargs)
            return self._on_call(module, function, args, kwargs)

        return report

    def _entering(self, callback_for: Callable[[Any], Any], callback: Any) -> Any:
        """Dynamo asks for its callback at each entry into compiled code, and gets None where that runs eagerly."""
        found = callback_for(callback)
        if found is not None:
            self._on_compiled()
        return found


def _edit_mode_stack(edit: Callable[[list[Any]], list[Any]]) -> None:
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for mode in edit(modes[::-1]):
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def eager_execution() -> Iterator[None]:
    """Runs compiled code eagerly. It would ignore our hooks, or compile again and use up the recompile budget."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """Turns activation checkpointing off: a recomputed block would run without our hooks. Chunks bound the memory."""

    def run_plainly(function: Any, _preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    with (
        replaced_in_this_thread(CheckpointFunction, "apply", run_plainly),  # the reentrant kind
        replaced_in_this_thread(saved_tensors_hooks, "__enter__", lambda _: None),  # the other kind
        replaced_in_this_thread(saved_tensors_hooks, "__exit__", lambda *_: None),
    ):
        yield


@contextmanager
def differentiable_kernels(parts: list[nn.Module]) -> Iterator[None]:
    """Turns off the kernels and checks that would refuse a backward pass in eval mode."""
    with ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(part, nn.RNNBase) for part in parts):
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        if torch.are_deterministic_algorithms_enabled():
            # Training may never differentiate a frozen backbone, whose pooling has no deterministic CUDA backward.
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


@contextmanager
def in_any_order() -> Iterator[None]:
    """Lets a model pack unsorted sequences, because chunks repeat and mix the samples."""
    with ExitStack() as undo:
        undo.callback(setattr, pack_padded_sequence, "__defaults__", pack_padded_sequence.__defaults__)
        pack_padded_sequence.__defaults__ = (False, False)  # batch_first, enforce_sorted
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Runs cuDNN's convolutions in float32. By default they keep ten bits, which makes single gradients 10% wrong."""
    cudnn: Any = torch.backends.cudnn
    off: bool | str
    try:
        owner, flag, before, off = cudnn, "allow_tf32", cudnn.allow_tf32, False
    except RuntimeError:  # the user has set the newer flag, and torch refuses a mix of the two
        owner, flag, before, off = cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision, "ieee"
    with ExitStack() as undo:
        if before:
            undo.callback(setattr, owner, flag, before)
            setattr(owner, flag, off)
        yield
