"""Colour: a cast, the contrast, the brightness or the saturation of a whole picture."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.rows import sent_like
from probelight.shortcuts.cues.cue import Cue, Sides, Sign, Swap
from probelight.shortcuts.cues.pictures import Levels, corners, in_parts, interior, logarithm, within_range

HUES = "red orange yellow lime green teal cyan azure blue violet magenta pink".split()
CASTS = [f"a{'n' * (hue[0] in 'ao')} {hue} cast" for hue in HUES]


@dataclass(frozen=True)
class Colour(Cue):
    """A cast is read from the darkest and brightest values and from fine detail: there, objects have little colour."""

    levels: Levels

    name = "colour"
    limit = 0.66
    everywhere = 0.62  # a small part's extremes tell less

    def signs(self, samples: Tensor) -> list[Sign]:
        step = max(min(samples.shape[-2:]) // 48, 1)  # more pixels tell no more
        pictures = samples[..., ::step, ::step]
        inside, outside = (_measures(self.levels.natural(x)) for x in (in_parts(interior(pictures)), corners(pictures)))
        darkest, brightest, detail, vivid = inside
        # Opposite corners are two more parts. An object can fill the interior, but leaves them as they are.
        dark, bright, fine, strong = (
            torch.cat([own, (outer[..., :2] + outer[..., 2:].flip(2)) / 2], 2)
            for own, outer in zip(inside, outside, strict=True)
        )
        black, white = dark.mean(1, keepdim=True), bright.mean(1, keepdim=True)
        least, most = darkest.mean(1, keepdim=True).amin(2), brightest.mean(1, keepdim=True).amax(2)
        signs = [
            Sign(["low contrast"], least - most, black - white, usual=-0.6),
            Sign(["washed-out shadows"], least, black, usual=0.2),
            Sign(["a dark exposure"], -most, -white, usual=-0.7),
        ]
        if samples.shape[1] == 3:
            signs += [
                Sign(CASTS, _by_hue(darkest.amin(2)), _by_hue(dark), usual=0.04, are_directions=True),
                Sign(CASTS, _by_hue(brightest.amax(2)), _by_hue(bright), usual=0.05, are_directions=True),
                Sign(CASTS, _by_hue(detail.mean(2)), _by_hue(fine), usual=0.03, are_directions=True),
                Sign(["a lack of colour"], -vivid.mean(2), -strong, usual=3),
                Sign(["strong colours"], vivid.mean(2), strong, usual=-1.3),
            ]
        return signs

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return swap_colours


def swap_colours(recipients: Tensor, donors: Tensor) -> Tensor:
    """Gives each recipient the mean and the covariance of its donor's channels."""
    channels = recipients.shape[1]
    # With brightness as the first axis, a triangular map leaves it brightness.
    identity = torch.eye(channels, dtype=torch.float32)
    basis = sent_like(torch.linalg.qr(identity.index_fill(1, torch.tensor(0), 1)).Q.T, recipients)

    def moments(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = samples.flatten(2).mean(2, keepdim=True)
        centred = samples.flatten(2) - mean
        covariance = basis @ (centred @ centred.mT / centred.shape[2]) @ basis.T
        floor = 1e-4 * covariance[:, :1, :1] + 1e-12  # a grey picture has no colour to scale up
        return mean, centred, torch.linalg.cholesky_ex(covariance + floor * sent_like(identity, basis)).L

    (_, centred, own), (mean, _, given) = moments(recipients), moments(donors)
    transfer = basis.T @ torch.linalg.solve_triangular(own, given, upper=False, left=False) @ basis
    return within_range((transfer @ centred + mean).view(recipients.shape), recipients, donors)


def _measures(parts: Tensor) -> list[Tensor]:
    """Each part's darkest and brightest values, its detail in each channel, and its colour against its contrast."""
    detail = logarithm(parts.diff(dim=3).abs().mean(3))
    centred = parts - parts.mean(3, keepdim=True)
    grey = centred.mean(1, keepdim=True)
    vivid = logarithm((centred - grey).abs().mean((1, 3)))[:, None] - logarithm(grey.abs().mean(3))
    return [parts.amin(3), parts.amax(3), detail, vivid]


def _by_hue(colours: Tensor) -> Tensor:
    """How far colours `(batch, 3, ...)` lean towards each hue."""
    angles = 2 * math.pi * (torch.arange(len(HUES)).float()[:, None] / len(HUES) - torch.arange(3).float() / 3)
    return torch.einsum("hc,bc...->bh...", sent_like(angles.cos() * (2 / 3) ** 0.5, colours), colours)
