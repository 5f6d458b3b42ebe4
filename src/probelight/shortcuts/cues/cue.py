"""What every kind of cue has, and the one form in which all of them see the inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from probelight.core.layout import Layout
from probelight.isolation.context import without_autocast

# (recipients, donors) -> the recipients with the donors' cue in the place of their own
Swap = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Sign:
    """Statistics that are blind to content, and are higher where a sample has the cue."""

    names: Sequence[str]  # of the variants, such as "a red cast"
    values: Tensor  # (samples, variants)
    parts: Tensor | None = None  # (samples, variants, parts): an artefact shows all over a sample, an object does not
    usual: float = math.inf  # the most that a sample without the cue has, where that is known
    are_directions: bool = False  # the variants are those of one quantity, and the furthest one names it


@dataclass(frozen=True)
class Sides:
    """A class's samples that show a sign, the strongest first, and the other classes' samples that do not."""

    label: int
    carriers: Tensor
    others: Tensor
    name: str  # of the sign's variant
    variant: int = 0


@dataclass(frozen=True)
class Description:
    """A cue for people and for programs, in the fields of a `Finding`."""

    cue: str
    region: str
    where: dict[str, Any]

    def overlaps(self, where: dict[str, Any]) -> bool:
        """Whether both name one place: boxes that overlap, a shared token or the same column."""
        if "box" in where and "box" in self.where:
            return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(where["box"], self.where["box"], strict=True))
        return bool(where) and (where == self.where or bool({*where.get("ids", [])} & {*self.where.get("ids", [])}))


class Cue:
    """A kind of shortcut. Its methods get samples `(batch, channels, *grid)`."""

    name: ClassVar[str]
    limit: ClassVar[float]  # the separation at which a sign gives a class away. Honest classes stay below it.
    everywhere: ClassVar[float] = 0.72  # the area under the ROC curve that a sign must reach in its weakest part
    has_opposite: ClassVar[bool] = True  # of two classes, the one without the cue shows an opposite sign
    moves_padding: ClassVar[bool] = False  # so masks and lengths among the other inputs must be the donor's

    def signs(self, samples: Tensor) -> list[Sign]:
        """The signs of some of the samples. Each sample's are its own, whatever the others."""
        raise NotImplementedError

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        """The swap that moves what sets the two sides apart."""
        raise NotImplementedError

    def describe(self, swap: Any, sides: Sides) -> Description:
        return Description(self.name, sides.name, {})


@dataclass(frozen=True)
class SampleForm:
    """Converts between inputs as the model gets them, and `(batch, channels, *grid)` in float32 or as token ids."""

    layout: Layout
    channels_are_rows: bool = False  # as the frequencies of a spectrogram are

    def standard(self, inputs: Tensor) -> Tensor:
        if self.layout.kind == "text":
            return inputs[:, None]
        samples = self.layout.channels_first(inputs).float()
        return samples[:, None] if self.channels_are_rows else samples

    def given(self, samples: Tensor, originals: Tensor) -> Tensor:
        """Changed samples in the form of their originals. A value that did not change keeps all its digits."""
        if self.layout.kind == "text":
            return samples[:, 0]
        inputs = self.layout.like_input(samples[:, 0] if self.channels_are_rows else samples)
        is_kept = inputs == originals.float()
        if self.layout.kind != "table":  # there NaN means missing, and here that it has spread from one value
            is_kept |= inputs.isnan()
        if not originals.is_floating_point():
            inputs = inputs.round().clamp(torch.iinfo(originals.dtype).min, torch.iinfo(originals.dtype).max)
        return originals.where(is_kept, inputs.to(originals.dtype))


@dataclass(frozen=True)
class InForm:
    """A cue's swap, for inputs as the model gets them."""

    form: SampleForm
    swap: Swap

    def __call__(self, recipients: Tensor, donors: Tensor) -> Tensor:
        with without_autocast(recipients.device):
            return self.form.given(self.swap(self.form.standard(recipients), self.form.standard(donors)), recipients)
