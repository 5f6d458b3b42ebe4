"""From a method's raw values to an `Attribution` with its heatmap."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.layout import Layout, Shape
from probelight.core.outcome import Outcome
from probelight.core.rows import sent_like
from probelight.isolation.context import without_autocast


@dataclass(frozen=True)
class Heatmaps:
    """Makes the attributions of some samples, whose inputs have this layout, grid and padding mask."""

    layout: Layout
    grid: Shape
    mask: Tensor | None

    def signed(self, values: Tensor, **fields: Any) -> Attribution:
        """The attribution for input-shaped values whose sign means evidence for or against the class."""
        total = self.layout.channels_first(values).sum(1)
        return Attribution(values, total.abs(), total, **fields)

    def unsigned(self, values: Tensor, **fields: Any) -> Attribution:
        """The attribution for a gradient, whose sign tells only which way the input would have to move."""
        return Attribution(values, self.layout.channels_first(values).abs().amax(1), is_gradient=True, **fields)

    def on_input_grid(self, maps: Tensor, align_corners: bool = False) -> Tensor:
        """Resizes maps `(batch, *any grid)` to the input's grid."""
        mode = ("linear", "bilinear", "trilinear")[maps.ndim - 2]
        return F.interpolate(maps[:, None], self.grid, mode=mode, align_corners=align_corners)[:, 0]

    def spread(self, cells: Tensor, elsewhere: Tensor, like: Tensor) -> Tensor:
        """Values shaped `like` the input, that sum to `cells` `(batch, *any grid)` and `elsewhere` `(batch,)`.

        Each cell's value is spread evenly over the area that it covers, and `elsewhere` over all but the padding.
        """
        with without_autocast(cells.device):
            for size in self.grid:  # each turn takes the first axis and puts it last
                cells = cells.movedim(1, -1) @ sent_like(_overlaps(cells.shape[1], size), cells)
        real = torch.ones_like(cells) if self.mask is None else self.mask
        cells = cells + real * (elsewhere / real.flatten(1).sum(1).clamp(min=1)).view(-1, *[1] * len(self.grid))
        return self.layout.like_input(cells[:, None] / self.layout.channels_first(like).shape[1]).expand(like.shape)

    def completed(self, found: Attribution, outcome: Outcome) -> Attribution:
        """Adds the labels and predictions, and clears the padding."""
        if self.mask is not None:
            signed = None if found.signed_heatmap is None else found.signed_heatmap.where(self.mask, 0)
            found = replace(found, heatmap=found.heatmap.where(self.mask, 0), signed_heatmap=signed)
        known = {name: getattr(outcome, name) for name in ("target", "label", "prediction", "confidence")}
        return replace(found, mask=self.mask, **known).apply(Tensor.contiguous)


def _overlaps(cells: int, positions: int) -> Tensor:
    """The share of each cell that lies on each position, where both divide the same axis evenly."""
    edges = torch.arange(positions + 1, dtype=torch.float64) * cells / positions
    return (edges - torch.arange(cells)[:, None]).clamp(0, 1).diff()
