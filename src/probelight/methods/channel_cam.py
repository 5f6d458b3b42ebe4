"""Class activation maps that weigh each channel by a forward pass of its own."""

import torch
from torch import Tensor

from probelight.engine.attribution import Attribution
from probelight.engine.layers import Layer
from probelight.engine.passes import Passes
from probelight.engine.plan import Needs
from probelight.methods.cam import LayerMethod, layer_map


class ChannelMethod(LayerMethod):
    uses_gradient = False

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        assert needs.layer is not None
        activation = passes.shared.layers[needs.layer].activation
        weights = self.weigh(passes, needs.layer, activation)
        return layer_map(passes, needs.layer, (weights.T[..., None] * activation.flatten(2)).sum(1))

    def weigh(self, passes: Passes, layer: Layer, activation: Tensor) -> Tensor:
        """`(channels, batch)`"""
        raise NotImplementedError


class ScoreCAM(ChannelMethod):
    """Weighs a channel by the score of the input seen through it (Wang et al., arXiv 1910.01279).

    As in pytorch-grad-cam, a channel is enlarged with aligned corners and then scaled to 0..1.
    """

    default_name = "scorecam"

    def weigh(self, passes: Passes, layer: Layer, activation: Tensor) -> Tensor:
        def seen_through(rows: slice, channels: slice) -> Tensor:
            masks = passes.on_input_grid(activation[rows, channels].transpose(0, 1).flatten(0, 1), align_corners=True)
            axes = tuple(range(1, masks.ndim))
            masks = masks - masks.amin(axes, keepdim=True)
            masks = passes.layout.like_input((masks / (masks.amax(axes, keepdim=True) + 1e-8))[:, None])
            return passes.inputs[rows] * torch.unflatten(masks, 0, (channels.stop - channels.start, -1))

        return passes.all_scores(activation.shape[1], seen_through).softmax(0)


class AblationCAM(ChannelMethod):
    """Weighs a channel by the share of the score that is lost without it (Desai and Ramaswamy, 2020).

    The share is of the score's size, so a negative score does not turn the map over.
    """

    default_name = "ablationcam"

    @torch.no_grad()
    def weigh(self, passes: Passes, layer: Layer, activation: Tensor) -> Tensor:
        score = passes.shared.score
        ablated = score.new_empty(activation.shape[1], len(score))
        for rows, channels in passes.blocks(activation.shape[1]):
            dropped = torch.arange(channels.start, channels.stop, device=score.device).repeat_interleave(
                len(score[rows])
            )

            def ablate(output: Tensor, dropped: Tensor = dropped) -> Tensor:
                output = output.clone()
                layer.arrangement.feature_maps(output)[torch.arange(len(dropped), device=dropped.device), dropped] = 0
                return output

            with passes.hook(layer, ablate):
                ablated[channels, rows] = passes.scores(passes.repeated(rows, channels), rows)
        return torch.where(score == ablated, 0, (score - ablated) / score.abs())
