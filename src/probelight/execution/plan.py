"""Tracing a model once, and the plan for its passes that follows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.config import Config
from probelight.core.layout import Layout
from probelight.core.messages import Messages, NotApplicableError
from probelight.execution.chunks import footprint
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.explained import Explained, Side, one_argument
from probelight.inspection.graph import is_linear, node_of, upstream
from probelight.inspection.inputs import Feed
from probelight.inspection.layers.choice import Layer, LayerFinder
from probelight.inspection.trace import TRACED
from probelight.objectives.choice import find_objective
from probelight.objectives.objective import Objective
from probelight.objectives.task import Task

INPUT_COPIES = 8  # in a sampled pass: its point, its direction, the copy that is fed, the gradient and their products
DEEP = 12  # nonlinear operations

Inputs = Callable[[Call, Config, Messages], Explained]


@dataclass(frozen=True)
class Plan:
    """How to run and read a model. It holds no tensors of a pass, so it can be kept between runs."""

    feed: Feed
    layout: Layout
    objective: Objective
    ignore_detach: bool
    channels_last: bool  # in memory
    affine_norms: bool
    bytes_per_sample: int  # of a pass that keeps its activations
    forward_share: float  # of those, for a pass that does not
    weight_bytes: int
    deep: bool  # far from linear, so that a sampled map has more noise than coarse arithmetic adds
    head: str  # the last module with weights that the input goes through
    sides: tuple[Side, ...] = ()
    trains_in_bfloat16: bool = False


@dataclass(frozen=True)
class Needs:
    """What a method takes from the shared pass."""

    input_gradient: bool = False
    layer: Layer | None = None
    layer_gradient: bool = True  # False where the layer's activation is enough
    own_pass: bool = False  # it takes nothing, and its `Passes.own_pass` can stand for the shared one
    own: Any = None  # anything else that the method worked out, and wants back


class TracedModel:
    """A model that has been traced once. It answers the methods' questions about it."""

    def __init__(self, call: Call, config: Config, messages: Messages, inputs: Inputs = one_argument) -> None:
        explained = inputs(call, config, messages)
        feed, traced, layout = explained.feed, explained.trace, explained.layout
        self.module, self.call, self.trace = call.module, call, traced
        objective = find_objective(call, feed, layout, traced, config, messages)
        channels_last = traced.memory_format == torch.channels_last and layout.channel_axis == 1
        affine_norms = traced.input.is_cpu and any(op.name == "batch_norm" for op in traced.recorder.operations)
        tensors = [*traced.recorder.bytes, *[traced.input.nbytes] * INPUT_COPIES]
        memory = (footprint(tensors) // TRACED, footprint([max(tensors)]) / footprint(tensors))
        weight_bytes = sum(weight.numel() * weight.element_size() for weight in call.module.parameters())
        nodes = upstream(map(node_of, trees.tensors(traced.output).values()))
        deep = sum(not is_linear(node) for node in nodes) >= DEEP
        head = next((x.name for x in reversed(traced.modules) if x.module._parameters), "")
        self.plan = Plan(
            feed,
            layout,
            objective,
            traced.ignore_detach,
            channels_last,
            affine_norms,
            *memory,
            weight_bytes,
            deep,
            head,
            explained.sides,
        )

        pair = [0] * TRACED
        positions = torch.zeros(TRACED, dtype=torch.long, device=traced.input.device)
        outcome = objective.read(traced.output, traced.squashes, call, pair, positions)
        self.score: Tensor = objective.score(traced.output, traced.squashes, call, pair, outcome)

        kind = layout.kind if layout.frequency_axis is None else "as the model's spectrogram of it"
        beside = "".join(f", and {side.name} ({side.layout.kind})" for side in explained.sides)
        messages.inform(f"explaining {objective.describe()}; input: {feed.name(call) or 'the batch'} ({kind}){beside}.")
        if traced.recorder.mixes_samples:
            messages.warn(
                "a BatchNorm uses the batch's statistics in eval mode, so each map also depends on the other samples "
                "of its chunk. Build it with `track_running_stats=True` for maps of single samples."
            )

    def require_gradient(self) -> None:
        if not self.trace.differentiable or not self.score.requires_grad:
            raise NotApplicableError(
                "The score has no gradient for the input: the model leaves torch or rounds to integers on the way. "
                "Pass `forward=` or `target=` with a differentiable function."
            )

    def layer(self, wanted: str | nn.Module | None) -> Layer:
        self.require_gradient()
        return self.finder.automatic if wanted is None else self.finder.named(wanted)

    @property
    def detects(self) -> bool:
        """Whether the model gives boxes."""
        return any(names.is_boxes(key) for path in trees.tensors(self.trace.output) for key in path[-1:])

    @property
    def has_class_token(self) -> bool:
        """Whether the model has attention, and tokens without a place in the input or a score read from one token."""
        if (
            not any(operation.may_attend for operation in self.trace.recorder.operations)
            or not self.score.requires_grad
        ):
            return False
        leading = [pair for pair in self.finder.candidates if pair[0].edge.node in self.finder.leading]
        tokens = [(output, layer) for output, layer in leading if layer.arrangement.channels_last]
        if not tokens:
            return False
        output, layer = tokens[-1]
        extra = len(output.shape) == 3 and output.shape[not layer.arrangement.batch_second] > math.prod(
            layer.arrangement.grid
        )
        return extra or not self.finder.reaches_score(output, layer)

    @cached_property
    def finder(self) -> LayerFinder:
        task = self.plan.objective.task or Task(())
        return LayerFinder(self.module, self.trace, self.plan.layout, self.score, task.dense, task.multiscale)
