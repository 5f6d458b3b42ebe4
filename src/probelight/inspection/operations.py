"""Watching the operations of a forward pass, functional ones included."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probelight.isolation.weights import writes_first

SQUASHING = {"softmax", "log_softmax", "special_softmax", "special_log_softmax", "sigmoid", "log_sigmoid"}


@dataclass(frozen=True)
class Operation:
    """One call of a torch function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """A name that is the same for the function, the method and the in-place form: "relu" for `x.relu_()`."""
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def in_place(self) -> bool:
        return writes_first(getattr(self.function, "__name__", "")) or bool(self.kwargs.get("inplace"))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> Any:
        return self.argument(0, "input")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def on(self, first: Tensor, *others: Any) -> Any:
        """The result for other leading arguments, which are left as they are."""
        kwargs = {key: value for key, value in self.kwargs.items() if key != "input"}
        return self.function(
            first.clone() if self.in_place else first, *others, *self.args[1 + len(others) :], **kwargs
        )


class Interceptor(TorchFunctionMode):
    """Hands every torch operation to `intercept`, which returns its result."""

    def intercept(self, operation: Operation) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.intercept(Operation(func, args, kwargs or {}))

    def look_inside(self, operation: Operation) -> Any:
        """Runs a function of `torch.nn.functional` so that its steps are intercepted as well."""
        function = operation.function
        composite = isinstance(function, FunctionType) and function.__module__ == "torch.nn.functional"
        if not composite or not any(name in _NO_OVERRIDES for name in function.__code__.co_names):
            return operation.run()
        with self:
            return _without_overrides(function)(*operation.args, **operation.kwargs)


_NO_OVERRIDES = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}


@cache
def _without_overrides(function: FunctionType) -> FunctionType:
    """A copy that does not hand itself back to the interceptor."""
    scope = function.__globals__ | _NO_OVERRIDES
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@dataclass(frozen=True)
class Squash:
    """One softmax, log-softmax or sigmoid."""

    input: Tensor
    output: Tensor
    axis: int | None  # None for a sigmoid


@cache
def _concerns_score(name: str) -> bool:
    return name.strip("_") in {*SQUASHING, "set_grad_enabled", "detach", "numpy", "array"}


class ScoreKeeper(Interceptor):
    """Keeps the score within reach: records what goes into each softmax, and keeps autograd on in frozen parts."""

    def __init__(self, ignore_detach: bool = False) -> None:
        super().__init__()
        self.squashes: list[Squash] = []
        self.ignore_detach = ignore_detach
        self.differentiable = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _concerns_score(getattr(func, "__name__", "")) or torch.is_inference_mode_enabled():
            return super().__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs) if kwargs else func(*args)  # every pass comes through here, so it must be quick

    def intercept(self, operation: Operation) -> Any:
        name = operation.name
        if self.differentiable:
            if name == "set_grad_enabled" and not operation.args[0]:
                return None
            if name == "detach" and self.ignore_detach:
                return operation.args[0]
            if name in ("numpy", "array"):  # refused with autograd on, which is our doing and not the model's
                return operation.on(operation.input.detach())
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False), torch.enable_grad():
                    return self.intercept(operation)
        if name not in SQUASHING:
            return operation.run()
        logits = operation.input
        logits = logits.clone() if operation.in_place else logits
        axis = operation.argument(1, "dim")
        axis = None if "sigmoid" in name else (1 if axis is None else axis) % logits.ndim
        self.squashes.append(Squash(logits, operation.run(), axis))
        return self.squashes[-1].output
