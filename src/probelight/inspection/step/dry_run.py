"""Runs the start of the user's own step, to see what the model really gets. The step is stopped once that is known."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from probelight.inspection import names

# Many steps log pictures for batch 0.
BATCH_INDEX = 1


class Stop(BaseException):
    """Not an Exception, so that an `except Exception` in the user's step lets it through."""


@dataclass
class Invocation:
    """A call that the step itself makes to the module or a part of it."""

    callee: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    finished: bool = False


@dataclass
class DryRun:
    """`on_entry` and `on_exit` see each invocation of one of `parts`, and may raise `Stop`."""

    parts: Iterable[nn.Module]
    on_entry: Callable[["DryRun"], None] = lambda _: None
    on_exit: Callable[["DryRun"], None] = lambda _: None
    invocations: list[Invocation] = field(default_factory=list)
    depth: int = 0

    def run(self, step: Callable[..., Any], batch: Any, loader: int) -> list[Invocation]:
        parameters = inspect.signature(step).parameters
        extra = [BATCH_INDEX, loader][
            : sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters.values()) - 1
        ]
        with ExitStack() as stack, suppress(Stop):
            for part in self.parts:
                # A step may call `part(x)`, which runs hooks, or `part.forward(x)`, which does not.
                stack.callback(_restore_forward, part, vars(part).get("forward"))
                vars(part)["forward"] = partial(self._forward, part, part.forward)
                if not isinstance(part, torch.jit.ScriptModule):
                    stack.enter_context(part.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
                    stack.enter_context(part.register_forward_hook(lambda _, __, output: self._exit(output)))
            step(iter([(batch, BATCH_INDEX, loader)]) if "dataloader_iter" in parameters else batch, *extra)
        return self.invocations

    def _forward(self, part: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._enter(part, args, kwargs)
        return self._exit(forward(*args, **kwargs))

    def _enter(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.depth += 1
        if self.depth == 1:
            self.invocations.append(Invocation(part, args, kwargs))
            self.on_entry(self)

    def _exit(self, output: Any) -> Any:
        self.depth -= 1
        if self.depth:
            return output
        latest = self.invocations[-1]
        latest.output, latest.finished = output, True
        self.on_exit(self)
        return latest.output


def model_parts(module: nn.Module) -> list[nn.Module]:
    """The module and those parts that have weights. Transforms, metrics and losses are not the model."""
    metrics = tuple(f"{name}." for name, part in module.named_modules() if isinstance(part, Metric))
    return [module] + [
        part
        for name, part in module.named_modules()
        if name
        and not names.is_loss_module(name)
        and not f"{name}.".startswith(metrics)
        and next(part.parameters(), None) is not None
    ]


def _restore_forward(part: nn.Module, own: Any) -> None:
    if own is None:
        del vars(part)["forward"]
    else:
        vars(part)["forward"] = own
