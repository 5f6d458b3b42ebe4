"""What the detector reports."""

from dataclasses import dataclass, field
from typing import Any

from PIL import Image


@dataclass(frozen=True)
class Finding:
    """A part of the input that the predictions were shown to depend on."""

    epoch: int
    step: int
    region: str
    """The part, in words."""
    where: dict[str, Any]
    """`box` (start and stop on each axis), `column` and `name`, `tokens` and `ids`, or `outside`."""
    effect: float
    """The fraction of the right class's probability that the swap takes away, beyond what the controls do."""
    uncertainty: float
    """Half the width of the effect's 99% interval."""
    samples: int
    picture: Image.Image | None = field(default=None, repr=False, compare=False)
    """The evidence. Checkpoints hold no samples, so a finding from before a resume has none."""

    def __str__(self) -> str:
        return (
            f"Epoch {self.epoch}: predictions depend on {self.region}. Taking it from a sample of another class "
            f"removes {self.effect:.0%} ± {self.uncertainty:.1%} of the right class's probability, beyond the controls "
            f"({self.samples} samples, 99% interval). This shows reliance, not guilt: look at the evidence, and if the "
            "model should use this, declare it with `expected=`."
        )

    def is_like(self, where: dict[str, Any]) -> bool:
        """Whether `where` is the same part: an overlapping box, a shared token or the same column."""
        if "box" in where and "box" in self.where:
            return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(where["box"], self.where["box"], strict=True))
        return where == self.where or bool(set(where.get("ids", [])) & set(self.where.get("ids", [])))
