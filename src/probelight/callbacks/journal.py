"""Turns a probe's maps into what is logged, and keeps what later runs are compared with."""

from typing import Any

from PIL.Image import Image
from torch import Tensor, stack

from probelight.engine.attribution import Attribution
from probelight.metrics.localisation import cut_objects
from probelight.metrics.summary import Summary
from probelight.render import tables
from probelight.render.charts import switching_curves
from probelight.render.images import cut_out, natural_colours
from probelight.render.scene import Scene
from probelight.render.sheets import Sheets
from probelight.render.thinning import Thinned
from probelight.writers.record import Histogram, Picture, Record


class Journal:
    def __init__(self, prefix: str, summary: Summary) -> None:
        self.prefix, self.summary = prefix, summary
        self._previous: dict[str, Tensor] = {}
        self._importance: dict[str, Thinned[tuple[str, Tensor]]] = {}

    def add(self, scene: Scene, maps: dict[str, Attribution], objects: Tensor | None, record: Record) -> None:
        sheets = Sheets(scene, maps, record.when)
        pictures = {"overview": sheets.overview()} | self._curves(maps, record.when)
        for name, found in maps.items():
            pictures[f"{name}/heatmaps"] = sheets.heatmaps(name)
            context: dict[str, list[Any]] = {"others": [other for other in maps.values() if other is not found]}
            context["previous"] = [self._previous[name]] if name in self._previous else []
            context["masks"] = [] if objects is None else [objects]
            if self.summary.wants("cuts") and scene.layout.kind == "image":
                images = natural_colours(scene.layout.channels_first(scene.inputs), scene.naming.normalisation)
                cuts = cut_objects(images, found.heatmap)
                context["cuts"] = context["masks"] and [objects, cuts]
                tiles = cut_out(images[sheets.shown], cuts[sheets.shown])
                pictures[f"{name}/objects"] = sheets.of_tiles(f"objects cut from {name}", tiles)
            if scene.layout.kind == "table":
                pictures[f"{name}/importance"] = self._importance_so_far(name, found, scene, record)
            self._add_numbers(name, found, scene, context, record)
        record.pictures |= {f"{self.prefix}/{key}": Picture.of(picture) for key, picture in pictures.items()}

    def _add_numbers(
        self, name: str, found: Attribution, scene: Scene, context: dict[str, list[Any]], record: Record
    ) -> None:
        statistics = self.summary.of(found, scene.outcome, context)
        if scene.layout.kind in ("table", "text"):
            statistics.pop("border_mass", None)
        record.scalars |= {f"{self.prefix}/{name}/{key}": value for key, value in statistics.items()}
        if histogram := Histogram.of(found.values):
            record.histograms[f"{self.prefix}/{name}/histogram"] = histogram
        self._previous[name] = found.heatmap

    def _importance_so_far(self, name: str, found: Attribution, scene: Scene, record: Record) -> Image:
        runs = self._importance.setdefault(name, Thinned())
        runs.append((record.moment, tables.importance(found.heatmap)))
        moments, shares = zip(*runs.items, strict=True)
        return tables.importance_over_time(f"{record.when}: {name}", moments, stack(shares), scene.naming)

    def _curves(self, maps: dict[str, Attribution], when: str) -> dict[str, Image]:
        pictures = {}
        for key, action in (("deletion", "deleted"), ("insertion", "inserted")):
            each = {name: found.measures for name, found in maps.items() if key in found.measures}
            if each:
                curves = {name: measures[f"{key}_curve"].nanmean(0) for name, measures in each.items()}
                control = next(iter(each.values()))[f"{key}_random_curve"].nanmean(0)
                pictures[key] = switching_curves(f"{when}: {key}", action, curves, control)
        return pictures
