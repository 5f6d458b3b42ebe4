"""All that is known about one probe between runs."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from probelight.data.probe import Probe
from probelight.data.source import Source
from probelight.monitor.observing import StepCheck
from probelight.output.timelines import Timelines


@dataclass
class ProbeState:
    """One probe's state. `prefix` starts its logged keys, and `name` is the user's, where there are several probes."""

    prefix: str = "xai"
    name: str = ""
    probe: Probe = field(default_factory=Probe)

    # For one fit, validation or test.
    source: Source | None = None
    check: StepCheck | None = None  # of the latest real step, until the run that it is for

    # For as long as the model stays the same.
    structure: list[tuple[str, type]] = field(default_factory=list)
    outline: tuple[Any, ...] | None = None  # of the step
    plan: Any = None  # the analysis's own

    # For as long as the samples stay the same.
    fingerprint: str | None = None
    previous: dict[str, Tensor] = field(default_factory=dict)  # what the next run is compared with
    timelines: Timelines = field(default_factory=Timelines)

    @property
    def label(self) -> str:
        """Names the probe in a message."""
        return f" for {self.name!r}" if self.name else ""

    def follow_model(self, model: nn.Module) -> None:
        """Notices swapped layers, as in quantisation and growing models."""
        structure = [(name, type(part)) for name, part in model.named_modules()]
        if structure != self.structure:
            self.structure, self.plan = structure, None

    def follow_step(self, outline: tuple[Any, ...] | None) -> None:
        """Notices a step that computes other scores than at the last run."""
        if outline != self.outline:
            self.outline, self.plan = outline, None

    def follow_samples(self, fingerprint: str) -> bool:
        """Notices other samples than the last run's, and says whether it did."""
        changed = self.fingerprint not in (None, fingerprint)
        if changed:
            self.forget_samples()
        self.fingerprint = fingerprint
        return changed

    def forget_model(self) -> None:
        self.check = self.plan = self.outline = None

    def forget_samples(self) -> None:
        self.fingerprint, self.previous, self.timelines, self.plan = None, {}, Timelines(), None
