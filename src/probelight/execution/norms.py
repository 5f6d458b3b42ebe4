"""A faster way through BatchNorm on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.inspection.operations import Interceptor, Operation


class AffineNorms(Interceptor):
    """Runs eval-mode BatchNorm as a scale and a shift, which saves no input for the backward pass."""

    def intercept(self, operation: Operation) -> Any:
        if operation.function is F.batch_norm:
            return self.look_inside(operation)
        if operation.function is not torch.batch_norm or operation.kwargs:
            return operation.run()
        input, weight, bias, mean, variance, training, _, eps, _ = operation.args
        half = input.element_size() < 4 or torch.is_autocast_enabled("cpu")  # the kernel then works in float32
        if training or half or not input.requires_grad:
            return operation.run()
        scale, shift = scale_and_shift(weight, bias, mean, variance, eps)
        per_channel = (-1, *[1] * (input.ndim - 2))
        return torch.addcmul(shift.view(per_channel), input, scale.view(per_channel))


def scale_and_shift(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale
