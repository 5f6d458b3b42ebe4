"""Records the attention weights of a pass. Fused kernels are replaced by explicit steps, in our passes only."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from probelight.execution.rules import explicit
from probelight.inspection.graph import is_linear, operation_name
from probelight.inspection.operations import Interceptor, Operation


@dataclass(frozen=True)
class Weights:
    """The weights of one attention layer."""

    tensor: Tensor  # (batch, heads, queries, keys), or with batch and heads in one axis
    inside: bool  # made within the module that is watched, if there is one


class AttentionRecorder(Interceptor):
    """Records attention weights: each softmax over a product of two tensors that both depend on the input."""

    def __init__(self, running: list[nn.Module]) -> None:
        super().__init__()
        self.found: list[Weights] = []
        self.running = running

    def intercept(self, operation: Operation) -> Any:
        if operation.name == "multi_head_attention_forward":
            return self.look_inside(operation)
        if operation.name == "scaled_dot_product_attention":
            with self:
                return explicit.scaled_dot_product_attention(*operation.args, **operation.kwargs)
        result = operation.run()
        over_keys = operation.name == "softmax" and operation.argument(1, "dim") in (-1, result.ndim - 1)
        if over_keys and result.ndim >= 3 and _follows_product(operation.input.grad_fn):
            self.found.append(Weights(result, bool(self.running)))
        return result


@contextmanager
def calls_under_way(module: nn.Module | None) -> Iterator[list[nn.Module]]:
    """Yields a list that holds `module` while its forward runs, and is empty otherwise."""
    running: list[nn.Module] = []
    with ExitStack() as hooks:
        if module is not None:
            hooks.enter_context(module.register_forward_pre_hook(lambda called, _: running.append(called)))
            hooks.enter_context(module.register_forward_hook(lambda *_: running.clear()))
        yield running


def by_head(weights: Tensor, samples: int) -> Tensor:
    """Reshapes attention weights to `(batch, heads, queries, keys)`."""
    return weights.reshape(samples, -1, *weights.shape[-2:])


def rows_read(scores: Tensor, last: Tensor, samples: int, mask: Tensor | None) -> Tensor:
    """Uniform weights `(batch, queries)` on the tokens that the score is read from, such as a class token.

    It backpropagates NaN, which unlike a gradient also passes through a head of zeros.
    """
    (marks,) = torch.autograd.grad(
        scores, last, torch.full_like(scores, torch.nan), retain_graph=True, materialize_grads=True
    )
    read = by_head(marks, samples).isnan().any(3).any(1)
    if mask is not None and mask.shape == read.shape:
        read &= mask
    return read / read.sum(1, keepdim=True).clamp(min=1)


def _follows_product(node: Node | None, steps: int = 12) -> bool:
    """Whether `node` is a batched matrix product, or follows one through scaling, masks and biases."""
    if node is None or not steps:
        return False
    if not is_linear(node):
        return operation_name(node) in ("Bmm", "Baddbmm")
    return any(_follows_product(source, steps - 1) for source, _ in node.next_functions)
