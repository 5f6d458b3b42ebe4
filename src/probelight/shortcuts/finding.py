"""What the detector reports."""

from dataclasses import dataclass, field, fields
from typing import Any

from PIL import Image

from probelight.core.messages import ProbelightError
from probelight.shortcuts.cues.cue import Description
from probelight.shortcuts.remedy import Remedy

_CUE_OF_PLACE = {"box": "region", "column": "column", "ids": "token", "outside": "outside"}


@dataclass(frozen=True)
class Finding:
    """A cue that the predictions were shown to depend on."""

    epoch: int
    step: int
    region: str
    """The cue, in words."""
    where: dict[str, Any]
    """`box` (start and stop on each axis), `column` and `name`, `tokens` and `ids`, or `outside`. Else it is empty."""
    effect: float
    """The fraction of the class's probability that the swap moves, beyond what the controls do."""
    uncertainty: float
    """Half the width of the effect's 99% interval."""
    samples: int
    picture: Image.Image | None = field(default=None, repr=False, compare=False)
    """The evidence. Checkpoints hold no samples, so a finding from before a resume has none."""
    cue: str = "region"
    """"region", "patch", "colour", "texture", "frame", "column", "token", "outside", or an intervention's name."""
    label: int | None = None
    """The class that the cue stands for, where there is one."""
    carriers: list[int] = field(default_factory=list, repr=False)
    """The indices in the validation set of the samples that show it most. Empty where those cannot be known."""
    account: str = field(default="", repr=False)
    """In words: who has the cue, and what happens without it."""
    cure: Remedy | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        declared = "`expected=`" if self.where else f'`allow="{self.cue}"`'
        return (
            f"Epoch {self.epoch}: predictions depend on {self.region}. {self.account}{' ' * bool(self.account)}"
            f"The swap moves {self.effect:.0%} ± {self.uncertainty:.1%} of the probability, beyond the controls "
            f"({self.samples} samples, 99% interval). Look at the finding's `picture` and `carriers`. If the cue is an "
            f"artefact, mend the data or train with its `remedy()`. If the model should use it, pass {declared}."
        )

    def remedy(self) -> Remedy:
        """An augmentation for training that unties the cue from the class: a function (batch of inputs) -> inputs."""
        if self.cure is not None:
            return self.cure
        if self.cue == "outside":
            raise ProbelightError(
                "What lies outside differs from sample to sample, so the inputs alone give no remedy. In training, "
                "take it from another sample by your masks: `torch.where(masks, inputs, inputs.roll(1, 0))`."
            )
        raise ProbelightError(
            "This finding comes from a checkpoint, which holds no remedy, because one may hold parts of samples. "
            "Validate once with the detector, and take the finding from its `findings` again."
        )

    def is_like(self, description: Description, label: int | None) -> bool:
        """Whether that is the same cue: one in the same place or, without a place, of the same kind and class."""
        if description.where:
            return description.overlaps(self.where)
        return description.cue == self.cue and (label == self.label or None in (label, self.label))

    def to_state(self) -> dict[str, Any]:
        """The plain values, for a checkpoint."""
        return {one.name: getattr(self, one.name) for one in fields(self) if one.compare}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Finding":
        """The first release saved no `cue`. Its findings all have a place, which tells."""
        cues = [cue for key, cue in _CUE_OF_PLACE.items() if key in state["where"]]
        return cls(**state) if "cue" in state else cls(**state, cue=cues[0])
