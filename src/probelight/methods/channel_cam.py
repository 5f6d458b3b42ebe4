"""Class activation maps that weigh each channel by a forward pass of its own."""

from functools import partial

import torch
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.execution.replay import Replay, finished_by
from probelight.inspection.layers import Layer
from probelight.methods.cam import LayerMethod, layer_map


class ChannelMethod(LayerMethod):
    """A weighted sum of a layer's channels, with weights from forward passes alone."""

    uses_gradient = False

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        assert needs.layer is not None
        activation = passes.shared.layers[needs.layer].activation
        weights = self.weigh(passes, needs, activation)
        return layer_map(passes, needs.layer, (weights.T[..., None] * activation.flatten(2)).sum(1))

    def weigh(self, passes: Passes, needs: Needs, activation: Tensor) -> Tensor:
        """The weight of each channel, as `(channels, batch)`."""
        raise NotImplementedError


class ScoreCAM(ChannelMethod):
    """Weighs each channel by the score of the input masked with it (Wang et al., arXiv 1910.01279).

    As in pytorch-grad-cam, a channel is upsampled with aligned corners and then scaled to 0..1.
    """

    default_name = "scorecam"

    def weigh(self, passes: Passes, needs: Needs, activation: Tensor) -> Tensor:
        def seen_through(rows: slice, channels: slice) -> Tensor:
            masks = passes.heatmaps.on_input_grid(
                activation[rows, channels].transpose(0, 1).flatten(0, 1), align_corners=True
            )
            axes = tuple(range(1, masks.ndim))
            masks = masks - masks.amin(axes, keepdim=True)
            masks = passes.layout.like_input((masks / (masks.amax(axes, keepdim=True) + 1e-8))[:, None])
            return passes.inputs[rows] * torch.unflatten(masks, 0, (channels.stop - channels.start, -1))

        return passes.all_scores(activation.shape[1], seen_through).softmax(0)


class AblationCAM(ChannelMethod):
    """Weighs each channel by the relative drop in the score without it (Desai and Ramaswamy, 2020).

    The drop is divided by the absolute score, so that a negative score does not invert the map.
    """

    default_name = "ablationcam"

    def needs(self, traced: TracedModel) -> Needs:
        layer = traced.layer(self.layer)
        return Needs(layer=layer, layer_gradient=False, own=finished_by(traced.trace, layer))

    @torch.no_grad()
    def weigh(self, passes: Passes, needs: Needs, activation: Tensor) -> Tensor:
        assert needs.layer is not None
        score, replay = passes.shared.score, Replay(passes, needs.own)
        ablated = score.new_empty(activation.shape[1], len(score))
        for rows, channels in passes.blocks(activation.shape[1]):
            inputs = passes.repeated(rows, channels)
            ablate = partial(_without, needs.layer, channels)
            with replay.for_inputs((rows, inputs.shape)), needs.layer.edited(passes.call.module, ablate):
                ablated[channels, rows] = passes.scores(inputs, rows)
        return torch.where(score == ablated, 0, (score - ablated) / score.abs())


def _without(layer: Layer, channels: slice, output: Tensor) -> Tensor:
    """A copy of the layer's output in which each draw of the chunk has one of `channels` set to zero."""
    output = output.clone()
    by_draw = layer.arrangement.feature_maps(output).unflatten(0, (channels.stop - channels.start, -1))
    by_draw[:, :, channels].diagonal(dim1=0, dim2=2).zero_()
    return output
