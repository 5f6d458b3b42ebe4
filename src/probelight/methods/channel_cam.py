"""Class activation maps that weigh each channel by a forward pass of its own."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.execution.replay import Replay, finished_by
from probelight.inspection.layers.choice import Layer
from probelight.isolation.patches import without_tf32
from probelight.methods.cam import LayerMethod, layer_map


class ChannelMethod(LayerMethod):
    """A weighted sum of a layer's feature maps, with weights from forward passes alone.

    There is a feature map for each channel, or for each channel and frame if the model folds frames into its batch.
    """

    uses_gradient = False

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        assert needs.layer is not None
        activation = passes.shared.layers[needs.layer].activation
        frames = needs.layer.arrangement.frames
        maps = activation.flatten(1, 2) if frames else activation
        weighted = self.weigh(passes, needs, maps).T[..., None] * maps.flatten(2)
        return layer_map(passes, needs.layer, weighted.reshape(*activation.shape[:2], -1).sum(1))

    def weigh(self, passes: Passes, needs: Needs, activation: Tensor) -> Tensor:
        """The weights `(maps, batch)` of feature maps `(batch, maps, *grid)`. A channel's frames are adjacent."""
        raise NotImplementedError


class ScoreCAM(ChannelMethod):
    """Weighs each channel by the score of the input masked with it (Wang et al., arXiv 1910.01279).

    As in pytorch-grad-cam, a channel is upsampled with aligned corners and then scaled to 0..1.
    """

    default_name = "scorecam"

    def weigh(self, passes: Passes, needs: Needs, activation: Tensor) -> Tensor:
        assert needs.layer is not None
        frames = needs.layer.arrangement.frames

        def seen_through(rows: slice, channels: slice) -> Tensor:
            maps = activation[rows, channels].transpose(0, 1)
            heatmaps = replace(passes.heatmaps, grid=passes.heatmaps.grid[bool(frames) :])
            masks = _from_0_to_1(heatmaps.on_input_grid(maps.flatten(0, 1), align_corners=True))
            if frames:  # a frame's mask hides all other frames
                frame = torch.arange(channels.start, channels.stop, device=masks.device) % frames
                shown = F.one_hot(frame.repeat_interleave(maps.shape[1]), frames)
                masks = masks[:, None] * shown[..., None, None]
            masks = passes.layout.like_input(masks[:, None])
            return passes.inputs[rows] * torch.unflatten(masks, 0, (channels.stop - channels.start, -1))

        return passes.all_scores(activation.shape[1], seen_through).softmax(0)


def _from_0_to_1(maps: Tensor) -> Tensor:
    """Scales each map to 0..1. A map that is constant, up to the rounding of its upsampling, becomes zero."""
    axes = tuple(range(1, maps.ndim))
    low, high = maps.amin(axes, keepdim=True), maps.amax(axes, keepdim=True)
    constant = high - low <= 8 * torch.finfo(maps.dtype).eps * high.abs()
    return torch.where(constant, 0, (maps - low) / (high - low))


class AblationCAM(ChannelMethod):
    """Weighs each channel by the relative drop in the score without it (Desai and Ramaswamy, 2020).

    The drop is divided by the absolute score, so that a negative score does not invert the map.
    """

    default_name = "ablationcam"

    def needs(self, traced: TracedModel) -> Needs:
        layer = traced.layer(self.layer)
        return Needs(layer=layer, layer_gradient=False, own=finished_by(traced.trace, layer))

    @torch.no_grad()
    @without_tf32()  # as the shared pass, or the same rounding would go into every channel's weight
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
    """A copy of the layer's output in which each draw of the chunk has one of these feature maps set to zero."""
    output = output.clone()
    by_draw = layer.arrangement.feature_maps(output).unflatten(0, (channels.stop - channels.start, -1))
    if frames := layer.arrangement.frames:
        maps = torch.arange(channels.start, channels.stop, device=output.device)
        by_draw[maps - channels.start, :, maps // frames, maps % frames] = 0
    else:
        by_draw[:, :, channels].diagonal(dim1=0, dim2=2).zero_()
    return output
