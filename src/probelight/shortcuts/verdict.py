"""The result of testing one cue."""

from dataclasses import dataclass

from torch import Tensor

from probelight.core.outcome import Outcome
from probelight.shortcuts.cues.cue import Description, Swap

QUIET = 0.1  # the score stays below this until there is a finding, and no threshold is lower


@dataclass(frozen=True)
class Evidence:
    """Examples to draw: each unchanged sample, followed by its version after the swap."""

    rows: list[int]
    changes: list[str]  # in words
    inputs: Tensor
    mask: Tensor | None
    outcome: Outcome


@dataclass(frozen=True)
class Tally:
    """What a finding says beyond its effect."""

    accuracy: float  # on the samples that were tested
    accuracy_without: float
    lured: float | None = None  # the share of other classes' samples that are taken for the class, given its cue
    carried: int | None = None  # by this many samples of the class
    of: int | None = None
    elsewhere: float | None = None  # the share of the other classes that has the cue


@dataclass(frozen=True)
class Verdict:
    """How much the model relies on a cue, and how far the data makes it suspect."""

    description: Description
    label: int | None
    carriers: Tensor  # rows, the strongest first
    effect: float  # the fraction of the class's probability that the swap moves, beyond the controls
    uncertainty: float  # half the width of its 99% interval
    samples: int
    threshold: float
    tally: Tally
    remedy: Swap | None
    suspicion: float = 1  # below 1, the data does not show that the cue is an artefact
    moves_padding: bool = False
    evidence: Evidence | None = None  # only where it alerts

    @property
    def alerts(self) -> bool:
        return self.suspicion >= 1 and self.effect - self.uncertainty >= self.threshold

    @property
    def score(self) -> float:
        """The effect of a finding. Short of one, it rises towards `QUIET` with the model's side and the data's."""
        shown = min(max(self.effect - self.uncertainty, 0) / self.threshold, 1)
        return self.effect if self.alerts else QUIET * shown * min(self.suspicion, 1) ** 2
