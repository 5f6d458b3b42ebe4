"""The parts of a sample that masking methods switch on and off: patches, superpixels, tokens, columns or the user's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.libraries import extra
from probelight.core.messages import ArgumentError, NotApplicableError
from probelight.execution.passes import Passes

MOST_GROUPS = 4096
PATCHES = 49  # by default


@dataclass(frozen=True)
class Groups:
    """A partition of one sample's elements into `count` groups."""

    ids: Tensor  # from 0, and broadcasts to one sample. Padding has the id `count`: it is never switched off.
    count: int

    def by_element(self, kept: Tensor) -> Tensor:
        """Expands `(masks, groups)` to masks that broadcast to samples. `gather` is six times as fast as indexing."""
        return kept.gather(1, self.ids.flatten().expand(len(kept), -1)).view(len(kept), *self.ids.shape)

    def spread(self, values: Tensor, sample: Tensor) -> Tensor:
        """Divides each group's value evenly among its elements."""
        sizes = self.ids.flatten().bincount(minlength=self.count + 1) * (sample.numel() // self.ids.numel())
        return (torch.cat([values, values.new_zeros(1)]) / sizes.clamp(min=1))[self.ids].expand_as(sample)


def require_few(count: int) -> None:
    if count > MOST_GROUPS:
        raise ArgumentError(
            f"{count:,} groups are past the limit of {MOST_GROUPS:,}. Pass coarser `groups=`, such as patches, or use "
            '"shap" for single pixels.'
        )


def groups_of(passes: Passes, row: int, given: Tensor | str, about: int) -> Groups:
    """The groups of sample `row`, from a method's `groups` argument. It aims at `about` patches or superpixels."""
    sample, layout = passes.inputs[row : row + 1], passes.layout
    if isinstance(given, Tensor):
        ids = _fitted(given.to(sample.device), passes)
    elif given == "superpixels":
        ids = layout.like_input(_superpixels(passes, row, about)[None, None])
    else:
        grid = layout.grid(sample)
        cells = patch_ids(grid, math.prod(grid) if layout.kind in ("table", "text") else about)
        ids = layout.like_input(cells.to(sample.device)[None, None])
    real = torch.ones_like(ids, dtype=torch.bool)
    if passes.mask is not None:
        ids, real = torch.broadcast_tensors(ids, layout.like_input(passes.mask[row : row + 1, None]))
    present = ids[real].unique()
    require_few(len(present))
    return Groups(torch.searchsorted(present, ids.contiguous()).where(real, len(present))[0], len(present))


@torch.no_grad()
def masked_scores(passes: Passes, row: int, groups: Groups, kept: Tensor, baselines: Tensor) -> Tensor:
    """For each row of `kept`, the score with the other groups taken from a baseline, averaged over the baselines."""
    sample = passes.inputs[row]
    kept = torch.cat([kept, kept.new_ones(len(kept), 1)], 1).to(sample.device)
    scores = passes.shared.score.new_zeros(len(kept))
    for baseline in baselines.to(sample.dtype):
        for _, draws in passes.blocks(len(kept), samples=1):
            inputs = torch.where(groups.by_element(kept[draws]), sample, baseline)
            scores[draws] += passes.scores_of(inputs, [row] * len(inputs))
    return scores / len(baselines)


def _fitted(ids: Tensor, passes: Passes) -> Tensor:
    """The user's group ids, reshaped to broadcast to a batch of one sample."""
    sample = passes.inputs[:1]
    if ids.shape == passes.layout.grid(sample):
        return passes.layout.like_input(ids.long()[None, None])
    ids = ids.long()[(None,) * (sample.ndim - ids.ndim)]
    if ids.ndim > sample.ndim or any(size not in (1, full) for size, full in zip(ids.shape, sample.shape, strict=True)):
        raise ArgumentError(f"`groups` must broadcast to one sample, of shape {tuple(sample.shape[1:])}.")
    return ids


def patch_ids(grid: tuple[int, ...], about: int) -> Tensor:
    """The ids of at most `about` nearly square patches that cover the grid."""
    cuts = [1] * len(grid)
    while True:
        axis = max(range(len(grid)), key=lambda axis: grid[axis] / cuts[axis])
        if cuts[axis] == grid[axis] or math.prod(cuts) // cuts[axis] * (cuts[axis] + 1) > about:
            break
        cuts[axis] += 1
    ids = torch.tensor(0)
    for length, count in zip(grid, cuts, strict=True):
        ids = ids[..., None] * count + torch.arange(length) * count // length
    return ids


def _superpixels(passes: Passes, row: int, about: int) -> Tensor:
    if passes.layout.kind not in ("image", "volume"):
        raise NotApplicableError(
            f"Superpixels need images or volumes, not {passes.layout.kind} data. Leave `groups` out."
        )
    slic = extra("skimage.segmentation", "scikit-image", '`groups="superpixels"`').slic
    image = passes.layout.channels_first(passes.inputs)[row].float().nan_to_num(0, 0, 0).cpu().numpy()
    # SLIC rescales the image to 0..1, and takes three channels to be RGB.
    segments = slic(image, about, compactness=10 if len(image) == 3 else 0.2, channel_axis=0)
    return torch.as_tensor(segments, device=passes.inputs.device).long()
