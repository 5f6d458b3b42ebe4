"""Class activation maps that come from the shared pass."""

from torch import Tensor, nn

from probelight.engine.attribution import Attribution
from probelight.engine.passes import Passes
from probelight.engine.plan import Needs, Survey
from probelight.messages import ArgumentError
from probelight.methods.base import Method


class LayerMethod(Method):
    """A map on the grid of one layer: the one named, or else the last whose positions all still reach the score."""

    def __init__(self, layer: str | nn.Module | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(layer, str | nn.Module | None):
            raise ArgumentError(f"`layer` must be one layer's name, not {layer!r}. For several, use the method twice.")
        self.layer = layer

    def needs(self, survey: Survey) -> Needs:
        return Needs(layer=survey.layer(self.layer))

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        assert needs.layer is not None
        found = passes.shared.layers[needs.layer]
        flat = self.combine(found.activation.flatten(2), found.gradient.flatten(2))
        values = flat.relu().unflatten(1, found.activation.shape[2:])
        return Attribution(values, passes.on_input_grid(values), layer=needs.layer.name)

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        """From two `(batch, channels, positions)` to the map before its ReLU."""
        raise NotImplementedError


class GradCAM(LayerMethod):
    """Each channel, weighted by its mean gradient (Selvaraju et al., arXiv 1610.02391)."""

    default_name = "gradcam"

    def combine(self, activation: Tensor, gradient: Tensor) -> Tensor:
        return (gradient.mean(2, keepdim=True) * activation).sum(1)

    def doubt(self, survey: Survey) -> str | None:
        operations = {operation.name for operation in survey.trace.recorder.operations}
        if survey.plan.layout.kind == "text" and not operations & {"conv1d", "conv2d"}:
            return "In a text model without convolutions, its mean gradient points at the class token and not at words."
        return None
