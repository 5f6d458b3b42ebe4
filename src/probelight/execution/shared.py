"""The shared pass: one forward and at most one backward pass over the unchanged samples, for all methods together."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from probelight.core.outcome import Outcome
from probelight.core.rows import Rows, widened
from probelight.execution.joint import JointRunner
from probelight.execution.plan import Needs
from probelight.execution.runner import Runner
from probelight.inspection.layers.choice import Layer


@dataclass(frozen=True)
class LayerPass(Rows):
    """A layer's activation and gradient, both `(batch, channels, *layer grid)`."""

    activation: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class SharedPass(Rows):
    """The results of the shared pass."""

    outcome: Outcome
    score: Tensor
    input_gradient: Tensor | None = None
    layers: dict[Layer, LayerPass] = field(default_factory=dict)
    side_gradients: dict[str, Tensor] = field(default_factory=dict)


def run_shared_pass(
    runner: Runner, all_needs: Collection[Needs], inputs: Tensor, read: Callable[[Tensor], tuple[Outcome, Tensor]]
) -> SharedPass:
    """The shared pass over one chunk. `read` runs the model on the inputs, and gives the outcome and the scores."""
    layers = list(dict.fromkeys(needs.layer for needs in all_needs if needs.layer))
    inputs = inputs.detach().requires_grad_(any(needs.input_gradient for needs in all_needs))
    differentiated = inputs.requires_grad or any(needs.layer and needs.layer_gradient for needs in all_needs)
    activations: dict[Layer, Tensor] = {}

    def keep(layer: Layer, output: Tensor) -> Tensor:
        # Unless the input's gradient is needed, the graph starts here and the layers before cost no more.
        activations[layer] = output if output.requires_grad else output.clone().requires_grad_(differentiated)
        return activations[layer].clone()  # an in-place activation may come next

    with ExitStack() as hooks, runner.lean(len(inputs)):
        for layer in layers:
            hooks.enter_context(layer.edited(runner.call.module, partial(keep, layer)))
        outcome, score = read(inputs)

    sources = [activations[layer] for layer in layers] + [inputs] * inputs.requires_grad
    gradients = runner.backward(score, sources) if differentiated else [torch.zeros_like(x) for x in sources]
    found = {
        layer: LayerPass(widened(activation.detach()), gradient).apply(layer.arrangement.feature_maps)
        for layer, activation, gradient in zip(layers, sources, gradients, strict=False)
    }
    gradient, sides = gradients[-1] if inputs.requires_grad else None, dict[str, Tensor]()
    if isinstance(runner, JointRunner) and gradient is not None:
        gradient, sides = runner.split(gradient)
    return SharedPass(outcome, widened(score.detach()), gradient, found, sides)
