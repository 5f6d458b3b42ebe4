"""Choosing the layer for a class activation map."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from probelight.core import trees
from probelight.core.layout import Layout
from probelight.core.messages import ArgumentError, NotApplicableError, unknown
from probelight.inspection import names
from probelight.inspection.graph import is_linear, node_of, operation_name, upstream
from probelight.inspection.layers.axes import AxisFlow
from probelight.inspection.layers.grids import Arrangement
from probelight.inspection.trace import TRACED, ModuleOutput, Trace, first_activation

_SQUASHES = {"Sigmoid", "Softmax", "LogSoftmax"}
_WEIGHTED = {"Convolution", "Addmm", "Mm", "Bmm", "Linear"}


@dataclass(frozen=True)
class Layer:
    """One call of a module, and how to read its output as feature maps."""

    path: str  # for `get_submodule`
    call: int  # which of the module's calls in a pass
    arrangement: Arrangement
    at_input: bool = False  # use the module's input instead of its output

    @property
    def name(self) -> str:
        return plain_name(self.path) + ".input" * self.at_input

    def output_in(self, trace: Trace) -> ModuleOutput:
        return next(x for x in trace.modules if (x.name, x.call) == (self.path, self.call))

    def edited(self, root: nn.Module, edit: Callable[[Tensor], Tensor]) -> RemovableHandle:
        """A context manager that passes the layer's output through `edit`, for one pass."""
        calls = count()

        def replace(output: Any) -> Any:
            found = first_activation(output)
            if next(calls) == self.call and found:
                return trees.substitute(output, {found[0]: edit(found[1])})
            return None

        module = root.get_submodule(self.path)
        if self.at_input:
            return module.register_forward_pre_hook(lambda _, args: replace(args))
        return module.register_forward_hook(lambda _, __, output: replace(output))


def plain_name(path: str) -> str:
    """A module's name without the level that `torch.compile` adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def find_module(root: nn.Module, layer: str | nn.Module) -> nn.Module:
    """The submodule with this name, or `layer` itself if it is one. Raises `ArgumentError` otherwise."""
    modules: dict[str, nn.Module] = {
        plain_name(path): module for path, module in root.named_modules(remove_duplicate=False) if path
    }
    if isinstance(layer, nn.Module):
        if layer not in modules.values():
            raise ArgumentError(f"`layer`, a {type(layer).__name__}, is not a part of this model. Pass a layer's name.")
        return layer
    if plain_name(layer) not in modules:
        raise unknown("layer", layer, modules)
    return modules[plain_name(layer)]


class LayerFinder:
    """Finds the layer for a map.

    A `dense` model predicts on a grid, and a `multiscale` one has a head for each scale.
    """

    def __init__(
        self, root: nn.Module, trace: Trace, layout: Layout, score: Tensor, dense: bool, multiscale: bool
    ) -> None:
        self.root, self.trace, self.layout, self.score = root, trace, layout, score
        self.dense, self.multiscale = dense, multiscale
        self.leading = upstream([node_of(score)])
        flow = AxisFlow(trace, layout)
        self.candidates = [
            (output, Layer(output.name, output.call, arrangement))
            for output in trace.modules
            if (arrangement := flow.arrangement(output))
        ]

    def named(self, layer: str | nn.Module) -> Layer:
        """The layer that the user asked for. If the module is called several times, its last call with a grid."""
        module = find_module(self.root, layer)
        name = repr(layer) if isinstance(layer, str) else type(layer).__name__
        own = [(output, found) for output, found in self.candidates if output.module is module]
        for output, found in reversed(own):
            if self.reaches_score(output, found):
                return found
        shapes = [output.shape[1:] for output in self.trace.modules if output.module is module]
        if own:
            reason = "its positions do not reach the score, as after the last block of a model with a class token"
        elif shapes:
            reason = f"its output, of shape {shapes[-1]} for a sample, has no grid that follows the input's positions"
        else:
            reason = "the input does not go through it, or it is TorchScript"
        raise NotApplicableError(f"Layer {name} gives no map: {reason}. Pass another `layer=`, or none.")

    @cached_property
    def automatic(self) -> Layer:
        """The default layer: the last one with a grid that carries all the evidence, or a dense model's encoder."""
        reaching = self._reaching_from_the_end()
        last = next(reaching, None)
        if last is None or self.layout.kind == "table":
            raise NotApplicableError(
                "No layer of this model keeps a grid of positions that reach the score. Use an input method such as "
                '"saliency" or "shap".'
            )
        if self.dense:
            return self._end_of_encoder([last, *reaching])
        cells, branches = math.prod(last[1].arrangement.grid), {}
        for output, layer in chain([last], reaching):
            if math.prod(layer.arrangement.grid) > 5 * cells:
                break  # too early in the model to be worth it
            bypass = upstream([node_of(self.score)], without=[output.edge.node])
            if node_of(self.trace.input) not in bypass or self._feeds_last_attention(output, layer):
                return layer
            branches[layer] = sum(other.edge.node in bypass for other, _ in self.candidates)
        return min(branches, key=branches.__getitem__)  # the end of the main branch: the fewest layers get around it

    def _reaching_from_the_end(self) -> Iterator[tuple[ModuleOutput, Layer]]:
        """The layers that reach the score, last first. Pooled and one-channel maps go last: their input says more."""
        candidates = [pair for pair in reversed(self.candidates) if pair[0].edge.node in self.leading]
        candidates.sort(key=lambda pair: "Pool" in operation_name(pair[0].edge.node) or _channels(*pair) == 1)
        return (pair for pair in candidates if self.dense or self.reaches_score(*pair))

    def reaches_score(self, output: ModuleOutput, layer: Layer) -> bool:
        """Whether the score depends on more than one or two of the layer's positions.

        It backpropagates NaN, which unlike a gradient also passes through zero weights, as in a new head.
        """
        if output.edge.node not in self.leading:
            return False
        if layer.arrangement.first_token is None and len(layer.arrangement.grid) > 1:
            return True
        marker = torch.full_like(self.score, torch.nan)
        (gradient,) = torch.autograd.grad(self.score, [output.edge], marker, retain_graph=True, allow_unused=True)
        if gradient is None:
            return False
        reached = layer.arrangement.feature_maps(gradient)[0].isnan().any(0)
        # A class token or the ends of an RNN's output are one or two positions.
        return int(reached.sum()) >= min(3, reached.numel())

    def _feeds_last_attention(self, output: ModuleOutput, layer: Layer) -> bool:
        """Whether this is the norm before the last attention of a model with a class token.

        That is the last layer whose patch tokens affect the score.
        """
        later = [pair for pair in self.candidates if pair[1].arrangement == layer.arrangement][-1]
        is_norm = names.is_norm_layer(output.module)
        return is_norm and layer.arrangement.channels_last and not self.reaches_score(*later)

    def _end_of_encoder(self, candidates: list[tuple[ModuleOutput, Layer]]) -> Layer:
        """The widest block of a dense model. It has the most abstract features; the last layer is the prediction."""
        # Nothing with weights follows the logits, though upsampling, a softmax or a wrapping module may.
        hidden = _feeding(node for node in self.leading if operation_name(node) in _WEIGHTED)
        candidates = [pair for pair in candidates if pair[0].edge.node in hidden]
        if not candidates:
            raise NotApplicableError(
                'The only layer with a grid is the prediction itself. Use an input method such as "saliency" or "shap".'
            )
        outputs = [x.shape[1] for x in trees.tensors(self.trace.output).values() if x.ndim == self.trace.input.ndim]

        def channels(pair: tuple[ModuleOutput, Layer]) -> int:
            width = _channels(*pair)
            # One channel for each class and no hidden activation: logits that are still to be fused or upsampled.
            node = pair[0].edge.node
            return 0 if width in outputs and (is_linear(node) or operation_name(node) in _SQUASHES) else width

        shared = self._before_every_head() if self.multiscale else self.leading
        source, widest = max(candidates, key=lambda pair: (pair[0].edge.node in shared, channels(pair), pair[0].alone))
        return next(  # the outermost block that ends in it, because the widest tensor may lie inside a branch
            layer
            for output, layer in candidates
            if f"{widest.path}.".startswith(f"{layer.path}.")
            and layer.arrangement.grid == widest.arrangement.grid
            and (output is source or (output.alone and channels((output, layer)) > 0))
            and source.edge.node in upstream([output.edge.node])
        )

    def _before_every_head(self) -> set[Node]:
        """The nodes that feed all of a detector's heads. A layer that one head skips gives empty maps for its boxes."""
        convolutions = {node for node in self.leading if operation_name(node) == "Convolution"}
        last = convolutions - _feeding(convolutions)
        return self.leading.intersection(*(upstream([node]) for node in last))


def _feeding(nodes: Iterable[Node]) -> set[Node]:
    """All nodes that the inputs of these were computed from."""
    return upstream(source for node in nodes for source, _ in node.next_functions)


def _channels(output: ModuleOutput, layer: Layer) -> int:
    return math.prod(output.shape) // TRACED // math.prod(layer.arrangement.grid)
