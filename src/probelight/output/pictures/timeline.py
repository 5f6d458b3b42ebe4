"""Samples against epochs in one picture, whose size does not grow with the run."""

from PIL import Image

from probelight.core.rows import spaced
from probelight.output.pictures.colours import is_signed
from probelight.output.pictures.legends import Legend
from probelight.output.pictures.mosaics import mosaic
from probelight.output.pictures.sheets import Sheets
from probelight.output.pictures.thinning import Thinned

SAMPLES, RUNS = 8, 10
WIDE_SAMPLES, WIDE_RUNS = 6, 4  # where tiles hold text or curves, and cannot be shrunk


class Timeline:
    """Keeps one method's tiles of a few samples at a few runs, and draws them as a grid."""

    def __init__(self, kind: str) -> None:
        self._small = kind == "image"
        self.runs: Thinned[tuple[str, list[Image.Image]]] = Thinned(RUNS if self._small else WIDE_RUNS)

    def add(self, tick: str, sheets: Sheets, method: str) -> None:
        self.runs.append((tick, self._some(sheets.maps[method])))

    def picture(self, sheets: Sheets, method: str) -> Image.Image:
        inputs = [("input", self._some(sheets.inputs))] if sheets.inputs and self._small else []
        headings, columns = zip(*inputs, *self.runs.items, strict=True)
        names = [sheets.captions[row].label for row in self._rows(len(sheets.captions))]
        rows = list(zip(names, zip(*columns, strict=True), strict=True))
        subtitle, signed = f"{sheets.explains} Each column is an epoch.", is_signed(sheets.attributions[method])
        return mosaic(Legend(f"{method} over the training", subtitle, [signed]), rows, headings)

    def _rows(self, count: int) -> list[int]:
        return spaced(count, SAMPLES if self._small else WIDE_SAMPLES)

    def _some(self, tiles: list[Image.Image]) -> list[Image.Image]:
        """The tiles of the samples that the timeline shows. Those of images are halved."""
        return [tiles[row].reduce(2) if self._small else tiles[row] for row in self._rows(len(tiles))]
