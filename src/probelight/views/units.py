"""Pictures of single units. Each shows the same units at every run: those chosen, or else a layer's first."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from probelight.core.layout import Shape
from probelight.core.messages import ArgumentError, unknown
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.panels import FeatureMapPanel, PatchPanel, UnitPeaks
from probelight.core.rows import spaced
from probelight.execution.features import watch
from probelight.inspection.layers.choice import Layer
from probelight.views.base import Snapshot, View

UNITS = 8


class UnitView(View):
    """A view of single units. `units` maps the names of watched layers to the units to show."""

    kinds = ("image",)

    def __init__(self, units: Mapping[str, Sequence[int]] | None = None) -> None:
        self.units = dict(units or {})

    def chosen(self, snapshot: Snapshot) -> Iterator[tuple[Layer, list[int]]]:
        """Each layer to show, with its units."""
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
    """Each unit's activation over a few samples."""

    name = "feature_maps"
    samples = 6

    @torch.no_grad()
    def show(self, snapshot: Snapshot) -> None:
        chosen, rows = dict(self.chosen(snapshot)), spaced(len(snapshot.annotated), self.samples)
        seen, _ = watch(snapshot.passes, list(chosen), snapshot.passes.inputs[rows], rows)
        for layer, units in chosen.items():
            panel = FeatureMapPanel(layer.name, units, snapshot.annotated.take(rows), seen[layer][:, units])
            snapshot.log(f"{layer.name}/{self.name}", panel)


class TopPatches(UnitView):
    """For each unit, the places in different samples that excite it most. A patch is five of the layer's cells wide."""

    name = "top_patches"
    patches = 8

    def show(self, snapshot: Snapshot) -> None:
        for layer, units in self.chosen(snapshot):
            features, grid, peaks = snapshot.features[layer].cpu(), layer.arrangement.grid, []
            for unit in units:
                rows = features.peak[:, unit].topk(min(self.patches, len(snapshot.annotated))).indices
                cells = torch.stack(torch.unravel_index(features.peak_at[rows, unit], grid), 1).tolist()
                dead = bool(features.peak[:, unit].max() == features.low[:, unit].min())
                peaks.append(UnitPeaks(unit, rows.tolist(), cells, dead))
            panel = PatchPanel(layer.name, peaks, _crops(snapshot.annotated, peaks, grid), snapshot.annotated.naming)
            snapshot.log(f"{layer.name}/{self.name}", panel)


def _crops(annotated: AnnotatedSamples, peaks: list[UnitPeaks], grid: Shape) -> Tensor:
    """Cuts the patches out where the samples are, so that only they are brought from a device."""
    images = annotated.layout.channels_first(annotated.inputs)
    height, width = images.shape[2:]
    crops = [
        images[row, :, _around(y, grid[0], height), _around(x, grid[1], width)]
        for own in peaks
        for row, (y, x) in zip(own.rows, own.cells, strict=True)
    ]
    return torch.unflatten(torch.stack(crops), 0, (len(peaks), -1))


def _around(cell: int, cells: int, pixels: int) -> slice:
    """The pixels of the five cells around `cell`, along one axis."""
    size = min(max(round(5 * pixels / cells), pixels // 8), pixels)
    start = min(max(round((cell + 0.5) * pixels / cells - size / 2), 0), pixels - size)
    return slice(start, start + size)
