"""The one number for how far to trust a map."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.messages import require_count
from probelight.core.rows import sent, widened
from probelight.execution.baselines import baselines_for
from probelight.execution.groups import most_cells, patch_ids
from probelight.execution.passes import Passes
from probelight.metrics.on_model import Again, Cache, ModelStatistic, ranks_of

CELLS = 196  # 14 x 14 on an image. Scattered single pixels would hurt a model whichever they are.
BLURRED_CELLS = 4  # along each axis of the filling


class Faithfulness(ModelStatistic):
    """The area under insertion less that under deletion: 0 for a random map, and at most 1.

    At each of `steps - 1` sizes, the model gets only the most attributed cells, and then only the least attributed.
    The difference is in the class's probability. For other scores it is in how close they stay to the sample's own.
    """

    name = "faithfulness"

    def __init__(self, steps: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.steps = require_count("steps", steps, least=2, most=4096)

    def measure(self, maps: Attribution, passes: Passes, again: Again, cache: Cache) -> dict[str, Tensor]:
        if self not in cache:
            cache[self] = _filling(passes)
        has_probability, sizes = passes.shared.outcome.probability is not None, self.steps - 1
        most = most_cells(passes, CELLS)
        cells = sent(patch_ids(passes.heatmaps.grid, most), passes.inputs.device)
        place, count = _ranked(maps.evidence if has_probability else maps.heatmap, cells, most, passes)
        kept = (count * torch.arange(1, self.steps, device=count.device)[:, None, None] / self.steps).round()
        shown = torch.cat([place < kept, place >= count - kept]) | (place >= count)  # padding stays

        def partly_shown(rows: slice, draws: slice) -> Tensor:
            masks = shown[draws, rows].flatten(0, 1)
            masks = masks.gather(1, cells.flatten().expand(len(masks), -1)).view(-1, 1, *cells.shape)
            masks = torch.unflatten(passes.layout.like_input(masks), 0, (draws.stop - draws.start, -1))
            return torch.where(masks, passes.inputs[rows], cache[self][rows])

        with passes.runner.coarsely():
            scores = passes.all_scores(2 * sizes, partly_shown, as_probability=True)
        if not has_probability:
            distance = (scores - passes.shared.score).abs()
            scores = -distance / distance.amax(0).clamp(min=torch.finfo(distance.dtype).tiny)
        return {self.name: (scores[:sizes] - scores[sizes:]).sum(0) / self.steps}


def _ranked(evidence: Tensor, cells: Tensor, most: int, passes: Passes) -> tuple[Tensor, Tensor]:
    """Each cell's place `(batch, most)`, the most attributed first and padding last, and the count without padding."""
    real = torch.ones_like(evidence) if passes.mask is None else passes.mask.to(evidence)
    total, size = (x.new_zeros(len(x), most).index_add_(1, cells.flatten(), x.flatten(1)) for x in (evidence, real))
    mean = (total / size).nan_to_num(0).masked_fill(size == 0, -torch.inf)
    return ranks_of(mean, passes.seed), (size > 0).sum(1, keepdim=True)


def _filling(passes: Passes) -> Tensor:
    """What hidden cells show: a blurred copy of an image or volume, and otherwise the background's mean."""
    inputs, layout = passes.inputs, passes.layout
    if layout.kind not in ("image", "volume"):
        return baselines_for(passes, real=True).mean(0).to(inputs.dtype).expand_as(inputs)
    grid = layout.grid(inputs)
    coarse = F.interpolate(widened(layout.channels_first(inputs)), [min(BLURRED_CELLS, n) for n in grid], mode="area")
    blurred = F.interpolate(coarse, grid, mode="bilinear" if len(grid) == 2 else "trilinear")
    return layout.like_input(blurred).to(inputs.dtype)
