"""What every method has in common."""

import re
from typing import ClassVar

from torch import Tensor, nn

from probelight.engine.attribution import Attribution
from probelight.engine.passes import Passes
from probelight.engine.plan import Needs, Survey
from probelight.messages import ArgumentError

# These stand where a method's name does in the logged keys.
RESERVED_NAMES = {
    "overview",
    "seconds",
    "shortcut",
    "representation",
    "test",
    "about",
    "samples",
    "deletion",
    "insertion",
}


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

    def needs(self, survey: Survey) -> Needs:
        """Raises `NotApplicableError` if the method cannot be right for this model."""
        survey.require_gradient()
        return Needs()

    def doubt(self, survey: Survey) -> str | None:
        """Why the method, though it runs, misleads on this model. A default method is then left out."""
        return None

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        raise NotImplementedError

    def again(self, passes: Passes, needs: Needs, samples: list[int], inputs: Tensor) -> Attribution:
        """The maps of changed versions of `samples`, for the same classes."""
        variant = passes.variant(needs, samples, inputs)
        return variant.completed(self.attribute(variant, needs))


def checked_name(what: str, name: str) -> str:
    """Names become logged keys, and W&B makes file paths of those."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+ -]{0,49}", name):
        raise ArgumentError(f"{what} must be 1 to 50 letters, digits, spaces or `_.+-`, not {name!r}.")
    if name in RESERVED_NAMES:
        raise ArgumentError(f"{what} cannot be {name!r}, which is reserved for other logged keys. Choose another.")
    return name
