"""The pictures and captions of each saved run, as the page's script takes them."""

import base64
import io
from dataclasses import asdict
from typing import Any

from PIL import Image
from torch import Tensor

from probelight.output.history.reading import Entry
from probelight.output.pictures.colours import PAPER, is_signed
from probelight.output.pictures.sheets import Sheets

QUALITIES = (85, 70, 50, 30)
ACROSS = 8


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


class Frames:
    """Draws entries as frames, one for each position of the page's slider.

    `budget` is the number of bytes that the pictures of one entry may take.
    """

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.inputs: dict[str, dict[str, Any]] = {}  # shared by the entries that have the same samples
        self._last: dict[str, tuple[str | None, Tensor]] = {}

    def of(self, entry: Entry) -> dict[str, Any]:
        """An entry's frame, as data for JSON."""
        probes = {name: self._probe(entry, name, self.budget / len(entry.probes)) for name in entry.probes}
        return {
            "when": str(entry.moment),
            "epoch": entry.epoch,
            "stage": entry.stage,
            "step": entry.step,
            "probes": probes,
        }

    def _probe(self, entry: Entry, name: str, budget: float) -> dict[str, Any]:
        """One probe's captions and maps. Its inputs go to `self.inputs`, so that the page holds them once."""
        file, last = entry.inputs_file(name), self._last.get(name)
        annotated, maps = entry.annotated(name, last[1] if last and last[0] == file else None), entry.heatmaps(name)
        self._last[name] = (file, annotated.inputs)
        sheets = Sheets(annotated, maps, "", of_predictions=entry.of_predictions(name))
        # A volume shows other slices at each run.
        key = f"{file}-{len(self.inputs)}" if annotated.layout.kind == "volume" else str(file)
        budget /= len(maps) + len(sheets.maps_of_mistakes) + (key not in self.inputs)
        if sheets.inputs and key not in self.inputs:
            self.inputs[key] = _sprite(sheets.inputs, budget)
        columns = sheets.annotated.columns()
        classes = columns.get("label", columns.get("prediction", []))
        return {
            "samples": file,
            "inputs": key if sheets.inputs else None,
            "captions": [asdict(caption) for caption in sheets.captions],
            "classes": [one for one in classes if isinstance(one, str)],
            "maps": {
                method: _sprite(tiles, budget) | {"signed": is_signed(maps[method]), "trust": sheets.trust[method]}
                for method, tiles in sheets.maps.items()
            },
            "mapsOfMistakes": {method: _sprite(tiles, budget) for method, tiles in sheets.maps_of_mistakes.items()},
            "explains": sheets.explains,
        }


def _sprite(tiles: list[Image.Image], budget: float) -> dict[str, Any]:
    """Packs the tiles into one JPEG, and lowers its quality and then its size until it fits `budget` bytes."""
    (width, height), across = tiles[0].size, min(ACROSS, len(tiles))
    down = -(-len(tiles) // across)
    sheet = Image.new("RGB", (width * across, height * down), PAPER)
    for place, tile in enumerate(tiles):
        sheet.paste(tile, (place % across * width, place // across * height))
    while True:
        for quality in QUALITIES:
            sheet.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
            if jpeg.tell() <= budget or min(sheet.size) < 16:
                return {
                    "url": data_url(jpeg.getvalue(), "jpeg"),
                    "width": width,
                    "height": height,
                    "across": across,
                    "down": down,
                }
        sheet = sheet.reduce(2)
