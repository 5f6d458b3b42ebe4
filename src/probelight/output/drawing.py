"""Turns a probe's results into the numbers, pictures and tables of a record."""

import math
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.panels import EmbeddingPanel
from probelight.core.results.results import Results
from probelight.output.background import pause_for_forks
from probelight.output.pictures.charts import switching_curves
from probelight.output.pictures.panels import draw_panel
from probelight.output.pictures.sheets import Sheets
from probelight.output.pictures.tiles.images import SMALL, cut_out, natural_images
from probelight.output.record import Embedding, Histogram, Picture, Record
from probelight.output.timelines import Timelines


def add_numbers(record: Record, prefix: str, results: Results) -> None:
    """Adds the scalars and alerts to the record. They show no sample, so a private run logs them too."""
    record.scalars |= {f"{prefix}/{key}": value for key, value in results.scalars.items()}
    record.alerts += results.alerts


def add_media(record: Record, prefix: str, results: Results, timelines: Timelines | None) -> None:
    """Adds texts, pictures, histograms and tables to the record.

    `timelines` is None for a probe whose samples change from run to run.
    """
    record.texts |= {f"{prefix}/{key}": text for key, text in results.texts.items()}
    if results.samples is not None:
        _add_maps(record, prefix, results, results.samples, timelines)
    for key, panel in results.panels.items():
        pause_for_forks()
        record.pictures[f"{prefix}/{key}"] = Picture(draw_panel(panel, str(record.moment)))
        if isinstance(panel, EmbeddingPanel):
            columns = panel.samples.columns() | dict(zip("xy", panel.points.T.tolist(), strict=True))
            record.embeddings[f"{prefix}/vectors"] = Embedding(panel.vectors, columns)


def _add_maps(
    record: Record, prefix: str, results: Results, samples: AnnotatedSamples, timelines: Timelines | None
) -> None:
    """Adds all that shows the attribution maps: sheets, timelines, histograms and the table of samples."""
    pause_for_forks()
    sheets = Sheets(samples, results.attributions, str(record.moment), of_predictions=results.of_predictions)
    if timelines is not None:
        timelines.add(sheets, record.moment)
    beside = {name: _sheets_beside(results, name, sheets.when) for name in results.beside}
    pictures = {"overview": sheets.overview(beside)} | _curves(results.attributions, sheets.when)
    for name, other in beside.items():
        pictures |= {f"{method}/{name}/heatmaps": other.heatmaps(method) for method in other.maps if method}
    for name, found in results.attributions.items():
        pause_for_forks()
        pictures[f"{name}/heatmaps"] = sheets.heatmaps(name)
        if timelines is not None:
            pictures |= timelines.pictures(sheets, name)
        if name in results.cuts:
            tiles = cut_out(natural_images(sheets.annotated), results.cuts[name][sheets.shown])
            pictures[f"{name}/objects"] = sheets.of_tiles(f"objects cut from {name}", tiles)
        if histogram := Histogram.of(found.values):
            record.histograms[f"{prefix}/{name}/histogram"] = histogram
    photo = samples.layout.kind in ("image", "volume") and max(samples.layout.grid(samples.inputs)) > SMALL
    for key, picture in pictures.items():
        pause_for_forks()
        record.pictures[f"{prefix}/{key}"] = Picture(picture, photo)
    record.tables[f"{prefix}/samples"] = _table(sheets, results.table)


def _sheets_beside(results: Results, name: str, when: str) -> Sheets:
    """Another input's sheets. A text or table without a map gets an even one, because only maps show those."""
    samples = results.beside[name]
    samples = replace(samples, outcome=replace(samples.outcome, span=None, series=None, region=None))
    maps = {key.partition("/")[0]: x for key, x in results.of_others.items() if key.partition("/")[2] == name}
    if not maps and samples.layout.kind in ("text", "table"):
        even = torch.full(samples.inputs.shape[:2], 1e-30)
        maps = {"": Attribution.of_evidence(even, signed=True)}
    return Sheets(samples, maps, when)


def _table(sheets: Sheets, statistics: dict[str, dict[str, Tensor]]) -> dict[str, list[Any]]:
    """The columns of the table of samples: captions, inputs, maps and each sample's statistics."""
    columns = sheets.annotated.columns() | ({"input": sheets.inputs} if sheets.inputs else {})
    columns |= {f"{name} map": tiles for name, tiles in sheets.maps.items()}
    for name, values in statistics.items():
        for key, each in values.items():
            columns[f"{name} {key}"] = [None if math.isnan(x) else x for x in each[sheets.shown].tolist()]
    return columns


def _curves(maps: dict[str, Attribution], when: str) -> dict[str, Image.Image]:
    """The charts of the deletion and insertion curves, for the methods that have them."""
    pictures = {}
    for key, action in (("deletion", "deleted"), ("insertion", "inserted")):
        each = {name: found.measures for name, found in maps.items() if key in found.measures}
        if each:
            curves = {name: measures[f"{key}_curve"].nanmean(0) for name, measures in each.items()}
            control = next(iter(each.values()))[f"{key}_random_curve"].nanmean(0)
            pictures[key] = switching_curves(f"{when}: {key}", action, curves, control)
    return pictures
