"""Finding one pattern again in many samples, wherever it lies, on a grid of any number of axes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.layout import Shape
from probelight.core.rows import sent
from probelight.shortcuts.cues.pictures import smoothed

MOST_CELLS = 96**2  # larger samples are searched at a lower resolution


def shrinkage(grid: Shape) -> int:
    """By how much samples of this size are shrunk for the search."""
    return min(math.ceil((math.prod(grid) / MOST_CELLS) ** (1 / len(grid))), min(grid))


def shrunk(samples: Tensor, factor: int) -> Tensor:
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[samples.ndim - 3]
    pooled: Tensor = samples if factor == 1 else pool(samples, factor)
    return pooled


def features_of(samples: Tensor, factor: int) -> Tensor:
    """The shrunk samples' channels, which show an opaque mark, and then their detail, which shows a faint one."""
    small = shrunk(samples.nan_to_num(0, 0, 0), factor)
    return torch.cat([small, small - smoothed(small, small.ndim - 2)], 1)


def detail_in(features: Tensor) -> Tensor:
    return features[:, features.shape[1] // 2 :]


@dataclass(frozen=True)
class Template:
    """A pattern `(features, *size)`, and how much each place counts `(2, *size)`, in the channels and in the detail."""

    pattern: Tensor
    weights: Tensor

    @property
    def size(self) -> Shape:
        return tuple(self.pattern.shape[1:])

    def best_in(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's least weighted mean square distance from the pattern, and the corner where that is."""
        return self.best_by_spectra(_spectra(features), features.shape[2:])

    def best_by_spectra(self, spectra: Tensor, grid: Shape) -> tuple[Tensor, Tensor]:
        axes = tuple(range(-len(grid), 0))
        pattern, weights = (sent(x, spectra.device) for x in (self.pattern, self.weights / self.weights.sum()))
        weighted = weights.repeat_interleave(len(pattern) // 2, 0) * pattern
        kernels = torch.fft.rfftn(torch.cat([weights, -2 * weighted]), grid, axes).conj().resolve_conj()
        distances = torch.fft.irfftn((spectra * kernels).sum(1), grid, axes) + (weighted * pattern).sum()
        for axis, size in enumerate(self.size, start=1):
            distances = distances.narrow(axis, 0, distances.shape[axis] - size + 1)
        return least_of(distances)


def _by_block(values: Tensor) -> Tensor:
    """The mean over the features of the channels, and over those of the detail."""
    return values.view(2, -1, *values.shape[1:]).mean(1)


def _spectra(features: Tensor) -> Tensor:
    squares = features.square().unflatten(1, (2, -1)).sum(2)
    spectra: Tensor = torch.fft.rfftn(torch.cat([squares, features], 1), dim=tuple(range(2, features.ndim)))
    return spectra


def recurring(features: Tensor, others: Tensor, boxes: Tensor) -> Template:
    """A pattern that recurs in some samples and not in `others`: the best of `boxes`, averaged with its matches."""
    half, size, grid = features.shape[1] // 2, boxes.shape[2:], features.shape[2:]
    spread = _by_block(features.transpose(0, 1).flatten(1).var(1)).view(2, *[1] * len(size)) + 1e-12
    on_detail = torch.cat([torch.zeros_like(spread[:1]), 1 / spread[1:]])

    spectra, count = _spectra(torch.cat([features, others])), len(features)

    def misfit(distances: Tensor) -> float:
        return float((distances[:count].quantile(0.4) / distances[count:].quantile(0.25)).nan_to_num(torch.inf))

    seeds = [Template(box, on_detail * (smoothed(box[half:].square().sum(0), len(size)) + 1e-12)) for box in boxes]
    found = min((seed.best_by_spectra(spectra, grid) for seed in seeds), key=lambda found: misfit(found[0]))
    distances, places = (x[:count] for x in found)
    for share in (0.4, 0.5):
        closest = distances.argsort()[: max(int(share * len(features)), 4)]
        variance, pattern = torch.var_mean(cut_out(features[closest], places[closest], size), 0)
        # Detail counts where the matches share it, and a plain value where they agree on it near such detail.
        energy, variance = _by_block(pattern.square()), _by_block(variance)
        shared = (energy / (energy + variance + 0.1 * spread))[1]
        agreed = (1 - variance / spread)[0].clamp(min=0) ** 4 * smoothed(shared, len(size))
        template = Template(pattern, torch.stack([2 * agreed, shared**2]) / spread + 1e-9)
        distances, places = template.best_by_spectra(spectra[:count], grid)
    return Template(template.pattern.cpu(), template.weights.cpu())


def least_of(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each map's least value, and its place as `(batch, axes)`."""
    least, places = maps.flatten(1).min(1)
    return least, torch.stack(torch.unravel_index(places, maps.shape[1:]), 1)


def cut_out(samples: Tensor, corners: Tensor, size: Shape) -> Tensor:
    """A box of each sample. Beyond the grid it repeats the edge."""
    for axis, length in enumerate(size):
        shape = [len(samples), *[1] * (samples.ndim - 1)]
        shape[axis + 2] = length
        places = corners[:, axis, None] + torch.arange(length, device=corners.device)
        samples = samples.take_along_dim(places.clamp(0, samples.shape[axis + 2] - 1).view(shape), axis + 2)
    return samples


def boxes_at(corners: Tensor, size: Shape, grid: Shape) -> Tensor:
    """Masks `(batch, 1, *grid)` of boxes."""
    masks = corners.new_ones(len(corners), 1, dtype=torch.bool)
    for axis, (length, full) in enumerate(zip(size, grid, strict=True)):
        offsets = torch.arange(full, device=corners.device) - corners[:, axis, None]
        masks = masks[..., None] & ((offsets >= 0) & (offsets < length)).view(len(corners), *[1] * (axis + 1), full)
    return masks
