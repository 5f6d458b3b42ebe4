"""Marks: a caption, a sticker or a beep that recurs in a class, in one place or in any."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.layout import Shape
from probelight.core.rows import sent, sent_like, spaced
from probelight.shortcuts.cues.cue import Cue, Description, Sides, Sign, Swap
from probelight.shortcuts.cues.pictures import FixedPlace, described_box, smoothed
from probelight.shortcuts.cues.templates import Template, boxes_at, cut_out, detail_in, features_of

ALIGNED = 32  # samples that a mark's pattern and extent are taken from
REACH = 2  # how far a mark may reach beyond its pattern, in the pattern's own size
IN_ONE_PLACE = 0.75  # of the carriers, for a mark that counts as fixed


@dataclass(frozen=True)
class MovingMark:
    """The swap that covers each recipient's mark with what lies beside it, and pastes its donor's mark.

    A recipient without the mark is covered where it is most like it. Otherwise, the seam would give the carriers away.
    """

    template: Template
    factor: int
    grid: Shape  # of the samples that it was found in
    most_distance: float
    offset: Shape  # from a match to the corner of the whole mark
    size: Shape

    def __call__(self, recipients: Tensor, donors: Tensor) -> Tensor:
        (_, own), (has_mark, given) = self._found_in(recipients), self._found_in(donors)
        axis = min(range(len(self.size)), key=lambda axis: self.size[axis] / self.grid[axis])
        beside = recipients.roll(math.ceil(self.size[axis] / self.grid[axis] * recipients.shape[axis + 2]), axis + 2)
        covered = torch.where(own, beside, recipients)
        return torch.where(given & has_mark, donors, covered)

    def _found_in(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        resized = samples if samples.shape[2:] == self.grid else F.interpolate(samples, self.grid, mode="area")
        distances, corners = self.template.best_in(features_of(resized, self.factor))
        boxes = boxes_at(corners * self.factor + corners.new_tensor(self.offset), self.size, self.grid)
        boxes = F.interpolate(boxes.float(), samples.shape[2:], mode="nearest-exact") > 0
        return (distances <= self.most_distance).view(-1, *[1] * (samples.ndim - 1)), boxes


@dataclass(frozen=True)
class Mark(Cue):
    """One pattern, in samples that are shrunk by `factor`. Its sign is how closely a sample holds it."""

    template: Template
    factor: int
    in_time_only: bool  # the first axis is a signal's channels, which a place does not name

    name = "patch"
    limit = 0.42
    has_opposite = False

    def signs(self, samples: Tensor) -> list[Sign]:
        return [Sign(["a mark that moves"], -self.template.best_in(features_of(samples, self.factor))[0][:, None])]

    def exactness(self, samples: Tensor, sides: Sides) -> float:
        """The share of the finest detail that all carriers have in common. A stamp has more than a real object."""
        features, corners = self._matched(samples, sides)
        finest = detail_in(cut_out(features, corners, self.template.size))
        for axis in range(2, finest.ndim):
            finest = finest.diff(dim=axis) if finest.shape[axis] > 1 else finest
        variance, mean = torch.var_mean(finest, 0, correction=0)
        shared, own = mean.square().sum(0), variance.sum(0)
        strong = shared > 0.15 * shared.max()
        return float(((shared * strong).sum() / ((shared + own) * strong).sum()).nan_to_num(0))

    def share(self, samples: Tensor, sides: Sides) -> float:
        """How much of a sample it covers."""
        features, corners = self._matched(samples, sides)
        sizes = zip(self._extent(features, corners)[1], features.shape[2:], strict=True)
        return math.prod(min(size / full, 1) for size, full in sizes)

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        features, corners = self._matched(samples, sides)
        offset, size = (tuple(self.factor * x for x in each) for each in self._extent(features, corners))
        # One axis is enough: along a line of text, the pattern matches now one letter and now another.
        corners = corners.cpu()
        near = (corners - corners.median(0).values).abs() <= 1
        has_room = torch.tensor(samples.shape[2:]) - torch.tensor(size) >= 4 * self.factor
        stays = (near.float().mean(0) >= IN_ONE_PLACE) & has_room
        if not stays.any():
            faintest = -float(self.signs(samples[sides.carriers[-1:]])[0].values)
            return MovingMark(self.template, self.factor, samples.shape[2:], 1.1 * faintest + 1e-5, offset, size)
        boxes = boxes_at(corners[near[:, stays].all(1)] * self.factor + torch.tensor(offset), size, samples.shape[2:])
        return FixedPlace(boxes.float().mean((0, 1)) > 0.1)

    def describe(self, swap: Swap, sides: Sides) -> Description:
        if isinstance(swap, FixedPlace):
            places = swap.mask.nonzero()[:, int(self.in_time_only) :]
            return described_box(tuple(map(slice, places.amin(0).tolist(), (places.amax(0) + 1).tolist())))
        return super().describe(swap, sides)

    def _matched(self, samples: Tensor, sides: Sides) -> tuple[Tensor, Tensor]:
        features = features_of(samples[sides.carriers[spaced(len(sides.carriers), ALIGNED)]], self.factor)
        return features, self.template.best_in(features)[1]

    def _extent(self, features: Tensor, corners: Tensor) -> tuple[list[int], list[int]]:
        """The offset and size of the whole mark: the detail that the carriers share, as far as it hangs together."""
        size = self.template.size
        reach, wide = corners.new_tensor(size) * REACH, tuple((2 * REACH + 1) * side for side in size)
        inside = boxes_at(reach - corners, features.shape[2:], wide).float().mean((0, 1)) > 0.5
        variance, mean = torch.var_mean(cut_out(detail_in(features), corners - reach, wide), 0, correction=0)
        beyond_chance = (mean.square() - 4 * variance / len(features)).clamp(min=0).sum(0)
        shared, reach = (smoothed(beyond_chance, len(size)) * inside).cpu(), reach.cpu()
        core = boxes_at(reach[None], size, wide)[0, 0]
        strong = shared >= 0.1 * shared[core].max()
        region, grown = torch.zeros_like(core), core & strong
        while not torch.equal(grown, region):
            region, grown = grown, strong & (smoothed(smoothed(grown.float(), len(size)), len(size), reach=2) > 0)
        start, stop = region.nonzero().amin(0) - 1, region.nonzero().amax(0) + 2
        return (start - reach).tolist(), (stop - start).tolist()


@dataclass(frozen=True)
class Stamping:
    """The swap for marks that differ too much to be found again. It ignores the donors, and adds one of `patches`."""

    patches: Tensor

    def __call__(self, recipients: Tensor, donors: Tensor) -> Tensor:
        size, grid = self.patches.shape[2:], recipients.shape[2:]
        room = (torch.tensor(grid) - torch.tensor(size) + 1).clamp(min=1)
        corners = sent((torch.rand(len(recipients), len(grid), dtype=torch.float32) * room).long(), recipients.device)
        patches = sent_like(self.patches[torch.randint(len(self.patches), (len(recipients),))], recipients)
        return torch.where(boxes_at(corners, size, grid), cut_out(patches, -corners, grid), recipients)
