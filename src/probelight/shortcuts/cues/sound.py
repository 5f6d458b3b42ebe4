"""What a recording adds to a signal: a gain, and a floor of noise, hum or tones under all that happens in it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.shortcuts.cues.cue import Cue, Sides, Sign, Swap
from probelight.shortcuts.cues.length import is_live, live_range

SHORTEST = 256  # steps, for a spectrum
LEAST_OFFSET = 0.1  # of a signal's size. A smaller one may be the signal's own.
FLOOR, CEILING, LOUD = 0.2, 0.5, 0.95  # quantiles of each frequency's level over time


class Gain(Cue):
    name = "colour"
    limit = 0.7

    def signs(self, samples: Tensor) -> list[Sign]:
        offset, size = (x.mean(1) for x in _offset_and_size(samples))
        offsets = (torch.cat([offset, -offset], 1) / size).clamp(min=LEAST_OFFSET)
        return [
            Sign(["a low gain"], -size),
            Sign(["a high gain"], size),
            Sign(["an offset"] * 2, offsets, usual=LEAST_OFFSET),
        ]

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return swap_gains


def swap_gains(recipients: Tensor, donors: Tensor) -> Tensor:
    (own_offset, own_size), (offset, size) = _offset_and_size(recipients), _offset_and_size(donors)
    changed = (recipients - own_offset) * (size / own_size).nan_to_num(1, 1) + offset
    return changed.where(is_live(recipients), recipients)


class Level(Cue):
    """The gain of a logarithmic spectrogram. It moves the quiet and the loud parts alike."""

    name = "colour"
    limit = 0.7

    def signs(self, samples: Tensor) -> list[Sign]:
        levels = samples.where(is_live(samples), torch.nan)
        ends = torch.stack([_quantile(levels, share).mean((1, 2)) for share in (FLOOR, LOUD)], 2)
        return [
            Sign(["low values throughout"], -ends.mean(2), -ends),
            Sign(["high values throughout"], ends.mean(2), ends),
        ]

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return swap_levels


def swap_levels(recipients: Tensor, donors: Tensor) -> Tensor:
    own, given = (x.where(is_live(x), torch.nan).nanmean((1, 2, 3), keepdim=True) for x in (recipients, donors))
    return recipients + (given - own) * is_live(recipients)


@dataclass(frozen=True)
class Floor(Cue):
    """The level that each frequency keeps when little happens. Waveforms get a spectrogram of ours."""

    of_waveforms: bool

    name = "texture"
    limit = 0.6

    def signs(self, samples: Tensor) -> list[Sign]:
        levels = _levels(_spectra(samples)) if self.of_waveforms else samples
        levels = levels.where(is_live(levels), torch.nan)
        start, stop = (x.view(-1, 1, 1, 1) for x in live_range(levels.nan_to_num(0)))
        third = 3 * (torch.arange(levels.shape[-1], device=levels.device) - start) // (stop - start)
        floors = [_quantile(levels.where(third == part, torch.nan), FLOOR) for part in range(3)]
        parts, whole = torch.cat(floors, 3).mean(1), _quantile(levels, FLOOR).mean(1)
        rows = levels.shape[2]
        floor, tones = (
            "a raised noise floor",
            [f"a steady tone at {row / (2 * rows - 2):.3g} cycles a step" for row in range(rows)],
        )
        if not self.of_waveforms:  # the picture may be no spectrogram
            floor, tones = (
                "a raised floor, as from noise",
                [f"a line, as from a tone, in row {row}" for row in range(rows)],
            )
        loud = _quantile(levels, LOUD).amax(2).mean(1)  # against which a gain raises nothing
        return [
            Sign([floor], whole.mean(1) - loud, (parts.mean(1) - loud)[:, None]),
            Sign(tones, _peaks(whole)[..., 0], _peaks(parts), usual=0.5),
        ]

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return self.swap

    def swap(self, recipients: Tensor, donors: Tensor) -> Tensor:
        """Puts the donor's floor wherever the recipient does not rise above both floors."""
        own, given = (_spectra(x) if self.of_waveforms else x for x in (recipients, donors))
        own_level, level = (_levels(x) if self.of_waveforms else x for x in (own, given))
        steps = torch.arange(level.shape[-1], device=level.device)
        start, stop = (x.view(-1, 1, 1, 1) for x in live_range(level))
        looped = (start + (steps - start) % (stop - start)).expand_as(level)  # the donor may be the shorter one
        given, level = given.gather(-1, looped), level.gather(-1, looped)
        own_top, top = _top_of_floor(own_level.where(is_live(own_level), torch.nan)), _top_of_floor(level)
        floor = given * (top - level).clamp(max=0).exp() if self.of_waveforms else given.minimum(top)
        changed = own.where(own_level > own_top.maximum(top), floor)
        changed = _waveforms(changed, recipients) if self.of_waveforms else changed
        return changed.where(is_live(recipients), recipients)


def _top_of_floor(levels: Tensor) -> Tensor:
    """Noise rises this high. Its spread is taken from the quiet half of the time."""
    low, middle = _quantile(levels, FLOOR), _quantile(levels, CEILING)
    return low + 3.2 * _quantile((middle - low).mT, 0.5)


def _peaks(floors: Tensor) -> Tensor:
    """How far each row's floor lies above those three rows away."""
    padded = torch.cat([floors[:, 3:6], floors, floors[:, -6:-3]], 1)
    return floors - padded[:, :-6].maximum(padded[:, 6:])


def _quantile(levels: Tensor, share: float) -> Tensor:
    """The quantile over time, without the padding, which is NaN."""
    place = (share * (levels.isfinite().sum(-1, keepdim=True) - 1)).long().clamp(min=0)
    return levels.nan_to_num(torch.inf).sort().values.gather(-1, place)


def _offset_and_size(samples: Tensor) -> tuple[Tensor, Tensor]:
    live = samples.where(is_live(samples), torch.nan)
    offset = live.nanmean(2, keepdim=True)
    return offset, (live - offset).square().nanmean(2, keepdim=True).sqrt()


def _window(samples: Tensor) -> Tensor:
    return torch.hann_window(
        min(2 ** (samples.shape[-1] // 8).bit_length() // 2, 256), dtype=samples.dtype, device=samples.device
    )


def _spectra(samples: Tensor) -> Tensor:
    window = _window(samples)
    spectra = torch.stft(samples.flatten(0, 1), len(window), len(window) // 2, window=window, return_complex=True)
    return spectra.view(*samples.shape[:2], *spectra.shape[1:])


def _waveforms(spectra: Tensor, like: Tensor) -> Tensor:
    window = _window(like)
    return torch.istft(spectra.flatten(0, 1), len(window), len(window) // 2, None, window, length=like.shape[-1]).view(
        like.shape
    )


def _levels(spectra: Tensor) -> Tensor:
    return (spectra.abs() + 1e-9).log()
