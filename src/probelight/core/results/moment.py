"""When a run takes place."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Moment:
    """The stage, epoch and logging step of a run."""

    stage: str  # "before" (training, or a resume), "fit", "validate" or "test"
    epoch: int
    step: int

    def __str__(self) -> str:
        if self.stage == "before":
            return f"Resumed at step {self.step}" if self.step else "Before training"
        if self.stage == "fit":
            return f"Epoch {self.epoch}, step {self.step}"
        return f"{'Test' if self.stage == 'test' else 'Validation'} at step {self.step}"

    @property
    def tick(self) -> str:
        """A label that is short enough for an axis of epochs."""
        if self.stage == "before":
            return "resume" if self.step else "start"
        return str(self.epoch) if self.stage == "fit" else self.stage
