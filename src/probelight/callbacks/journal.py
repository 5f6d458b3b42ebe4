"""Turns a probe's maps into what is logged, and keeps what later runs are compared with."""

from torch import Tensor, stack

from probelight.engine.attribution import Attribution
from probelight.metrics.summary import Summary
from probelight.render import tables
from probelight.render.scene import Scene
from probelight.render.sheets import Sheets
from probelight.render.thinning import Thinned
from probelight.writers.record import Histogram, Picture, Record


class Journal:
    def __init__(self, prefix: str, summary: Summary) -> None:
        self.prefix, self.summary = prefix, summary
        self._previous: dict[str, Tensor] = {}
        self._importance: dict[str, Thinned[tuple[str, Tensor]]] = {}

    def add(self, scene: Scene, maps: dict[str, Attribution], record: Record) -> None:
        self._add_statistics(scene, maps, record)
        self._add_pictures(scene, maps, record)

    def _add_statistics(self, scene: Scene, maps: dict[str, Attribution], record: Record) -> None:
        for name, found in maps.items():
            others = [other for other in maps.values() if other is not found]
            statistics = self.summary.of(found, scene.layout.kind, self._previous.get(name), others)
            record.scalars |= {f"{self.prefix}/{name}/{key}": value for key, value in statistics.items()}
            if histogram := Histogram.of(found.values):
                record.histograms[f"{self.prefix}/{name}/histogram"] = histogram
            self._previous[name] = found.heatmap

    def _add_pictures(self, scene: Scene, maps: dict[str, Attribution], record: Record) -> None:
        sheets = Sheets(scene, maps, record.when)
        pictures = {"overview": sheets.overview()} | {f"{name}/heatmaps": sheets.heatmaps(name) for name in maps}
        for name, found in maps.items() if scene.layout.kind == "table" else ():
            runs = self._importance.setdefault(name, Thinned())
            runs.append((record.moment, tables.importance(found.heatmap)))
            moments, shares = zip(*runs.items, strict=True)
            title = f"{record.when}: {name}"
            pictures[f"{name}/importance"] = tables.importance_over_time(title, moments, stack(shares), scene.naming)
        record.pictures |= {f"{self.prefix}/{key}": Picture.of(picture) for key, picture in pictures.items()}
