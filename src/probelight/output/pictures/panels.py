"""Pictures of the views' and the detector's panels."""

import math

from PIL import Image
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.results.panels import (
    EmbeddingPanel,
    EvidencePanel,
    FeatureMapPanel,
    FilterPanel,
    Panel,
    PatchPanel,
    PreferredInputPanel,
)
from probelight.output.pictures.charts import embedding_map
from probelight.output.pictures.colours import colourise, scaled
from probelight.output.pictures.legends import Legend
from probelight.output.pictures.mosaics import gallery, mosaic, tiles_of
from probelight.output.pictures.sheets import Sheets
from probelight.output.pictures.tiles.images import fitted, natural_colours, natural_images

SIDE = 72


def draw_panel(panel: Panel, when: str) -> Image.Image:
    """Draws a panel of any kind. `when` starts its title."""
    match panel:
        case FilterPanel():
            return _filters(panel, when)
        case FeatureMapPanel():
            return _feature_maps(panel, when)
        case PatchPanel():
            return _patches(panel, when)
        case PreferredInputPanel():
            return _preferred_inputs(panel, when)
        case EmbeddingPanel():
            return _embedding(panel, when)
        case EvidencePanel():
            return _evidence(panel, when)


def _filters(panel: FilterPanel, when: str) -> Image.Image:
    weights = _grey_or_rgb(panel.weights)
    tiles = tiles_of(0.5 + (weights / weights.abs().amax((1, 2, 3), keepdim=True)).nan_to_num(0) / 2, 63)
    across = max(math.ceil(math.sqrt(len(tiles))), min(len(tiles), 8))
    rows = [(str(start), tiles[start : start + across]) for start in range(0, len(tiles), across)]
    return mosaic(Legend(f"{when}: filters of {panel.layer}", "Grey is zero. Each filter has its own scale."), rows)


def _feature_maps(panel: FeatureMapPanel, when: str) -> Image.Image:
    levels = scaled(fitted(panel.maps, SIDE).transpose(0, 1)).transpose(0, 1)
    signed = bool((panel.maps < 0).any())
    inputs, maps = tiles_of(natural_images(panel.samples), SIDE), colourise(levels, signed)
    rows = [
        (panel.samples.caption(row).label, [image, *map(Image.fromarray, colours)])
        for row, (image, colours) in enumerate(zip(inputs, maps, strict=True))
    ]
    headings = ["input", *(f"unit {unit}" for unit in panel.units)]
    colours = "Red is positive and blue negative." if signed else "Brighter is more active."
    return mosaic(
        Legend(f"{when}: feature maps of {panel.layer}", f"{colours} Each unit has its own scale."), rows, headings
    )


def _patches(panel: PatchPanel, when: str) -> Image.Image:
    """A row for each unit, with crops of the inputs around its strongest activations."""
    rows = []
    for peaks, crops in zip(panel.peaks, panel.crops, strict=True):
        tiles = tiles_of(natural_colours(crops, panel.naming.normalisation) * (not peaks.dead), SIDE)
        rows.append((f"unit {peaks.unit}{' (dead)' * peaks.dead}", tiles))
    return mosaic(Legend(f"{when}: what excites {panel.layer}", "The strongest first, one from a sample."), rows)


def _preferred_inputs(panel: PreferredInputPanel, when: str) -> Image.Image:
    images = _grey_or_rgb(panel.images)
    tiles = tiles_of(0.5 + images / (6 * images.std((1, 2, 3), keepdim=True)), 168)
    return gallery(Legend(f"{when}: preferred inputs", "Grey is zero."), panel.names, tiles)


def _embedding(panel: EmbeddingPanel, when: str) -> Image.Image:
    outcome, title = panel.samples.outcome, f"{when}: {panel.layer} ({panel.variance:.0%} of its variance)"
    classes = outcome.prediction if outcome.label is None else outcome.label
    return embedding_map(title, panel.points, classes, outcome.mistaken, panel.samples.name_of)


def _evidence(panel: EvidencePanel, when: str) -> Image.Image:
    """Samples before and after the detector's swap, with what it changed."""
    samples = panel.samples
    change = (samples.inputs[::2].float().nan_to_num(0) - samples.inputs[1::2].float().nan_to_num(0)).abs()
    change = change.sign() if samples.layout.kind == "text" else samples.layout.channels_first(change).sum(1)
    change = change.repeat_interleave(2, 0)
    is_plain_to_see = samples.layout.kind == "image" and (change > 0).float().mean() > 0.05
    maps = {} if is_plain_to_see else {"change": Attribution(change, change)}
    subtitle = (
        f"Left: a sample. Right: the same after the swap, which moves {panel.effect:.0%} ± {panel.uncertainty:.1%} of "
        f"the probability. {'Maps show what it changes. ' * bool(maps)}Captions: label → prediction."
    )
    return Sheets(samples, maps, when, subtitle).comparison(panel.region)


def _grey_or_rgb(images: Tensor) -> Tensor:
    return images.float() if images.shape[1] in (1, 3) else images.float().mean(1, keepdim=True)
