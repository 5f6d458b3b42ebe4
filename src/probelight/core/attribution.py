"""The result of one method on one batch."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from probelight.core.layout import Kind
from probelight.core.rows import Rows


@dataclass(frozen=True)
class Settings:
    """How the model was read for some maps, so that a statistic can read it the same way later."""

    output: str | int | None = None
    task: str | None = None
    kind: Kind | None = None
    seed: int = 0
    target_function: bool = False  # the score came from a function, which cannot be stored


@dataclass(frozen=True)
class Attribution(Rows):
    """One method's maps of a batch. Every tensor has a row for each sample."""

    values: Tensor
    """Raw and unnormalised: signed and shaped like the input, or for a CAM `(batch, *layer grid)`."""
    heatmap: Tensor
    """`(batch, *input grid)`, not negative. Statistics measure this."""
    signed_heatmap: Tensor | None = None
    """For methods whose sign means for or against: `values` summed over channels. `heatmap` is its magnitude."""
    target: Tensor | None = None
    """The class explained."""
    index: Tensor | None = None
    """Each sample's place in its data set."""
    label: Tensor | None = None
    prediction: Tensor | None = None
    confidence: Tensor | None = None
    """The probability of the prediction."""
    layer: str | None = None
    mask: Tensor | None = None
    """Like `heatmap`, and False on padding: after a short text, or around the smaller of several images."""
    completeness_error: Tensor | None = None
    """How far the sum of `values` is from the change in the score, relative to that change."""
    sampling_error: Tensor | None = None
    """The estimated distance of `values` from those of an unlimited budget, relative to their norm."""
    r_squared: Tensor | None = None
    """The fraction of the score's variance that LIME's linear proxy explains."""
    measures: dict[str, Tensor] = field(default_factory=dict)
    """What the statistics of a callback's `metrics=` measured on the model, such as "deletion" and its curve."""
    input: str | None = None
    """The name of the explained input, as `input=` takes it. None if it has no name."""
    is_gradient: bool = False
    """Whether `values` are slopes, as for saliency, and not contributions to the score."""
    settings: Settings | None = None
    others: "dict[str, Attribution]" = field(default_factory=dict, repr=False)
    """For a method's own use: its maps of the other inputs. Results hold them under keys such as "shap/meta"."""

    @classmethod
    def of_evidence(cls, evidence: Tensor, signed: bool) -> Self:
        """Heatmaps without the values that they came from."""
        return cls(evidence, evidence.abs(), evidence if signed else None)

    @property
    def evidence(self) -> Tensor:
        """The heatmap, with its sign where it has one."""
        return self.heatmap if self.signed_heatmap is None else self.signed_heatmap
