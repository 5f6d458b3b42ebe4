"""Pictures of single units. Each shows the same units at every run: those chosen, or else a layer's first."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from PIL import Image

from probelight.engine.features import watch
from probelight.engine.layers import Layer
from probelight.engine.rows import spaced
from probelight.messages import ArgumentError, unknown
from probelight.render.colours import colourise, scaled
from probelight.render.images import fitted, natural_colours
from probelight.render.mosaics import mosaic, tiles_of
from probelight.views.base import Snapshot, View

UNITS = 8
SIDE = 72


class UnitView(View):
    """`units` maps the names of watched layers to their units."""

    kinds = ("image",)

    def __init__(self, units: Mapping[str, Sequence[int]] | None = None) -> None:
        self.units = dict(units or {})

    def chosen(self, snapshot: Snapshot) -> Iterator[tuple[Layer, list[int]]]:
        spatial = {layer.name: layer for layer in snapshot.features if len(layer.arrangement.grid) == 2}
        for name in self.units or spatial:
            if name not in spatial:
                raise unknown("layer with a grid among the watched `layers`", name, spatial)
            count = snapshot.features[spatial[name]].mean.shape[1]
            units = list(self.units.get(name, range(min(UNITS, count))))
            if not units or not all(0 <= unit < count for unit in units):
                raise ArgumentError(f"`units` {units} are out of range: {name} has {count}, from 0.")
            yield spatial[name], units


class FeatureMaps(UnitView):
    name = "feature_maps"
    samples = 6

    @torch.no_grad()
    def show(self, snapshot: Snapshot) -> None:
        passes, scene, chosen = snapshot.passes, snapshot.scene, dict(self.chosen(snapshot))
        rows = spaced(len(scene), self.samples)
        seen, _ = watch(passes, list(chosen), passes.inputs[rows], rows)
        inputs = tiles_of(
            natural_colours(scene.layout.channels_first(scene.inputs[rows]), scene.naming.normalisation), SIDE
        )
        for layer, units in chosen.items():
            maps = seen[layer][:, units].cpu()
            signed = bool((maps < 0).any())
            levels = scaled(fitted(maps, SIDE).transpose(0, 1)).transpose(0, 1)
            lines = [
                (scene.caption(row).label, [image, *map(Image.fromarray, colours)])
                for row, image, colours in zip(rows, inputs, colourise(levels, signed), strict=True)
            ]
            title = f"{snapshot.record.when}: feature maps of {layer.name}"
            headings = ["input", *(f"unit {unit}" for unit in units)]
            snapshot.log(f"{layer.name}/feature_maps", mosaic(title, "Each unit has its own scale.", lines, headings))


class TopPatches(UnitView):
    """For each unit, the places in different samples that excite it most. A patch is five of the layer's cells wide."""

    name = "top_patches"
    patches = 8

    def show(self, snapshot: Snapshot) -> None:
        scene = snapshot.scene
        images = scene.layout.channels_first(scene.inputs)
        for layer, units in self.chosen(snapshot):
            features, grid, lines = snapshot.features[layer], layer.arrangement.grid, []
            for unit in units:
                rows = features.peak[:, unit].topk(min(self.patches, len(scene))).indices
                places = torch.stack(torch.unravel_index(features.peak_at[rows, unit], grid), 1).tolist()
                whole = natural_colours(images[rows], scene.naming.normalisation)
                crops = [
                    image[:, *map(_around, place, grid, image.shape[1:])]
                    for image, place in zip(whole, places, strict=True)
                ]
                dead = features.peak[:, unit].max() == features.low[:, unit].min()
                lines.append((f"unit {unit}{' (dead)' * bool(dead)}", tiles_of(torch.stack(crops) * ~dead, SIDE)))
            title = f"{snapshot.record.when}: what excites {layer.name}"
            snapshot.log(f"{layer.name}/top_patches", mosaic(title, "The strongest first, one from a sample.", lines))


def _around(cell: int, cells: int, pixels: int) -> slice:
    size = min(max(round(5 * pixels / cells), pixels // 8), pixels)
    start = min(max(round((cell + 0.5) * pixels / cells - size / 2), 0), pixels - size)
    return slice(start, start + size)
