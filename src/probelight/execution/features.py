"""Summaries of a few layers' activations for many samples, reduced chunk by chunk to save memory."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from probelight.core.messages import NotApplicableError
from probelight.core.outcome import Outcome
from probelight.core.rows import Rows, indices, select, spaced
from probelight.execution.passes import Passes
from probelight.execution.plan import TracedModel
from probelight.inspection.graph import node_of, operation_name, upstream
from probelight.inspection.layers.axes import AxisFlow
from probelight.inspection.layers.choice import Layer, find_module
from probelight.inspection.layers.grids import Arrangement
from probelight.inspection.trace import TRACED, ModuleOutput

LAYERS = 4
MOST_UNITS = 8192
# These only rearrange a layer, or come before its activation.
_PASSED_OVER = ("Convolution", "Addmm", "Mm", "BatchNorm", "Pool", "Permute", "Transpose")


@dataclass(frozen=True)
class Features(Rows):
    """Each unit's mean, minimum and maximum over the layer's positions, as `(samples, units)`."""

    mean: Tensor
    low: Tensor
    peak: Tensor
    peak_at: Tensor  # a flat position


def as_layer(traced: TracedModel, output: ModuleOutput) -> Layer:
    """The `Layer` for a module's output. One without positions gets an empty grid."""
    arrangement = AxisFlow(traced.trace, traced.plan.layout).arrangement(output)
    return Layer(output.name, output.call, arrangement or Arrangement(()))


def named_layer(traced: TracedModel, name: str | nn.Module) -> Layer:
    """The last call of the named module whose output can be read sample by sample."""
    module = find_module(traced.module, name)
    for output in reversed(traced.trace.modules):
        layer = output.module is module and as_layer(traced, output)
        if layer and (layer.arrangement.grid or output.shape[0] == TRACED):
            return layer
    raise NotApplicableError(f"Layer {name!r} gives no features for the input. Pass other `layers=`.")


def layers_through_depth(traced: TracedModel) -> list[Layer]:
    """A few evenly spaced layers that all of the input goes through. The last is what the head reads."""
    score, source = node_of(traced.score), node_of(traced.trace.input)
    leading, readout = upstream([score]), traced.plan.objective.readout
    # Of the modules that return one tensor, the outermost.
    outputs = list({x.edge.node: x for x in traced.trace.modules if x.edge.node in leading and x.alone}.values())
    outputs = [x for x in outputs if x.shape[0] == TRACED or as_layer(traced, x).arrangement.grid]

    def is_logits(output: ModuleOutput) -> bool:
        return readout is not None and math.prod(output.shape) == TRACED * math.prod(readout.shape)

    while outputs and is_logits(outputs[-1]):
        outputs.pop()
    trunk = [x for x in outputs if source not in upstream([score], without=[x.edge.node])] or outputs
    linear = [x for x in traced.trace.modules if isinstance(x.module, nn.Linear) and x.edge.node in leading]
    if linear and is_logits(linear[-1]) and (not trunk or as_layer(traced, trunk[-1]).arrangement.grid):
        # What the head reads was pooled by a function, and perhaps not by a mean.
        last = Layer(linear[-1].name, linear[-1].call, Arrangement(()), at_input=True)
    elif trunk:
        last = as_layer(traced, trunk.pop())
    else:
        raise NotApplicableError("No layer of this model can be watched: it has none, or it is TorchScript.")
    blocks = [x for x in trunk if not any(word in operation_name(x.edge.node) for word in _PASSED_OVER)] or trunk
    return [*(as_layer(traced, blocks[place]) for place in spaced(len(blocks), LAYERS - 1)), last]


def units_of(layer: Layer, output: Tensor) -> Tensor:
    """The layer's output as `(samples, units, *grid)`."""
    return layer.arrangement.feature_maps(output) if layer.arrangement.grid else output.flatten(1)[:, :MOST_UNITS]


def watch(
    passes: Passes, layers: Sequence[Layer], inputs: Tensor, samples: list[int]
) -> tuple[dict[Layer, Tensor], Outcome]:
    """Runs one pass, and returns a copy of each layer's `units_of` and the outcome."""
    seen: dict[Layer, Tensor] = {}

    def keep(layer: Layer, output: Tensor) -> Tensor:
        seen[layer] = units_of(layer, output).to(torch.float32, copy=True)
        return output

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.edited(passes.call.module, partial(keep, layer)))
        output, squashes = passes.runner.forward(inputs, samples)
    return seen, passes.plan.objective.read(output, squashes, passes.call, samples, indices(samples, inputs.device))


@torch.no_grad()
def features_of(
    passes: Passes, layers: Sequence[Layer], others: Tensor | None = None
) -> tuple[dict[Layer, Features], Outcome]:
    """The layers' `Features`, and the outcome on the CPU, for the samples or for `others` in their place."""
    parts, outcomes = [], []
    inputs = passes.inputs if others is None else others
    for rows, _ in passes.blocks(samples=len(inputs), memory=passes.plan.forward_share):
        samples = [row % len(passes) for row in range(rows.start, rows.stop)]
        seen, outcome = watch(passes, layers, inputs[rows], samples)
        mask = None if passes.mask is None else select(passes.mask, samples)
        parts.append({layer: _reduced(units, mask) for layer, units in seen.items()})
        outcomes.append(outcome)
    features = {layer: Features.concatenate([part[layer] for part in parts]) for layer in layers}
    return features, Outcome.concatenate(outcomes).cpu()


def _reduced(units: Tensor, mask: Tensor | None) -> Features:
    flat = units.reshape(*units.shape[:2], -1)
    if mask is None or mask.shape[1:] != units.shape[2:]:
        return Features(flat.mean(2), flat.amin(2), *flat.max(2))
    real = mask.flatten(1)[:, None]
    mean = flat.where(real, 0).sum(2) / real.sum(2).clamp(min=1)
    return Features(mean, flat.where(real, torch.inf).amin(2), *flat.where(real, -torch.inf).max(2))
