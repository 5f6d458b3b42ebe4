"""Methods that change the rules of the backward pass."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.messages import NotApplicableError, require_size, unknown
from probelight.core.rows import widened
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.execution.rules.deeplift import multipliers
from probelight.execution.rules.guided import PositiveGradients
from probelight.execution.rules.lrp import RULES, LrpRules, Sharing
from probelight.execution.rules.rewriting import Rewriter
from probelight.execution.sampling import completeness_error, gap
from probelight.isolation.patches import without_tf32
from probelight.methods.base import Method
from probelight.methods.cam import GradCAM
from probelight.methods.paths import BaselineMethod


class DeepLIFT(BaselineMethod):
    """Distributes the change in the score from a baseline, by the rescale rule (Shrikumar et al., arXiv 1704.02685).

    The default baseline is zeros. With several, the result is the mean.
    """

    default_name = "deeplift"

    def needs(self, traced: TracedModel) -> Needs:
        traced.require_gradient()
        one_baseline = not self.real_baselines if self.baselines is None else len(self.baselines) == 1
        return Needs(own_pass=one_baseline and traced.plan.objective.linear_in_logits)

    @without_tf32()
    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        baselines, values = self.baselines_in(passes), widened(torch.zeros_like(passes.inputs))
        for rows, draws, slopes in multipliers(passes, baselines, needs.own_pass):
            values[rows] += ((passes.inputs[rows] - baselines[draws, None]) * slopes).sum(0) / len(baselines)
        return passes.heatmaps.signed(values, completeness_error=completeness_error(passes, values, baselines))


class DeepSHAP(DeepLIFT):
    """DeepLIFT averaged over real background samples (Lundberg and Lee, arXiv 1705.07874)."""

    default_name = "deep_shap"
    real_baselines = True


class RuleMethod(Method):
    """A method that makes one pass over the unchanged samples, with its own backward rules."""

    def needs(self, traced: TracedModel) -> Needs:
        traced.require_gradient()
        return Needs(own_pass=True)


class LRP(RuleMethod):
    """Layer-wise relevance propagation (Bach et al., 2015). Relevance sums to the score, less what biases absorb.

    `rule` is "epsilon", "zplus", "gamma", or "composite": gamma for convolutions and epsilon for dense layers.
    """

    default_name = "lrp"

    def __init__(
        self, rule: str = "composite", epsilon: float = 1e-6, gamma: float = 0.25, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if rule not in RULES:
            raise unknown("LRP `rule`", str(rule), RULES)
        self.sharing = Sharing(rule, require_size("epsilon", epsilon), require_size("gamma", gamma))

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        def check(rules: Rewriter, scores: Tensor) -> None:
            rules.require_rules(scores, '"deeplift", which has rules for products, softmax and norms')

        values = passes.inputs * _gradient_under(passes, lambda: LrpRules(self.sharing), check, memory=2)
        return passes.heatmaps.signed(values, completeness_error=gap(values, passes.shared.score))


class GuidedBackprop(RuleMethod):
    """Only positive gradients go back, and only through active units (Springenberg et al., arXiv 1412.6806)."""

    default_name = "guided_backprop"

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        return passes.heatmaps.unsigned(_positive_gradient(passes, self.name, times_slope=True))


class Deconvnet(RuleMethod):
    """Only positive gradients go back, through active and inactive units (Zeiler and Fergus, arXiv 1311.2901)."""

    default_name = "deconvnet"

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        return passes.heatmaps.unsigned(_positive_gradient(passes, self.name, times_slope=False))


class GuidedGradCAM(GradCAM):
    """Guided backpropagation times the enlarged Grad-CAM (Selvaraju et al., arXiv 1610.02391)."""

    default_name = "guided_gradcam"

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        cam = super().attribute(passes, needs)
        guided = _positive_gradient(passes, self.name, times_slope=True)
        return replace(
            passes.heatmaps.unsigned(guided * passes.layout.like_input(cam.heatmap[:, None])), layer=cam.layer
        )


@without_tf32()
def _gradient_under(
    passes: Passes, new_rules: Callable[[], Rewriter], check: Callable[..., None], memory: int = 1
) -> Tensor:
    """The input's gradient under changed backward rules. `check(rules, scores)` may refuse each chunk's pass."""
    gradients = []
    for _, inputs, scores, rules in passes.own_pass(lambda _: new_rules(), memory):
        check(rules, scores)
        gradients += passes.runner.backward(scores, [inputs])
    return torch.cat(gradients)


def _positive_gradient(passes: Passes, name: str, times_slope: bool) -> Tensor:
    def check(rules: PositiveGradients, scores: Tensor) -> None:
        others = ", ".join(found for found in rules.without_rule(scores) if "MaxPool" not in found)
        if not rules.rectifiers:
            raise NotApplicableError(
                f"It finds no ReLU or like activation (TorchScript hides them), and has no rule for: "
                f'{others or "anything else"}. It would give the plain gradient; use "saliency" for that.'
            )
        if others:
            passes.messages.inform(f"{name} has no rule for {others}: these pass their plain gradient back.")

    return _gradient_under(passes, lambda: PositiveGradients(times_slope), check)
