"""Layer-wise relevance propagation, as a changed gradient: a tensor's relevance is itself times its gradient.

In that form the plain gradient already shares relevance out in proportion at sums, averages and concatenations, and
gives it to the winner of a maximum. Only activations and layers with weights need rules.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from probelight.execution.norms import scale_and_shift
from probelight.execution.rules.rewriting import ACTIVATIONS, Rewriter, Rule, only_input_is_live, redirected
from probelight.inspection.layout import CONVOLUTIONS
from probelight.inspection.operations import Operation
from probelight.inspection.trace import WEIGHTED

RULES = ("composite", "epsilon", "gamma", "zplus")

_WITHOUT_BIAS = {"matmul", "mm"}
_WEIGHTED = WEIGHTED | _WITHOUT_BIAS


@dataclass(frozen=True)
class Weighted:
    """A layer with weights, run on a copy of its input so that it has a graph of its own."""

    operation: Operation
    output: Tensor
    weight: Tensor
    bias: Tensor | None

    def again(self, input: Tensor, changed: Callable[[Tensor], Tensor], with_bias: bool = True) -> Tensor:
        """The output for another input, with changed weights."""
        dtype = self.output.dtype  # the model's own autocast has ended by now
        operands: list[Tensor | None] = [changed(self.weight).to(dtype)]
        if self.operation.name not in _WITHOUT_BIAS:
            operands.append(changed(self.bias).to(dtype) if with_bias and self.bias is not None else None)
        others = {key: value for key, value in self.operation.kwargs.items() if key != "bias"}
        output: Tensor = replace(self.operation, kwargs=others).on(input.to(dtype), *operands)
        return output


@dataclass(frozen=True)
class Sharing:
    """An LRP rule: how a layer with weights distributes an output's relevance among its inputs."""

    rule: str
    epsilon: float
    gamma: float

    def backward(self, layer: Weighted, gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            shares = self._shares(layer)
        steadied = torch.full_like(shares, self.epsilon).copysign_(shares).add_(shares)
        factor = torch.div(layer.output, steadied, out=steadied).nan_to_num_(0, 0, 0)
        input: Tensor = layer.operation.input
        return torch.autograd.grad(shares, input, factor.mul_(gradient), retain_graph=True)[0]

    def _shares(self, layer: Weighted) -> Tensor:
        """The rule's denominator: for each output, the sum of the contributions that its relevance is split by."""
        rule, input = self.rule, layer.operation.input
        if rule == "composite":
            rule = "gamma" if layer.operation.name.startswith("conv") else "epsilon"
        if rule == "zplus":
            positive = layer.again(input.clamp(min=0), lambda weight: weight.clamp(min=0))
            negative = layer.again(input.clamp(max=0), lambda weight: weight.clamp(max=0), with_bias=False)
            return positive + negative
        if rule == "gamma":
            # Contributions with the output's own sign count (1 + gamma) times.
            sizes = layer.again(input.abs(), lambda weight: weight.abs().mul_(self.gamma / 2))
            return torch.addcmul(layer.output * (1 + self.gamma / 2), sizes, layer.output.detach().sign())
        return layer.output


class LrpRules(Rewriter):
    """Applies LRP's rules to the operations of one pass."""

    def __init__(self, sharing: Sharing) -> None:
        super().__init__()
        self.sharing = sharing
        self._last_convolution: tuple[Node | None, Tensor, Weighted] | None = None  # with its node and its input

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
        """The rule for activations, which pass relevance on unchanged."""
        input = operation.input.detach()
        output = operation.on(input)
        return redirected(output, operation.input, torch.where(input != 0, output / input, 0).mul)

    def _weighted(self, operation: Operation) -> Tensor:
        own = replace(operation, args=(operation.input.detach().clone().requires_grad_(), *operation.args[1:]))
        bias = None if operation.name in _WITHOUT_BIAS else operation.argument(2, "bias")
        layer = Weighted(own, own.run(), operation.args[1], bias)
        output = self._share_out(layer, operation.input)
        if operation.name in CONVOLUTIONS:
            self._last_convolution = (output.grad_fn, operation.input, layer)
        return output

    def _folded(self, operation: Operation) -> Tensor:
        """Folds a BatchNorm into the convolution before it, because its scale decides which weights are positive."""
        assert self._last_convolution is not None
        (_, source, layer), (mean, variance), options = self._last_convolution, operation.args[1:3], operation.kwargs
        scale, shift = scale_and_shift(options["weight"], options["bias"], mean, variance, options["eps"])
        weight = layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))
        bias = shift if layer.bias is None else shift + layer.bias * scale
        return self._share_out(Weighted(layer.operation, operation.on(layer.output), weight, bias), source)

    def _share_out(self, layer: Weighted, source: Tensor) -> Tensor:
        """The layer's output with the rule as its backward. A convolution that is folded later never runs the rule."""
        return redirected(layer.output.clone(), source, partial(self.sharing.backward, layer))
