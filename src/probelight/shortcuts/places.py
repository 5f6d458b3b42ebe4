"""Suspects that have a fixed place: windows of an image, columns of a table, and all that is not expected."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.execution.passes import Passes
from probelight.isolation.randomness import private_generator
from probelight.shortcuts import thresholds
from probelight.shortcuts.cues.cue import Description, InForm, SampleForm
from probelight.shortcuts.cues.pictures import FixedPlace, described_box
from probelight.shortcuts.swapping import Intervention, Pairs, RowSwap, Suspect

WINDOW_SHARES = (0.03, 0.06)  # of the input
ASPECTS = (1, 2, 0.5, 4, 0.25)

Box = tuple[slice, ...]


class Places:
    """Proposes windows and columns as suspects.

    `expected` is a mask `(samples, *grid)`. What it covers, in a sample or in its donor, is never swapped.
    """

    def __init__(self, intervention: Intervention, expected: Tensor | None) -> None:
        self.intervention = intervention
        self.passes: Passes = intervention.passes
        self.grid = self.passes.layout.grid(self.passes.inputs)
        self.declared = expected is not None
        self.expected = torch.zeros(1, *self.grid, dtype=torch.bool) if expected is None else expected
        if self.declared and self.passes.layout.kind != "table":
            self.expected = _widened(self.expected)
        self.expected = self.expected.expand(len(self.passes), *self.grid)

    def outside(self, swap: RowSwap) -> RowSwap:
        """The same swap, but for what is expected."""

        def restricted(rows: Tensor, donors: Tensor) -> Tensor:
            return self._taken(self._filled((), rows), swap(rows, donors), rows, donors)

        return restricted if self.declared else swap

    def attributions(self, proposing: Pairs) -> Tensor:
        return self.intervention.attributions(proposing, from_donor=True) * ~self.expected[proposing.rows]

    def suspects(self, maps: Tensor, names: Sequence[str]) -> list[Suspect]:
        """The suspects that the attributions point at, the smallest first."""
        votes = maps.mean(0)
        if self.passes.layout.kind == "table":
            found = [self._column(int(votes.masked_fill(self.expected[0], -torch.inf).argmax()), names)]
        else:
            boxes = [_heaviest(votes, share) for share in WINDOW_SHARES]
            found = [self._window(box, boxes[0]) for box in boxes]
        if self.declared:
            outside = Description("outside", "what lies outside the expected part", {"outside": True})
            found.append(self._suspect(outside, (), None))
        return found

    def _window(self, box: Box, core: Box) -> Suspect:
        def threshold(pairs: Pairs, losses: Tensor) -> float:
            if self.passes.layout.kind != "image":
                return thresholds.WINDOW
            images = self.passes.layout.channels_first(self.passes.inputs)
            marked = _is_repeated(images, core, self.intervention.classes) | _is_repeated(
                images, box, self.intervention.classes
            )
            weights = losses.clamp(min=0)
            mostly = (weights * (marked[pairs.rows] | marked[pairs.other])).sum() > weights.sum() / 2
            return thresholds.TELLTALE if mostly else thresholds.WINDOW

        return self._suspect(described_box(box), box, threshold)

    def _column(self, column: int, names: Sequence[str]) -> Suspect:
        def threshold(pairs: Pairs, losses: Tensor) -> float:
            values, classes = self.passes.inputs[:, column].float().cpu(), self.intervention.classes
            within = sum(
                (own - own.mean()).square().sum() for own in (values[classes == one] for one in classes.unique())
            )
            return thresholds.TELLTALE if within < 0.03 * (values - values.mean()).square().sum() else thresholds.COLUMN

        description = Description("column", f'column "{names[column]}"', {"column": column, "name": names[column]})
        return self._suspect(description, (slice(column, column + 1),), threshold)

    def _suspect(
        self, description: Description, box: Box, threshold: Callable[[Pairs, Tensor], float] | None
    ) -> Suspect:
        elsewhere: RowSwap | None = partial(self._swap, partial(self._shifted, box))
        if self.declared or threshold is None:
            # Other places outside the expected part may cheat too, so they are no control.
            threshold, elsewhere = (lambda *_: thresholds.DECLARED), None
        # Without the masks, what lies outside can be swapped only if it is the same place in every sample.
        is_one_place = bool(box) or bool((self.expected == self.expected[0]).all())
        place = self._filled(box, torch.zeros(1))[0] & ~self.expected.all(0)
        remedy = InForm(SampleForm(self.passes.layout), FixedPlace(place)) if is_one_place else None
        return Suspect(description, partial(self._swap, partial(self._filled, box)), elsewhere, threshold, remedy)

    def _swap(self, masks: Callable[[Tensor], Tensor], rows: Tensor, donors: Tensor) -> Tensor:
        return self._taken(masks(rows), self.intervention.given[donors], rows, donors)

    def _taken(self, masks: Tensor, source: Tensor, rows: Tensor, donors: Tensor) -> Tensor:
        taken = (masks & ~self.expected[rows] & ~self.expected[donors]).to(source.device)
        return torch.where(self.passes.layout.like_input(taken[:, None]), source, self.intervention.given[rows])

    def _filled(self, box: Box, rows: Tensor) -> Tensor:
        mask = torch.zeros(self.grid, dtype=torch.bool)
        mask[box] = True
        return mask.expand(len(rows), *self.grid)

    def _shifted(self, box: Box, rows: Tensor) -> Tensor:
        """For each sample, a box of the same size at a random other place."""
        masks = torch.zeros(len(rows), *self.grid, dtype=torch.bool)
        for mask, row in zip(masks, rows.tolist(), strict=True):
            generator = private_generator(self.passes.seed, row)
            lengths = [side.stop - side.start for side in box]
            starts = [
                int(torch.randint(full - size + 1, (), generator=generator))
                for full, size in zip(self.grid, lengths, strict=True)
            ]
            mask[tuple(slice(start, start + size) for start, size in zip(starts, lengths, strict=True))] = True
            mask[box] = False
        return masks


def _heaviest(votes: Tensor, share: float) -> Box:
    """The box with the most votes, among those of several shapes that cover about `share` of the grid."""
    best: tuple[float, Box] | None = None
    for aspect in ASPECTS if votes.ndim > 1 else (1,):
        stretch = [1.0] * (votes.ndim - 2) + [aspect**-0.5, aspect**0.5] if votes.ndim > 1 else [1.0]
        sizes = [
            min(max(round(length * share ** (1 / votes.ndim) * factor), 1), length)
            for length, factor in zip(votes.shape, stretch, strict=True)
        ]
        means = votes
        for axis, size in enumerate(sizes):
            means = means.unfold(axis, size, 1).mean(-1)
        corner = [int(place) for place in torch.unravel_index(means.argmax(), means.shape)]
        # Rounding changes a box's area. The mean would favour small boxes, and the sum large ones.
        weight = float(means.max()) * math.sqrt(math.prod(sizes))
        if best is None or weight > best[0]:
            best = (weight, tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True)))
    assert best is not None
    return best[1]


def _is_repeated(images: Tensor, box: Box, classes: Tensor) -> Tensor:
    """For each image, whether 30% of its class has nearly the same sharp pattern in the box.

    A stamp or a watermark does. A part of a real object varies from sample to sample, or has soft edges. Only
    corners are compared, which leaves out straight edges and the smooth picture that shines through a watermark.
    """
    rows, columns = (slice(max(side.start - 1, 0), side.stop + 1) for side in box)
    patches = (images[:, :, rows, columns].float() / (images.max() - images.min())).cpu()
    if min(side.stop - side.start for side in box) < 2 or patches[0, 0].numel() < 20:
        return torch.zeros(len(images), dtype=torch.bool)  # too few pixels to tell
    pattern = patches.diff(dim=2).diff(dim=3).flatten(1)
    sizes, alike = pattern.norm(dim=1), classes[:, None] == classes
    distance = (torch.cdist(pattern, pattern) / (sizes[:, None] + sizes)).nan_to_num(1)
    step = torch.maximum(*(patches.diff(dim=axis).abs().amax((1, 2, 3)) for axis in (2, 3)))
    tolerance = 0.2 * (2 * step).clamp(max=1) ** 2
    twins = ((distance < tolerance[:, None]) & alike).sum(1) - 1
    corners = (pattern.abs() > step[:, None] / 3).sum(1) / patches.shape[1]
    return torch.logical_and(twins >= (alike.sum(1) * 0.3).clamp(min=3), corners > 1)


def _widened(masks: Tensor) -> Tensor:
    """Dilates the masks by 2%, so that they also cover an object's blurred edge."""
    reach = max(round(0.02 * max(masks.shape[1:])), 1)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[masks.ndim - 2]
    wider: Tensor = pool(masks[:, None].float(), 2 * reach + 1, 1, reach)[:, 0].bool()
    return wider
