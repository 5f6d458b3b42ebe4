"""The pictures that show how a probe's maps change over the training."""

from collections.abc import Iterable

import torch
from PIL import Image
from torch import Tensor

from probelight.core.results.moment import Moment
from probelight.output.history.reading import Entry
from probelight.output.pictures.sheets import Sheets
from probelight.output.pictures.thinning import Thinned
from probelight.output.pictures.tiles import tables
from probelight.output.pictures.timeline import Timeline


class Timelines:
    """Keeps a few earlier runs of each method: their tiles, and for tables each feature's importance."""

    def __init__(self) -> None:
        self._tiles: dict[str, Timeline] = {}
        self._importance: dict[str, Thinned[tuple[str, Tensor]]] = {}

    def __bool__(self) -> bool:
        return bool(self._tiles)

    def add(self, sheets: Sheets, moment: Moment) -> None:
        """Adds a run's maps."""
        kind = sheets.annotated.layout.kind
        for name, found in sheets.attributions.items():
            self._tiles.setdefault(name, Timeline(kind)).add(moment.tick, sheets, name)
            if kind == "table":
                self._importance.setdefault(name, Thinned()).append((moment.tick, tables.importance(found.heatmap)))

    def add_saved(self, entries: Iterable[Entry], probe: str) -> None:
        """Adds the runs that the history holds from before a resume."""
        for entry in entries:
            self.add(Sheets(entry.annotated(probe), entry.heatmaps(probe), ""), entry.moment)

    def pictures(self, sheets: Sheets, method: str) -> dict[str, Image.Image]:
        """A method's timeline, and for tables its chart of feature importance, by key."""
        pictures = {f"{method}/timeline": self._tiles[method].picture(sheets, method)}
        if method in self._importance:
            ticks, shares = zip(*self._importance[method].items, strict=True)
            pictures[f"{method}/importance"] = tables.importance_over_time(
                f"{sheets.when}: {method}",
                sheets.annotated.explained(),
                ticks,
                torch.stack(shares),
                sheets.annotated.naming,
            )
        return pictures
