"""The base class of attribution methods."""

from typing import ClassVar

from torch import Tensor, nn

from probelight.core.attribution import Attribution
from probelight.core.config import checked_name
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel


class Method:
    """An attribution method. `needs` says what it takes from the shared pass, and `attribute` is its formula."""

    default_name: ClassVar[str]
    follows_class: ClassVar[bool] = True  # False where every class gets the same map

    def __init__(self, *, name: str | None = None) -> None:
        self.name = checked_name("A method's name", self.default_name if name is None else name)

    @property
    def uses_background(self) -> bool:
        """Whether the callback should load background samples for this method."""
        return False

    def check(self, module: nn.Module) -> None:
        """Raises `ArgumentError` for arguments that do not fit the model. It runs before there is any data."""

    def needs(self, traced: TracedModel) -> Needs:
        """What the method takes from the shared pass. Raises `NotApplicableError` if it does not fit the model."""
        traced.require_gradient()
        return Needs()

    def doubt(self, traced: TracedModel) -> str | None:
        """The reason why this method would mislead on this model, if any. A default method is then left out."""
        return None

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        """The maps of all samples in `passes`."""
        raise NotImplementedError

    def again(self, passes: Passes, needs: Needs, samples: list[int], inputs: Tensor) -> Attribution:
        """Runs the method on `inputs`, which are changed versions of `samples`, for the same classes."""
        variant = passes.variant(needs, samples, inputs)
        return variant.heatmaps.completed(self.attribute(variant, needs), variant.shared.outcome)
