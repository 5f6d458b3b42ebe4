"""The base class of views, and the data that they get."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from probelight.core.libraries import extra
from probelight.core.messages import NotApplicableError, ProbelightError
from probelight.core.outcome import NO_LABEL
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.panels import Panel
from probelight.core.results.results import Results
from probelight.core.rows import on_host
from probelight.execution.features import Features
from probelight.execution.passes import Passes
from probelight.execution.plan import TracedModel
from probelight.inspection.layers.choice import Layer


@dataclass(frozen=True)
class Snapshot:
    """The watched layers in one run, and the results to which a view adds."""

    passes: Passes
    features: dict[Layer, Features]  # from the input to the head
    annotated: AnnotatedSamples  # its inputs are on the device, as are the features
    results: Results
    previous: dict[str, Tensor]  # what views keep for the next run on the same samples

    def log(self, key: str, value: float | Tensor | str | Panel) -> None:
        """Adds a picture, a text or a scalar to the results. NaN is dropped."""
        if isinstance(value, Panel):
            self.results.panels[key] = on_host(value)
        elif isinstance(value, str):
            self.results.texts[key] = value
        elif not math.isnan(value):
            self.results.scalars[key] = float(value)

    def classes(self) -> tuple[Tensor, Tensor]:
        """The rows of the labelled samples, and their classes."""
        label = self.annotated.outcome.label
        if label is None or label.is_floating_point():
            raise NotApplicableError("It needs class labels, and the batch has none. Name them with `label=`.")
        return (label != NO_LABEL).nonzero()[:, 0], label[label != NO_LABEL]


class View:
    """One way to look at the layers. It raises `NotApplicableError` where it does not fit the model."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]] = ("image", "volume", "signal", "text", "table")
    fewest_samples: ClassVar[int] = 1

    def prepare(self, traced: TracedModel) -> None:
        """Checks that the view fits the model, and looks up what it needs there."""
        if traced.plan.layout.kind not in self.kinds:
            raise NotApplicableError(f"It is for {' or '.join(self.kinds)} data.")

    def show(self, snapshot: Snapshot) -> None:
        """Computes the view and logs it to `snapshot`."""
        raise NotImplementedError


class TooFewSamplesError(ProbelightError):
    """A view has too few samples for a meaningful result."""

    def __init__(self, needed: int, present: int, what: str = "samples") -> None:
        super().__init__(f"It needs {needed} {what} to mean anything, and has {present}. Give it more.")


def scikit_learn(part: str) -> Any:
    """Imports a submodule of scikit-learn, which is optional."""
    return extra(f"sklearn.{part}", "scikit-learn", "It", NotApplicableError)
