"""What all backward rules share: replacing an operation's gradient, and noticing the operations that have no rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from probelight.core.messages import NotApplicableError
from probelight.inspection.graph import is_linear, node_of, operation_name, upstream
from probelight.inspection.operations import Interceptor, Operation

RECTIFIERS = set(
    """relu relu6 leaky_relu prelu rrelu threshold hardtanh clamp clamp_min clip elu selu celu gelu silu mish hardswish
    softplus""".split()
)
ACTIVATIONS = RECTIFIERS | set(
    "sigmoid tanh hardsigmoid log_sigmoid softsign tanhshrink softshrink hardshrink clamp_max abs".split()
)
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "less", "argmax", "argmin", "argsort", "bool"}

Backward = Callable[[Tensor], Tensor]
Rule = Callable[[Operation], Any]


class Redirect(torch.autograd.Function):
    """The autograd function behind `redirected`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, held: list[Tensor], backward: Backward) -> Tensor:
        ctx.rule = backward
        return held.pop()  # from a list, or autograd would treat it as a view of an input

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rule(gradients[0]), None, None


def redirected(value: Tensor, source: Tensor, backward: Backward = lambda gradient: gradient) -> Tensor:
    """A tensor that equals `value`, and whose gradient goes through `backward` to `source`."""
    result: Tensor = Redirect.apply(source, [value.detach()], backward)
    return result


def is_live(value: Any) -> bool:
    """Whether `value` depends on the explained input. Weights are detached, so nothing else needs a gradient."""
    return isinstance(value, Tensor) and value.requires_grad


def only_input_is_live(operation: Operation) -> bool:
    return is_live(operation.input) and sum(map(is_live, (*operation.args, *operation.kwargs.values()))) == 1


def _overwrite(target: Tensor, value: Tensor) -> Tensor:
    """Copies `value` into `target`, for an in-place operation.

    Unless it is a view, `target` is detached first, so that no gradient of zeros is sent to its old graph.
    """
    return (target.detach_() if target._base is None else target).copy_(value)


class Rewriter(Interceptor):
    """Replaces the backward rules of operations during one pass, and notes those that have no rule."""

    def __init__(self) -> None:
        super().__init__()
        self.accepted: set[Node] = set()  # not linear, and right with the plain gradient
        self._gates: dict[int, tuple[Tensor, str]] = {}  # made by comparing live values, as in `x * (x > 0)`
        self._gated: dict[Node | None, str] = {}

    def rule_for(self, operation: Operation) -> Rule | None:
        """The replacement for this operation, or None to run it as it is."""
        raise NotImplementedError

    def intercept(self, operation: Operation) -> Any:
        arguments = (*operation.args, *operation.kwargs.values())
        live = any(map(is_live, arguments)) and torch.is_grad_enabled()
        rule = self.rule_for(operation) if live else None
        if rule is not None:
            result = rule(operation)
            return (
                _overwrite(operation.input, result) if operation.in_place and result is not operation.input else result
            )
        result = self.look_inside(operation) if live else operation.run()
        gate = next((self._gates[id(x)][1] for x in arguments if id(x) in self._gates), None)
        gate = operation.name if live and operation.name in _COMPARISONS else gate
        if gate and isinstance(result, Tensor):
            if result.requires_grad:
                self._gated[result.grad_fn] = f"a mask from `{gate}`"
            else:
                self._gates[id(result)] = (result, gate)
        return result

    def accept(self, operation: Operation) -> Any:
        """Runs an operation whose plain gradient is right."""
        operands = {node_of(x) for x in (operation.input, *operation.args) if isinstance(x, Tensor)}
        result = operation.run()
        self.accepted |= upstream([node_of(result[0] if isinstance(result, tuple) else result)], without=operands)
        return result

    def without_rule(self, scores: Tensor) -> list[str]:
        """The operations on the way to the score that are neither linear nor replaced."""
        nodes = upstream([node_of(scores)]) - self.accepted
        return sorted(
            {
                self._gated.get(node, operation_name(node))
                for node in nodes
                if node in self._gated or not is_linear(node)
            }
        )

    def require_rules(self, scores: Tensor, instead: str) -> None:
        if missing := self.without_rule(scores):
            raise NotApplicableError(
                f"It has no rule for: {', '.join(missing)}. (TorchScript hides all its operations from the rules.) "
                f"Use {instead}."
            )
