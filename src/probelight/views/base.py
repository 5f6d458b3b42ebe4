"""What a view of the layers is given, and where it puts what it finds."""

from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from probelight.engine.features import Features
from probelight.engine.layers import Layer
from probelight.engine.passes import Passes
from probelight.engine.plan import Survey
from probelight.engine.tasks import NO_LABEL
from probelight.libraries import extra
from probelight.messages import NotApplicableError, ProbelightError
from probelight.render.scene import Scene
from probelight.writers.record import Picture, Record


@dataclass(frozen=True)
class Snapshot:
    passes: Passes
    features: dict[Layer, Features]  # from the input to the head
    scene: Scene
    record: Record
    prefix: str

    def log(self, key: str, value: float | Tensor | str | Image.Image) -> None:
        key = f"{self.prefix}/{key}"
        if isinstance(value, Image.Image):
            self.record.pictures[key] = Picture(value)
        elif isinstance(value, str):
            self.record.texts[key] = value
        elif float(value) == float(value):  # not NaN
            self.record.scalars[key] = float(value)

    def classes(self) -> tuple[Tensor, Tensor]:
        """The samples that have a class as their label, and those classes."""
        label = self.scene.outcome.label
        if label is None or label.is_floating_point():
            raise NotApplicableError("It needs class labels, and the batch has none. Name them with `label=`.")
        return (label != NO_LABEL).nonzero()[:, 0], label[label != NO_LABEL]


class View:
    """Raises `NotApplicableError` where it does not fit the model."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]] = ("image", "volume", "signal", "text", "table")
    fewest_samples: ClassVar[int] = 1

    def prepare(self, survey: Survey) -> None:
        """Looks up what it needs in the model."""
        if survey.plan.layout.kind not in self.kinds:
            raise NotApplicableError(f"It is for {' or '.join(self.kinds)} data.")

    def show(self, snapshot: Snapshot) -> None:
        raise NotImplementedError

    def forget(self, prefix: str) -> None:
        """The samples of the snapshots with this prefix have changed. Validation and test each have their own."""


class TooFewSamplesError(ProbelightError):
    def __init__(self, needed: int, present: int, what: str = "samples") -> None:
        super().__init__(f"It needs {needed} {what} to mean anything, and has {present}. Give it more.")


def scikit_learn(part: str) -> Any:
    return extra(f"sklearn.{part}", "scikit-learn", "It", NotApplicableError)
