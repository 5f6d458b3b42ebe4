"""Texture: the blur, noise, sharpening or compression of a whole picture."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.shortcuts.cues.cue import Cue, Sides, Sign, Swap
from probelight.shortcuts.cues.pictures import Levels, in_parts, interior, logarithm, smoothed, within_range

OCTAVES = 3  # a picture may have been enlarged since it got its artefact
BLOCKS = range(8, 65, 8)  # JPEG's 8 px, and the same enlarged


@dataclass(frozen=True)
class Texture(Cue):
    """All signs are ratios between bands of detail, so the contrast does not change them."""

    levels: Levels

    name = "texture"
    limit = 0.62

    def signs(self, samples: Tensor) -> list[Sign]:
        grey = self.levels.natural(samples).mean(1, keepdim=True)
        signs = self._blocks(interior(grey))
        smooth = smoothed(grey)
        detail = _size(grey - smooth)
        for _ in range(OCTAVES):
            if min(grey.shape[-2:]) < 12:
                break
            finest = in_parts(interior(grey.diff(2, -1).diff(2, -2))).abs()
            grain = logarithm(finest.mean(3))
            evenness = grain - logarithm(finest.square().mean(3).sqrt())
            grey = smooth[..., ::2, ::2]
            smooth = smoothed(grey)
            coarser = _size(grey - smooth)
            signs += [
                _everywhere("noise", grain - detail, usual=1.45),
                _everywhere("an even grain, as noise or blur leaves", evenness),
                _everywhere("flattened detail, as from compression", -evenness, usual=0.5),
                _everywhere("blur", detail - grain),
                _everywhere("blur", coarser - detail, usual=0.45),
                _everywhere("noise or sharpening", detail - coarser, usual=0.05),
            ]
            detail = coarser
        return signs

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return swap_textures

    def _blocks(self, grey: Tensor) -> list[Sign]:
        return _blocks(grey)


class TextureOnBlank(Texture):
    """Where objects stand on a blank background, all detail is their own, and their outlines would pass for blocks."""

    limit = 0.75
    everywhere = 0.9

    def _blocks(self, grey: Tensor) -> list[Sign]:
        return []


def swap_textures(recipients: Tensor, donors: Tensor) -> Tensor:
    """Gives each recipient its donor's two finest octaves, and its own coarser detail at the donor's strength."""
    own, given = _bands(recipients), _bands(donors)
    axes = tuple(range(1, recipients.ndim))
    sizes = [[band.abs().mean(axes, keepdim=True) for band in bands[:-1]] for bands in (own, given)]
    contrast = sizes[0][-1] / sizes[1][-1]
    changed = own[-1] + own[-2] + (given[0] + given[1]) * contrast.nan_to_num(1, 1)
    for band, own_size, given_size in list(zip(own, *sizes, strict=False))[2:-1]:
        changed += band * (contrast * given_size / own_size).nan_to_num(1, 1).clamp(max=4)
    return within_range(changed, recipients, donors)


def _bands(pictures: Tensor) -> list[Tensor]:
    """Octaves of detail, the finest first, and then the rest. They sum to the pictures."""
    bands = []
    for octave in range(OCTAVES + (min(pictures.shape[-2:]) > 48)):
        smooth = smoothed(pictures, reach=2**octave)
        bands.append(pictures - smooth)
        pictures = smooth
    return [*bands, pictures]


def _size(detail: Tensor) -> Tensor:
    return logarithm(in_parts(interior(detail)).abs().mean(3))


def _everywhere(name: str, parts: Tensor, usual: float = torch.inf) -> Sign:
    return Sign([name], parts.mean(2), parts, usual)


def _blocks(grey: Tensor) -> list[Sign]:
    """For each size of block and each offset, how the steps between pixels there compare with their neighbours."""
    signs, profiles = [], []
    for pictures in (grey, grey.transpose(-1, -2)):
        steps = pictures.diff(dim=-1).abs().flatten(1, -2)
        share = (steps[..., 1:-1] + 1e-4) / (steps[..., :-2] + steps[..., 1:-1] + steps[..., 2:] + 3e-4) - 1 / 3
        profiles.append(F.adaptive_avg_pool1d(share.mT, 3))  # (batch, position, three bands across it)
    length = min(profile.shape[1] for profile in profiles)
    for block in BLOCKS:
        if length >= 2 * block:
            folded = torch.cat([x[:, : length // block * block].unflatten(1, (-1, block)).mean(1) for x in profiles], 2)
            folded = torch.cat([folded, -folded], 1)
            signs.append(Sign(["the blocks of a compression"] * 2 * block, folded.mean(2), folded, usual=0.02))
    return signs
