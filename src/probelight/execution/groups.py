"""The parts of a sample that masking methods switch on and off: patches, superpixels, tokens, columns or the user's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.libraries import extra
from probelight.core.messages import ArgumentError, NotApplicableError
from probelight.core.rows import sent
from probelight.execution.passes import Passes

MOST_GROUPS = 4096
PATCHES = 49  # by default


@dataclass(frozen=True)
class Groups:
    """A partition of one sample's elements into `count` groups."""

    ids: Tensor  # from 0, and broadcasts to one sample. Padding has the id `count`: it is never switched off.
    count: int
    sizes: Tensor  # how often each id stands in `ids`

    def by_element(self, kept: Tensor) -> Tensor:
        """Expands `(masks, groups)` to masks that broadcast to samples. `gather` is six times as fast as indexing."""
        return kept.gather(1, self.ids.flatten().expand(len(kept), -1)).view(len(kept), *self.ids.shape)

    def spread(self, values: Tensor, sample: Tensor) -> Tensor:
        """Divides each group's value evenly among its elements."""
        sizes = self.sizes * (sample.numel() // self.ids.numel())
        return (torch.cat([values, values.new_zeros(1)]) / sizes.clamp(min=1))[self.ids].expand_as(sample)


def require_few(count: int) -> None:
    if count > MOST_GROUPS:
        raise ArgumentError(
            f"{count:,} groups are past the limit of {MOST_GROUPS:,}. Pass coarser `groups=`, such as patches, or use "
            '"shap" for single pixels.'
        )


def groups_of(passes: Passes, given: Tensor | str, about: int) -> list[Groups]:
    """Each sample's groups, from a method's `groups` argument. It aims at `about` patches or superpixels."""
    layout, mask = passes.layout, passes.runner.mask_on_host
    if isinstance(given, Tensor):
        each = [_fitted(given.cpu(), passes)]
    elif given == "superpixels":
        each = [layout.like_input(ids[None, None]) for ids in _superpixels(passes, about)]
    else:
        each = [layout.like_input(patch_ids(passes.heatmaps.grid, most_cells(passes, about))[None, None])]
    real = [torch.tensor(True)] if mask is None else list(layout.like_input(mask[:, None]).split(1))
    distinct = range(max(len(each), len(real)))
    found = [_numbered(each[row % len(each)], real[row % len(real)], passes.inputs.device) for row in distinct]
    return found * (len(passes) // len(found))


def _numbered(ids: Tensor, real: Tensor, device: torch.device) -> Groups:
    """Numbers one sample's groups from 0. It is done on the host, which must know their count."""
    ids, real = torch.broadcast_tensors(ids, real)
    present = ids[real].unique()
    require_few(len(present))
    ids = torch.searchsorted(present, ids.contiguous()).where(real, len(present))[0]
    return Groups(sent(ids, device), len(present), sent(ids.flatten().bincount(minlength=len(present) + 1), device))


@torch.no_grad()
def masked_scores(passes: Passes, row: int, groups: Groups, kept: Tensor, baselines: Tensor) -> Tensor:
    """For each row of `kept`, the score with the other groups taken from a baseline, averaged over the baselines."""
    sample = passes.inputs[row]
    kept = sent(torch.cat([kept, kept.new_ones(len(kept), 1)], 1), sample.device)
    scores = passes.shared.score.new_zeros(len(kept))
    for baseline in baselines.to(sample.dtype):
        for _, draws in passes.blocks(len(kept), samples=1, memory=passes.plan.forward_share):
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


def most_cells(passes: Passes, patches: int) -> int:
    """Into how many cells a sample is cut: each token or column is one, and other data has up to `patches`."""
    return math.prod(passes.heatmaps.grid) if passes.layout.kind in ("table", "text") else patches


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


def _superpixels(passes: Passes, about: int) -> list[Tensor]:
    if passes.layout.kind not in ("image", "volume"):
        raise NotApplicableError(
            f"Superpixels need images or volumes, not {passes.layout.kind} data. Leave `groups` out."
        )
    slic = extra("skimage.segmentation", "scikit-image", '`groups="superpixels"`').slic
    images = passes.layout.channels_first(passes.inputs).float().nan_to_num(0, 0, 0).cpu().numpy()
    # SLIC rescales the image to 0..1, and takes three channels to be RGB.
    compactness = 10 if images.shape[1] == 3 else 0.2
    return [torch.from_numpy(slic(image, about, compactness=compactness, channel_axis=0)).long() for image in images]
