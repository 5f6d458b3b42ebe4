"""Methods that read a transformer's attention weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from probelight.core.attribution import Attribution
from probelight.core.messages import ArgumentError, NotApplicableError, require_count
from probelight.core.rows import widened
from probelight.execution.attention import AttentionRecorder, by_head, calls_under_way, rows_read
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.inspection.graph import node_of, upstream
from probelight.inspection.layers.choice import find_module
from probelight.inspection.layers.grids import Arrangement, Grids
from probelight.inspection.trace import TRACED
from probelight.methods.base import Method


@dataclass(frozen=True)
class AttentionPass:
    """The attention weights of one chunk, from the first layer to the last."""

    layers: list[Tensor]  # each (batch, heads, queries, keys)
    gradients: list[Tensor]
    read: Tensor  # (batch, queries): the tokens that the score is read from
    chosen: list[int]  # the layers inside the module that was named


class AttentionMethod(Method):
    """A map of what the score's tokens attend to. Those are the class token, or all tokens that are pooled."""

    uses_gradient = follows_class = False
    layer: int | str | None = None

    def needs(self, traced: TracedModel) -> Needs:
        traced.require_gradient()
        return Needs(own_pass=True, own=Grids(traced.trace, traced.plan.layout))

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        named = find_module(passes.call.module, self.layer) if isinstance(self.layer, str) else None
        with calls_under_way(named) as running:
            chunks = passes.own_pass(lambda _: AttentionRecorder(running))
            found = (self._read(passes, rows, scores, recorder) for rows, _, scores, recorder in chunks)
            per_token = torch.cat(list(map(self.combine, found)))
        tokens: Arrangement | None = next(needs.own.arrangements((TRACED, per_token.shape[2], 1)), None)
        if tokens is None or not tokens.channels_last:
            raise NotApplicableError(
                f'Its {per_token.shape[2]} tokens do not lie on a grid over the input. Use "gradcam" or "saliency".'
            )
        return self.present(passes, tokens.feature_maps(per_token.mT))

    def combine(self, found: AttentionPass) -> Tensor:
        """Reduces the layers' weights to `(batch, heads or 1, tokens)`."""
        raise NotImplementedError

    def present(self, passes: Passes, maps: Tensor) -> Attribution:
        return Attribution(maps[:, 0], passes.heatmaps.on_input_grid(maps[:, 0]))

    def _read(self, passes: Passes, rows: slice, scores: Tensor, recorder: AttentionRecorder) -> AttentionPass:
        leading, samples = upstream([node_of(scores)]), len(scores)
        found = [weights for weights in recorder.found if weights.tensor.grad_fn in leading]
        if not found:
            raise NotApplicableError('No attention lies between its input and the score. Use "gradcam" or "saliency".')
        tensors = [weights.tensor for weights in found]
        read = rows_read(scores, tensors[-1], samples, None if passes.mask is None else passes.mask[rows])
        gradients = passes.runner.backward(scores, tensors) if self.uses_gradient else []
        # A layer that attends within windows has more than one matrix for a sample and head.
        layers = [
            widened(by_head(x.detach(), samples)) if x.ndim == 3 or x.shape[:-3] == (samples,) else x[:0]
            for x in tensors
        ]
        chosen = [place for place, weights in enumerate(found) if weights.inside]
        return AttentionPass(layers, [by_head(x, samples) for x in gradients], read.to(layers[-1]), chosen)


class Attention(AttentionMethod):
    """The weights of one layer. `values` is `(batch, heads, *token grid)`; the heatmap is their mean, or one `head`.

    `layer` is a number among the attention layers, or the name of a module that contains one.
    """

    default_name = "attention"

    def __init__(self, layer: int | str = -1, head: int | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(layer, int | str):
            raise ArgumentError(f"`layer` must be a number or a module's name, not {layer!r}.")
        self.layer = layer
        self.head = None if head is None else require_count("head", head, least=0)

    def check(self, module: nn.Module) -> None:
        if isinstance(self.layer, str):
            find_module(module, self.layer)

    def combine(self, found: AttentionPass) -> Tensor:
        place = self.layer if isinstance(self.layer, int) else next(reversed(found.chosen), None)
        if place is None or not -len(found.layers) <= place < len(found.layers):
            raise ArgumentError(f"`layer={self.layer!r}` is none of this model's {len(found.layers)} attention layers.")
        weights = found.layers[place]
        if not len(weights) or weights.shape[2] != found.read.shape[1]:
            raise NotApplicableError('That layer attends within windows or among other tokens. Use "gradcam".')
        return (found.read[:, None, None] @ weights)[:, :, 0]

    def present(self, passes: Passes, maps: Tensor) -> Attribution:
        if self.head is not None and self.head >= maps.shape[1]:
            raise ArgumentError(f"`head={self.head}` is out of range: the layer has {maps.shape[1]} heads, from 0.")
        return Attribution(
            maps, passes.heatmaps.on_input_grid(maps.mean(1) if self.head is None else maps[:, self.head])
        )


class AttentionRollout(AttentionMethod):
    """Attention, averaged with the identity and multiplied through the layers (Abnar and Zuidema, arXiv 2005.00928)."""

    default_name = "attention_rollout"

    def combine(self, found: AttentionPass) -> Tensor:
        flow = found.read[:, None]
        for weights in reversed(_among_the_same_tokens(found.layers)):
            flow = (flow + flow @ weights.mean(1)) / 2
        return flow


class AttentionRelevance(AttentionMethod):
    """Rollout of the attention that raises the score, weighted by its gradient (Chefer et al., arXiv 2103.15679)."""

    default_name = "attention_relevance"
    uses_gradient = follows_class = True

    def combine(self, found: AttentionPass) -> Tensor:
        start = found.read[:, None]
        gained = torch.zeros_like(start)  # leaves out the identity, which is the same for every input
        for weights, gradient in zip(_among_the_same_tokens(found.layers)[::-1], found.gradients[::-1], strict=True):
            gained = gained + (start + gained) @ (weights * gradient).relu().mean(1)
        return gained


def _among_the_same_tokens(layers: list[Tensor]) -> list[Tensor]:
    """Returns `layers` if they are square matrices of one size, and raises otherwise."""
    tokens = layers[-1].shape[-1]
    if any(not len(weights) or weights.shape[2:] != (tokens, tokens) for weights in layers):
        raise NotApplicableError(
            "Its layers attend within windows or among different tokens, so their weights cannot be chained. "
            'Use "attention" or "gradcam".'
        )
    return layers
