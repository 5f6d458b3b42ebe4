"""Pictures for tables: each sample's features ranked, and their importance over the run."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.naming import Naming
from probelight.output.pictures import lettering
from probelight.output.pictures.colours import FAINT, PAPER, colourise, is_signed, scaled
from probelight.output.pictures.legends import Legend

NAMES, VALUES, NUMBERS, BARS = 170, 66, 66, 84  # widths of the columns
LINE = 20
MOST_PER_SAMPLE = 6
MOST_OVER_TIME = 20


class TableTiles:
    """Draws each sample's strongest features, with their values, and their attributions as numbers and bars."""

    def __init__(self, annotated: AnnotatedSamples) -> None:
        self.rows = annotated.layout.channels_first(annotated.inputs).float().mean(1).tolist()
        self.names = annotated.naming.columns(len(self.rows[0]))

    def inputs(self) -> None:
        """There are no tiles of the inputs, because every map shows the values of its features."""

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        signed, values = is_signed(attribution), attribution.evidence.float().nan_to_num(0, 0, 0)
        levels = (values / values.abs().amax(1, keepdim=True)).nan_to_num(0)
        ranked = levels.abs().topk(min(MOST_PER_SAMPLE, levels.shape[1])).indices.tolist()
        # A bar's length shows its size, so its colour need only show the sign.
        colours = colourise(levels.sign() * 0.7 if signed else levels * 0.8, signed).tolist()
        bars = NAMES + VALUES + NUMBERS
        zero, reach = (bars + BARS // 2, BARS // 2 - 4) if signed else (bars, BARS - 8)
        tiles = []
        for row, features in enumerate(ranked):
            tile = Image.new("RGB", (bars + BARS, (len(features) + 1) * LINE + 4), PAPER)
            tile.paste(FAINT, (zero - 1, LINE, zero, tile.height - 4))
            for left, heading in ((2, "feature"), (NAMES, "value"), (NAMES + VALUES, "attribution")):
                lettering.write(tile, (left, 2), heading, NAMES, FAINT, 12)
            for line, feature in enumerate(features, start=1):
                top, end = line * LINE, zero + round(reach * float(levels[row, feature]))
                lettering.write(tile, (2, top), self.names[feature], NAMES - 6, size=13)
                lettering.write(tile, (NAMES, top), f"{self.rows[row][feature]:.3g}", VALUES - 2, size=12)
                number = f"{float(values[row, feature]):{'+' * signed}.2g}"
                lettering.write(tile, (NAMES + VALUES, top), number, NUMBERS - 2, size=12)
                tile.paste(tuple(colours[row][feature]), (min(zero, end), top + 2, max(zero, end), top + LINE - 3))
            tiles.append(tile)
        return tiles


def importance(heatmap: Tensor) -> Tensor:
    """Each feature's share of all attribution in the probe."""
    mean = heatmap.float().where(heatmap.isfinite(), torch.nan).nanmean(0)
    return (mean / mean.sum()).nan_to_num(0)


def importance_over_time(
    title: str, explained: str, moments: Sequence[str], shares: Tensor, naming: Naming
) -> Image.Image:
    """A table of the features' `shares`, given as `(runs, features)`. Its rows are ranked by the latest run."""
    names = naming.columns(shares.shape[1])
    ranked = shares[-1].topk(min(MOST_OVER_TIME, shares.shape[1])).indices
    left, top, cell, line = 250, 24, max(480 // len(shares), 56), 24
    image = Image.new("RGB", (left + cell * len(shares) + 8, top + line * len(ranked) + 8), PAPER)
    colours = colourise(scaled(shares[None])[0], signed=False).tolist()
    for run, moment in enumerate(moments):
        lettering.write(image, (left + run * cell + 2, top - 22), moment, cell - 2)
    for place, feature in enumerate(ranked.tolist()):
        y = top + place * line
        lettering.write(image, (8, y + 2), names[feature], left - 16)
        for run, share in enumerate(shares[:, feature].tolist()):
            lettering.write_on(
                image,
                (left + run * cell, y, left + (run + 1) * cell - 1, y + line - 1),
                f"{share:.0%}",
                colours[run][feature],
            )
    return Legend(title, f"Each feature's share of the attribution for {explained}, by epoch.", [False]).above(image)
