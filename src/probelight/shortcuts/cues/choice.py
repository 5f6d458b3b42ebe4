"""Which cues each kind of data can have."""

from collections.abc import Callable, Sequence

from torch import Tensor

from probelight.core.layout import Kind, Layout
from probelight.shortcuts.cues import pictures, sound
from probelight.shortcuts.cues.colour import Colour
from probelight.shortcuts.cues.cue import Cue, SampleForm
from probelight.shortcuts.cues.frame import Frame, are_on_blank
from probelight.shortcuts.cues.length import Length
from probelight.shortcuts.cues.texture import Texture, TextureOnBlank
from probelight.shortcuts.cues.values import Boilerplate, CommonValue

NAMES = ("region", "patch", "colour", "texture", "frame", "column", "token", "outside")


def names_for(kind: Kind, declared: bool) -> list[str]:
    """The cues that a kind of data can have. `declared` says that the user has named what is expected."""
    if kind == "text":
        return ["token", "frame"]
    return [*(["column"] if kind == "table" else NAMES[:5]), *["outside"] * declared]


def form_of(layout: Layout, inputs: Tensor) -> SampleForm:
    """A signal with many channels is taken to be a spectrogram."""
    return SampleForm(layout, layout.kind == "signal" and layout.channels_first(inputs).shape[1] >= pictures.SMALLEST)


def cues_for(
    form: SampleForm, samples: Tensor, columns: Sequence[str], words: Callable[[list[int]], list[str]]
) -> list[Cue]:
    kind = form.layout.kind
    if kind == "table":
        return [CommonValue(samples, columns)]
    if kind == "text":
        return [Boilerplate(samples, words), *[Length()] * (samples.shape[-1] > 2)]
    if samples.ndim == 3:
        return [sound.Gain(), Length(), *[sound.Floor(of_waveforms=True)] * (samples.shape[-1] >= sound.SHORTEST)]
    if min(samples.shape[-2:]) < pictures.SMALLEST:
        return []
    levels = pictures.Levels.of(samples)
    on_blank = are_on_blank(samples)
    cues: list[Cue] = [Frame(levels, on_blank), (TextureOnBlank if on_blank else Texture)(levels), Colour(levels)]
    is_oblong_and_grey = samples.ndim == 4 and samples.shape[1] == 1 and samples.shape[2] != samples.shape[3]
    if form.channels_are_rows or is_oblong_and_grey:  # likely a spectrogram
        cues += [sound.Floor(of_waveforms=False), sound.Level(), Length()]
    return cues
