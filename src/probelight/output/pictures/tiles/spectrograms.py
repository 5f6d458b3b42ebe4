"""Tiles for spectrograms: time runs to the right, and low frequencies are at the bottom."""

from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from probelight.core.attribution import Attribution
from probelight.core.results.annotated import AnnotatedSamples
from probelight.output.pictures.colours import is_signed, scaled
from probelight.output.pictures.tiles.images import as_pixels, overlays, smoothed, stretched

SIZE = (128, 256)


class SpectrogramTiles:
    """Draws each map over the grey spectrogram."""

    def __init__(self, annotated: AnnotatedSamples) -> None:
        self.layout, self.shape = annotated.layout, annotated.inputs.shape
        levels = self._upright(annotated.inputs.float().nan_to_num(0, 0, 0))
        if levels.min() >= 0 and levels.max() > 30 * levels.median():  # a power, of which only the peaks would show
            levels = (levels + 1e-6 * levels.max()).log()
        self.images = stretched(_resized(levels))

    def inputs(self) -> list[Image.Image]:
        return [Image.fromarray(image) for image in as_pixels(self.images)]

    def maps(self, attribution: Attribution) -> list[Image.Image]:
        evidence = self.layout.like_input(attribution.evidence[:, None].float())
        if self.layout.kind == "signal" and attribution.values.shape == self.shape:  # the frequencies are its channels
            evidence = attribution.values.float() if is_signed(attribution) else attribution.values.float().abs()
        levels = scaled(_resized(smoothed(self._upright(evidence)))[:, 0])
        return overlays(self.images, levels, is_signed(attribution))

    def _upright(self, values: Tensor) -> Tensor:
        """Input-shaped values as `(batch, 1, frequencies downwards, time)`."""
        assert self.layout.frequency_axis is not None
        is_time_first = self.layout.frequency_axis == max(axis for axis, size in enumerate(self.shape) if size > 1)
        if self.layout.kind == "image":
            values = self.layout.channels_first(values).mean(1)
        return (values.mT if is_time_first else values).flip(1)[:, None]


def _resized(images: Tensor) -> Tensor:
    return F.interpolate(images, SIZE, mode="bilinear", antialias=True)
