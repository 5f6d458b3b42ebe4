"""Layer-wise relevance propagation, as a changed gradient: a tensor's relevance is itself times its gradient.

In that form the plain gradient already shares relevance out in proportion at sums, averages and concatenations, and
gives it to the winner of a maximum. Only activations and layers with weights need rules.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probelight.engine.graph import node_of, upstream
from probelight.engine.rules.rewriting import ACTIVATIONS, Rewriter, Rule, only_input_is_live, redirected
from probelight.engine.watching import Operation

RULES = ("composite", "epsilon", "gamma", "zplus")

_WEIGHTED = {"linear", "matmul", "mm"} | {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}

# (input, weight, bias) -> output
Layer = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class LrpRules(Rewriter):
    def __init__(self, rule: str, epsilon: float, gamma: float) -> None:
        super().__init__()
        self.rule, self.epsilon, self.gamma = rule, epsilon, gamma
        self._last_convolution: tuple[Any, Operation] | None = None

    def rule_for(self, operation: Operation) -> Rule | None:
        name = operation.name
        if name in ("max", "min", "amax", "amin", "maximum", "minimum") or "max_pool" in name or "lp_pool" in name:
            return self.accept
        if not only_input_is_live(operation):
            return None
        if name == "relu":
            return self.accept  # its slope is its output over its input
        if name in ACTIVATIONS:
            return self._activation
        if name in _WEIGHTED and len(operation.args) > 1:
            return self._weighted
        follows = self._last_convolution is not None and self._last_convolution[0] is operation.input.grad_fn
        if name == "batch_norm" and follows and operation.kwargs.get("training") is False:
            return self._folded
        return None

    def _activation(self, operation: Operation) -> Tensor:
        """Relevance goes through unchanged."""
        input = operation.input.detach()
        output = operation.on(input)
        return redirected(output, operation.input, torch.where(input != 0, output / input, 0).mul)

    def _weighted(self, operation: Operation) -> Tensor:
        bias = None if operation.name in ("matmul", "mm") else operation.argument(2, "bias")
        output = self._share_out(operation, operation.args[1], bias)
        if operation.name in ("conv1d", "conv2d", "conv3d"):
            self._last_convolution = (output.grad_fn, operation)
        return output

    def _folded(self, operation: Operation) -> Tensor:
        """A BatchNorm right after a convolution is a part of it: its scale decides which weights are positive."""
        assert self._last_convolution is not None
        convolution, options = self._last_convolution[1], operation.kwargs
        mean, variance = operation.args[1:3]
        scale = (variance + options["eps"]).rsqrt() * (1 if options["weight"] is None else options["weight"])
        weight, bias = convolution.args[1], convolution.argument(2, "bias")
        bias = ((0 if bias is None else bias) - mean) * scale + (0 if options["bias"] is None else options["bias"])
        return self._share_out(convolution, weight * scale.view(-1, *[1] * (weight.ndim - 1)), bias)

    def _share_out(self, operation: Operation, weight: Tensor, bias: Tensor | None) -> Tensor:
        def layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if "bias" in operation.kwargs:
                result: Tensor = operation.function(input, weight, **operation.kwargs | {"bias": bias})
                return result
            return operation.on(input, weight, *([] if bias is None else [bias]))  # type: ignore[no-any-return]

        input, rule = operation.input, self.rule
        if rule == "composite":
            rule = "gamma" if operation.name.startswith("conv") else "epsilon"
        shares = output = layer(input, weight, bias)
        if rule == "zplus":
            positive = layer(input.clamp(min=0), weight.clamp(min=0), None if bias is None else bias.clamp(min=0))
            shares = positive + layer(input.clamp(max=0), weight.clamp(max=0), None if bias is None else bias * 0)
        elif rule == "gamma":
            # Contributions with the output's own sign count (1 + gamma) times.
            sizes = layer(input.abs(), weight.abs(), None if bias is None else bias.abs())
            shares = output + self.gamma / 2 * (output + output.detach().sign() * sizes)
        if shares is not output:
            self.accepted |= upstream([shares.grad_fn], without=[node_of(input)])
        total = shares.detach()
        factor = (output.detach() / (total + self.epsilon * torch.where(total < 0, -1, 1))).nan_to_num(0, 0, 0)
        return redirected(output.clone() if shares is output else output, shares, factor.mul)
