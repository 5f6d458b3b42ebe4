"""The rules of guided backpropagation and deconvnets: only positive gradients go back through an activation."""

from torch import Tensor

from probelight.execution.rules.rewriting import RECTIFIERS, Rewriter, Rule, only_input_is_live, redirected
from probelight.inspection.operations import Operation


class PositiveGradients(Rewriter):
    """Clips the gradient at each rectifier. `times_slope` also applies its derivative, as guided backprop does."""

    def __init__(self, times_slope: bool) -> None:
        super().__init__()
        self.times_slope = times_slope
        self.rectifiers = 0

    def rule_for(self, operation: Operation) -> Rule | None:
        return self._rectifier if operation.name in RECTIFIERS and only_input_is_live(operation) else None

    def _rectifier(self, operation: Operation) -> Tensor:
        self.rectifiers += 1
        if not self.times_slope:
            return redirected(operation.on(operation.input.detach()), operation.input, Tensor.relu)
        output: Tensor = self.accept(operation)
        output.register_hook(Tensor.relu)
        return output
