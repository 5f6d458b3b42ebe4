"""Adapters that run a plain function or a Captum class as a method."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.attribution import Attribution
from probelight.core.messages import ArgumentError
from probelight.core.rows import widened
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.inspection.layers.choice import find_module
from probelight.isolation.randomness import borrowed_randomness
from probelight.methods.base import Method

Score = Callable[[Tensor], Tensor]


class OneAtATime(Method):
    """Runs third-party code on one sample at a time with the same seed, so that no map depends on its batch."""

    def needs(self, traced: TracedModel) -> Needs:
        return Needs()

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        results = []
        for row in range(len(passes)):
            with borrowed_randomness(passes.seed, passes.inputs.device):
                inputs = passes.inputs[row : row + 1].clone().requires_grad_()
                results.append(self.explain(_Scored(passes, row), inputs, needs))
            if not isinstance(results[-1], Tensor):
                raise ArgumentError(f"{self.name} must return a tensor, not a {type(results[-1]).__name__}.")
            results[-1] = widened(results[-1].detach())
        return self.present(passes, needs, torch.cat(results))

    def explain(self, score: nn.Module, inputs: Tensor, needs: Needs) -> Tensor:
        """The raw values for one sample."""
        raise NotImplementedError

    def present(self, passes: Passes, needs: Needs, values: Tensor) -> Attribution:
        """Makes an `Attribution` of the raw values of all samples."""
        if values.shape == passes.inputs.shape:
            return passes.heatmaps.signed(values)
        if values.ndim != len(passes.layout.grid(passes.inputs)) + 1 or len(values) != len(passes):
            raise ArgumentError(
                f"{self.name} returned shape {tuple(values.shape[1:])} for a sample. Return values shaped like the "
                f"input, {tuple(passes.inputs.shape[1:])}, or a map over its grid, each with a batch axis."
            )
        stretched = passes.heatmaps.on_input_grid(values)
        return Attribution(values, stretched.abs(), stretched)


class _Scored(nn.Module):
    """A module that scores any number of versions of one sample. It holds `model` so that Captum can set hooks."""

    def __init__(self, passes: Passes, row: int) -> None:
        super().__init__()
        self.model, self.passes, self.row = passes.call.module, passes, row

    def forward(self, inputs: Tensor) -> Tensor:
        return self.passes.scores_of(inputs, [self.row] * len(inputs))


class FunctionMethod(OneAtATime):
    """A function `(score, inputs)` as a method. It returns values shaped like `inputs`, or a map `(batch, *grid)`.

    `inputs` is a batch of one sample, and `score` gives the differentiable score of any batch of versions of it.
    """

    def __init__(self, function: Callable[[Score, Tensor], Tensor], *, name: str | None = None) -> None:
        own_name = getattr(function, "__name__", type(function).__name__).strip("<>")
        super().__init__(name=own_name if name is None else name)
        self.function = function

    def explain(self, score: nn.Module, inputs: Tensor, needs: Needs) -> Tensor:
        return self.function(score, inputs)


class Captum(OneAtATime):
    """A class from `captum.attr` as a method. `options` go to its `attribute`, and layer classes take `layer`."""

    def __init__(self, attribution: type, layer: str | None = None, *, name: str | None = None, **options: Any) -> None:
        if not isinstance(attribution, type) or not hasattr(attribution, "attribute"):
            raise ArgumentError(f"Captum takes a class such as `captum.attr.FeatureAblation`, not {attribution!r}.")
        super().__init__(
            name="captum" + re.sub("([A-Z]+)", r"_\1", attribution.__name__).lower() if name is None else name
        )
        self.attribution, self.layer, self.options = attribution, layer, options
        self._takes_layer = "layer" in inspect.signature(attribution).parameters
        if layer is not None and not self._takes_layer:
            raise ArgumentError(f"{attribution.__name__} takes no `layer`.")

    def check(self, module: nn.Module) -> None:
        if self.layer is not None:
            find_module(module, self.layer)

    def needs(self, traced: TracedModel) -> Needs:
        return Needs(layer=traced.layer(self.layer)) if self._takes_layer else Needs()

    def explain(self, score: nn.Module, inputs: Tensor, needs: Needs) -> Tensor:
        layers = [] if needs.layer is None else [score.get_submodule(f"model.{needs.layer.path}")]
        options = trees.map_tensors(self.options, lambda tensor: tensor.to(inputs.device, copy=True))
        values: Tensor = self.attribution(score, *layers).attribute(inputs, **options)
        return values

    def present(self, passes: Passes, needs: Needs, values: Tensor) -> Attribution:
        if needs.layer is None or values.shape == passes.inputs.shape:
            return super().present(passes, needs, values)
        found = super().present(passes, needs, needs.layer.arrangement.feature_maps(values).sum(1))
        return replace(found, layer=needs.layer.name)
