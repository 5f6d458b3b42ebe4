"""What every method has in common."""

from typing import ClassVar

from torch import Tensor, nn

from probelight.core.attribution import Attribution
from probelight.core.config import checked_name
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel


class Method:
    """A method says what it needs of the shared pass, and then gives its formula."""

    default_name: ClassVar[str]

    def __init__(self, *, name: str | None = None) -> None:
        self.name = checked_name("A method's name", self.default_name if name is None else name)

    @property
    def uses_background(self) -> bool:
        """Whether the callback should take real samples for it to compare with."""
        return False

    def check(self, module: nn.Module) -> None:
        """Raises for an argument that the model alone, without any data, shows to be wrong."""

    def needs(self, traced: TracedModel) -> Needs:
        """Raises `NotApplicableError` if the method cannot be right for this model."""
        traced.require_gradient()
        return Needs()

    def doubt(self, traced: TracedModel) -> str | None:
        """Why the method, though it runs, misleads on this model. A default method is then left out."""
        return None

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        raise NotImplementedError

    def again(self, passes: Passes, needs: Needs, samples: list[int], inputs: Tensor) -> Attribution:
        """The maps of changed versions of `samples`, for the same classes."""
        variant = passes.variant(needs, samples, inputs)
        return variant.heatmaps.completed(self.attribute(variant, needs), variant.shared.outcome)
