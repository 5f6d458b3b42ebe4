"""The length of a text or a signal, as its padding shows it."""

import torch
from torch import Tensor

from probelight.shortcuts.cues.cue import Cue, Sides, Sign, Swap


class Length(Cue):
    name = "frame"
    limit = 0.6
    moves_padding = True

    def signs(self, samples: Tensor) -> list[Sign]:
        start, stop = live_range(samples)
        length = (stop - start).float()[:, None] / samples.shape[-1]
        return [Sign(["a short length"], -length), Sign(["a great length"], length)]

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return swap_lengths


def live_range(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Where each sample starts and stops on the last axis. Padding is a run of equal steps at either end."""
    changes = (samples[..., 1:] != samples[..., :-1]).flatten(1, -2).any(1).int()
    changes = changes if changes.shape[1] else changes.new_ones(len(changes), 1)
    before, after = (runs + (runs > 0) for runs in (changes.argmax(1), changes.flip(1).argmax(1)))
    return before.clamp(max=samples.shape[-1] - 1), (samples.shape[-1] - after).maximum(before + 1)


def is_live(samples: Tensor) -> Tensor:
    """A mask of the steps that are not padding."""
    start, stop = (x.view(-1, *[1] * (samples.ndim - 1)) for x in live_range(samples))
    steps = torch.arange(samples.shape[-1], device=samples.device)
    return (steps >= start) & (steps < stop)


def swap_lengths(recipients: Tensor, donors: Tensor) -> Tensor:
    """Cuts or repeats each recipient to fill its donor's range. Its first and last steps, such as [SEP], stay so."""
    (own_start, own_stop), (start, stop) = ((x[:, None] for x in live_range(one)) for one in (recipients, donors))
    steps = torch.arange(recipients.shape[-1], device=recipients.device)
    source = own_start + 1 + (steps - start - 1) % (own_stop - own_start - 2).clamp(min=1)
    source = torch.where(steps == start, own_start, source).where(steps != stop - 1, own_stop - 1)
    shape = (len(recipients), *[1] * (recipients.ndim - 2), -1)
    filled = recipients.gather(-1, source.clamp(max=len(steps) - 1).view(shape).expand_as(recipients))
    return filled.where(((steps >= start) & (steps < stop)).view(shape), donors)
