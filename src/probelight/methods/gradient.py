"""Methods that need the input's gradient and nothing more."""

from probelight.core.attribution import Attribution
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.methods.base import Method


class Saliency(Method):
    """The gradient of the score (Simonyan et al., arXiv 1312.6034), drawn as its largest magnitude over channels."""

    default_name = "saliency"

    def needs(self, traced: TracedModel) -> Needs:
        traced.require_gradient()
        return Needs(input_gradient=True)

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        return passes.heatmaps.unsigned(
            passes.input_gradient, others=passes.of_sides(passes.shared.side_gradients, False)
        )


class InputXGradient(Saliency):
    """The input times the gradient of the score (Shrikumar et al., arXiv 1605.01713)."""

    default_name = "input_x_gradient"

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        gradients = passes.shared.side_gradients
        sides = {side.name: side.feed.read(passes.call) * gradients[side.name] for side in passes.plan.sides}
        return passes.heatmaps.signed(passes.inputs * passes.input_gradient, others=passes.of_sides(sides))
