"""Turns a probe's maps into what is logged, and keeps what later runs are compared with."""

from typing import Any

from PIL.Image import Image
from torch import Tensor, stack

from probelight.engine.attribution import Attribution
from probelight.metrics.localisation import cut_objects
from probelight.metrics.summary import FREE, Summary
from probelight.render import tables
from probelight.render.charts import switching_curves
from probelight.render.images import SMALL, cut_out, natural_colours
from probelight.render.moments import tick
from probelight.render.scene import Scene
from probelight.render.sheets import Sheets
from probelight.render.thinning import Thinned
from probelight.render.timeline import Timeline
from probelight.writers.record import Histogram, Picture, Record

IN_TABLE = ("entropy", "drift", "completeness_error")

Maps = dict[str, Attribution]


class Journal:
    """`follows` is False for a probe whose samples change from run to run."""

    def __init__(self, prefix: str, summary: Summary, follows: bool, draws: bool) -> None:
        self.prefix, self.summary, self.follows, self.draws = prefix, summary, follows, draws
        self._previous: dict[str, Tensor] = {}
        self._timelines: dict[str, Timeline] = {}
        self._importance: dict[str, Thinned[tuple[str, Tensor]]] = {}

    def add(self, scene: Scene, maps: Maps, objects: Tensor | None, record: Record) -> None:
        cuts = {}
        if self.summary.wants("cuts") and scene.layout.kind == "image":
            cuts = {name: cut_objects(_images(scene), found.heatmap) for name, found in maps.items()}
        statistics = {name: self._add_numbers(name, maps, scene, objects, cuts.get(name), record) for name in maps}
        if self.draws:
            sheets = self.remember(scene, maps, tick(record.stage, record.epoch, record.step), record.when)
            pictures = self._pictures(sheets, scene, maps, cuts, record.when)
            photo = scene.layout.kind == "image" and max(scene.layout.grid(scene.inputs)) > SMALL
            record.pictures |= {f"{self.prefix}/{key}": Picture(picture, photo) for key, picture in pictures.items()}
            record.tables[f"{self.prefix}/samples"] = self._table(sheets, statistics)

    def remember(self, scene: Scene, maps: Maps, moment: str, when: str = "") -> Sheets:
        """Adds a run to the pictures that span the training."""
        sheets = Sheets(scene, maps, when)
        for name, found in maps.items() if self.follows else ():
            self._timelines.setdefault(name, Timeline(scene.layout.kind)).add(moment, sheets, name)
            if scene.layout.kind == "table":
                self._importance.setdefault(name, Thinned()).append((moment, tables.importance(found.heatmap)))
        return sheets

    def _add_numbers(
        self, name: str, maps: Maps, scene: Scene, objects: Tensor | None, cut: Tensor | None, record: Record
    ) -> dict[str, Tensor]:
        found = maps[name]
        context: dict[str, list[Any]] = {
            "others": [other for other in maps.values() if other is not found],
            "previous": [self._previous[name]] if name in self._previous else [],
            "masks": [] if objects is None else [objects],
            "cuts": [] if objects is None or cut is None else [objects, cut],
        }
        values = self.summary.per_sample(found, context)
        if scene.layout.kind in ("table", "text"):
            values.pop("border_mass", None)
        record.scalars |= {
            f"{self.prefix}/{name}/{key}": x for key, x in self.summary.means(values, scene.outcome).items()
        }
        if self.draws and (histogram := Histogram.of(found.values)):
            record.histograms[f"{self.prefix}/{name}/histogram"] = histogram
        if self.follows:
            self._previous[name] = found.heatmap
        return values

    def _pictures(
        self, sheets: Sheets, scene: Scene, maps: Maps, cuts: dict[str, Tensor], when: str
    ) -> dict[str, Image]:
        pictures = {"overview": sheets.overview()} | _curves(maps, when)
        for name in maps:
            pictures[f"{name}/heatmaps"] = sheets.heatmaps(name)
            if name in self._timelines:
                pictures[f"{name}/timeline"] = self._timelines[name].picture(sheets, f"{name} over the training")
            if name in self._importance:
                moments, shares = zip(*self._importance[name].items, strict=True)
                pictures[f"{name}/importance"] = tables.importance_over_time(
                    f"{when}: {name}", moments, stack(shares), scene.naming
                )
            if name in cuts:
                tiles = cut_out(_images(sheets.scene), cuts[name][sheets.shown])
                pictures[f"{name}/objects"] = sheets.of_tiles(f"objects cut from {name}", tiles)
        return pictures

    def _table(self, sheets: Sheets, statistics: dict[str, dict[str, Tensor]]) -> dict[str, list[Any]]:
        columns = sheets.scene.columns() | ({"input": sheets.inputs} if sheets.inputs else {})
        columns |= {f"{name} map": tiles for name, tiles in sheets.maps.items()}
        for name, values in statistics.items():
            for key in (key for key in values if key in IN_TABLE or key not in FREE):
                columns[f"{name} {key}"] = [x if x == x else None for x in values[key][sheets.shown].tolist()]
        return columns


def _images(scene: Scene) -> Tensor:
    return natural_colours(scene.layout.channels_first(scene.inputs), scene.naming.normalisation)


def _curves(maps: Maps, when: str) -> dict[str, Image]:
    pictures = {}
    for key, action in (("deletion", "deleted"), ("insertion", "inserted")):
        each = {name: found.measures for name, found in maps.items() if key in found.measures}
        if each:
            curves = {name: measures[f"{key}_curve"].nanmean(0) for name, measures in each.items()}
            control = next(iter(each.values()))[f"{key}_random_curve"].nanmean(0)
            pictures[key] = switching_curves(f"{when}: {key}", action, curves, control)
    return pictures
