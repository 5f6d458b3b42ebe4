"""Single forward and backward passes on changed versions of some samples."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from probelight.core.rows import widened
from probelight.execution.norms import AffineNorms
from probelight.execution.plan import Plan
from probelight.inspection.call import Call
from probelight.inspection.inputs import Feed
from probelight.inspection.operations import ScoreKeeper, Squash

# Gradients in float16 underflow to zero. Scaling the score by a power of two prevents that and is exact.
HALF_PRECISION_SCALE = 256.0

Beside = Sequence[tuple[Feed, Tensor]]  # versions of the other inputs


class Runner:
    """Runs the model with another tensor in the place of the explained input. It knows nothing of chunks or scores."""

    def __init__(self, call: Call, plan: Plan, inputs: Tensor | None = None) -> None:
        self.call, self.plan = call, plan
        self.inputs = plan.feed.read(call).detach() if inputs is None else inputs
        self.mask = plan.feed.mask(call)
        self._others = plan.feed.others(call)

    @cached_property
    def mask_on_host(self) -> Tensor | None:
        return None if self.mask is None else self.mask.cpu()

    def forward(self, inputs: Tensor, samples: list[int], beside: Beside = ()) -> tuple[Any, list[Squash]]:
        """The output, and the softmaxes and sigmoids on the way. Each input is a version of its sample in `samples`."""
        order = (
            torch.channels_last if self.plan.channels_last and self._is_large(len(inputs)) else torch.contiguous_format
        )
        fed = inputs.to(self.inputs.dtype, copy=True, memory_format=order)  # the model may edit its input in place
        call = replace(self.call, arguments=self._others.take(samples))
        for feed, other in beside:
            call = feed.beside(call, other)
        with ScoreKeeper(self.plan.ignore_detach) as keeper:
            return self.plan.feed.run(call, fed), keeper.squashes

    def logits_of(self, inputs: Tensor, samples: list[int]) -> Tensor:
        logits: Tensor = self.plan.objective.logits(*self.forward(inputs, samples))
        return logits

    def backward(self, scores: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of the scores' sum for each source, in at least float32."""
        if not scores.requires_grad:  # as when a detector finds nothing
            return [widened(torch.zeros_like(source)) for source in sources]
        half = self.inputs.dtype == torch.float16 or torch.is_autocast_enabled(scores.device.type)
        seed = torch.full_like(scores, HALF_PRECISION_SCALE if half else 1.0)
        gradients = torch.autograd.grad(scores, sources, seed, materialize_grads=True)
        return [widened(gradient) / HALF_PRECISION_SCALE if half else widened(gradient) for gradient in gradients]

    def lean(self, samples: int) -> AbstractContextManager[Any]:
        """A context for a cheaper differentiated pass. Enter it before rules, which must see the model's own steps."""
        return AffineNorms() if self.plan.affine_norms and self._is_large(samples) else nullcontext()

    def coarsely(self) -> AbstractContextManager[Any]:
        """A context for a forward pass in bfloat16, where training uses that and the model is deep."""
        rounds = self.plan.trains_in_bfloat16 and self.plan.deep
        return torch.autocast(self.inputs.device.type, torch.bfloat16) if rounds else nullcontext()

    def _is_large(self, samples: int) -> bool:
        """Whether a pass moves more activations than weights. Only then do the faster layouts repay their cost."""
        return samples * self.plan.bytes_per_sample > self.plan.weight_bytes
