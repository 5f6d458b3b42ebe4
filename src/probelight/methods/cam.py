"""Class activation maps that come from the shared pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.messages import ArgumentError, NotApplicableError
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.inspection.graph import is_linear, node_of, operation_name, upstream
from probelight.inspection.layers.choice import Layer, find_module
from probelight.methods.base import Method


class LayerMethod(Method):
    """A class activation map on the grid of one layer.

    `layer` is a module or its name. The default is the last layer whose positions all reach the score.
    """

    uses_gradient = True

    def __init__(self, layer: str | nn.Module | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(layer, str | nn.Module | None):
            raise ArgumentError(f"`layer` must be one layer's name, not {layer!r}. For several, use the method twice.")
        self.layer = layer

    def check(self, module: nn.Module) -> None:
        if self.layer is not None:
            find_module(module, self.layer)

    def needs(self, traced: TracedModel) -> Needs:
        return Needs(layer=traced.layer(self.layer), layer_gradient=self.uses_gradient)

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        assert needs.layer is not None
        found = passes.shared.layers[needs.layer]
        by_frame = needs.layer.arrangement.by_frame
        return layer_map(passes, needs.layer, self.combine(by_frame(found.activation), by_frame(found.gradient)))

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        """The map `(batch, positions)` before its ReLU. Both arguments are `(batch, channels, positions)`.

        Each frame or tile that the model folds into its batch is a row of its own.
        """
        raise NotImplementedError


def layer_map(passes: Passes, layer: Layer, flat: Tensor) -> Attribution:
    """Turns a map `(batch, positions)` into an `Attribution`: applies the ReLU and upsamples it to the input."""
    values = flat.relu().reshape(len(passes), *passes.shared.layers[layer].activation.shape[2:])
    return Attribution(values, passes.heatmaps.on_input_grid(values), layer=layer.name)


def _quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, and 0 where `bottom` is. An epsilon instead would distort values of its own scale."""
    return torch.where(bottom == 0, 0, top / bottom)


class GradCAM(LayerMethod):
    """Each channel, weighted by its mean gradient (Selvaraju et al., arXiv 1610.02391)."""

    default_name = "gradcam"

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        return (gradient.mean(2, keepdim=True) * activation).sum(1)

    def doubt(self, traced: TracedModel) -> str | None:
        operations = {operation.name for operation in traced.trace.recorder.operations}
        if traced.plan.layout.kind == "text" and not operations & {"conv1d", "conv2d"}:
            return "In a text model without convolutions, its mean gradient points at the class token and not at words."
        return None


class CAM(LayerMethod):
    """Each channel, weighted by the classifier's weight for it (Zhou et al., arXiv 1512.04150)."""

    default_name = "cam"

    def needs(self, traced: TracedModel) -> Needs:
        layer = traced.layer(self.layer)
        edge = layer.output_in(traced.trace).edge
        head = upstream([node_of(traced.score)], without=[edge.node])
        obstacles = sorted({operation_name(node) for node in head if not is_linear(node)})
        (gradient,) = torch.autograd.grad(traced.score.sum(), [edge], retain_graph=True)
        gradient = layer.arrangement.by_frame(layer.arrangement.feature_maps(gradient))
        if not torch.allclose(gradient, gradient[..., :1], atol=0, rtol=1e-2, equal_nan=True):
            obstacles.append("weights that differ by position")
        if obstacles:
            raise NotApplicableError(
                f"It allows only a global average and linear layers after {layer.name}, and finds "
                f'{", ".join(obstacles)}. Use "gradcam", which extends it to any head.'
            )
        return Needs(layer=layer)

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        return (gradient.sum(2, keepdim=True) * activation).sum(1)  # the sum undoes the average pooling


class GradCAMPlusPlus(LayerMethod):
    """Grad-CAM with a weight for each positive gradient (Chattopadhay et al., arXiv 1710.11063)."""

    default_name = "gradcampp"

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        # The paper's alpha is g² / (2g² + sum(A) g³). With g² cancelled, small gradients need no epsilon.
        weighted = _quotient(gradient.relu(), 2 + activation.sum(2, keepdim=True) * gradient)
        return (weighted.sum(2, keepdim=True) * activation).sum(1)


class XGradCAM(LayerMethod):
    """Grad-CAM with the gradients averaged where the channel is active (Fu et al., arXiv 2008.02312)."""

    default_name = "xgradcam"

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        weights = _quotient((gradient * activation).sum(2, keepdim=True), activation.sum(2, keepdim=True))
        return (weights * activation).sum(1)


class HiResCAM(LayerMethod):
    """Activation times gradient, position by position (Draelos and Carin, arXiv 2011.08891)."""

    default_name = "hirescam"

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        return (gradient * activation).sum(1)


class LayerCAM(LayerMethod):
    """Activation times positive gradient, position by position (Jiang et al., 2021)."""

    default_name = "layercam"

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        return (gradient.relu() * activation).sum(1)


class EigenCAM(LayerMethod):
    """The first principal component of the activations (Muhammad and Yeasin, arXiv 2008.00299). It ignores the class.

    Its sign is the one that agrees with the total activation, so that maps do not flip between epochs.
    """

    default_name = "eigencam"
    uses_gradient = follows_class = False

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        centred = activation - activation.mean(2, keepdim=True)
        finite = centred.nan_to_num(0, 0, 0)
        if centred.shape[1] <= centred.shape[2]:  # decompose the smaller of the two Gram matrices
            direction = _first_eigenvector(finite @ finite.mT)
        else:
            direction = F.normalize(finite @ _first_eigenvector(finite.mT @ finite), eps=1e-30)
        component: Tensor = (direction * centred).sum(1)
        return torch.where((component * centred.sum(1)).sum(1, keepdim=True) < 0, -component, component)


def _first_eigenvector(symmetric: Tensor) -> Tensor:
    """The eigenvector of each matrix's largest eigenvalue, as a column. Apple's MPS has no `eigh`."""
    vectors: Tensor = torch.linalg.eigh(symmetric.cpu() if symmetric.is_mps else symmetric).eigenvectors
    return vectors[..., -1:].to(symmetric.device)
