"""What the views and the detector want shown, as plain data. `output/pictures/panels.py` draws each."""

from dataclasses import dataclass

from torch import Tensor

from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.naming import Naming


@dataclass(frozen=True)
class FilterPanel:
    layer: str
    weights: Tensor  # (filters, channels, height, width)


@dataclass(frozen=True)
class FeatureMapPanel:
    layer: str
    units: list[int]
    samples: AnnotatedSamples
    maps: Tensor  # (samples, units, *layer grid)


@dataclass(frozen=True)
class UnitPeaks:
    """The samples that excite one unit most, and the cell of the layer's grid where each does."""

    unit: int
    rows: list[int]
    cells: list[list[int]]
    dead: bool


@dataclass(frozen=True)
class PatchPanel:
    layer: str
    peaks: list[UnitPeaks]
    crops: Tensor  # (units, patches, channels, height, width)
    naming: Naming


@dataclass(frozen=True)
class PreferredInputPanel:
    names: list[str]
    images: Tensor  # (names, channels, height, width)


@dataclass(frozen=True)
class EmbeddingPanel:
    layer: str
    samples: AnnotatedSamples
    points: Tensor  # (samples, 2)
    variance: float  # the share of it that the points show
    vectors: Tensor  # for the projector


@dataclass(frozen=True)
class EvidencePanel:
    """Samples as they are, each followed by its version with the cue swapped."""

    region: str
    effect: float
    uncertainty: float
    samples: AnnotatedSamples


Panel = FilterPanel | FeatureMapPanel | PatchPanel | PreferredInputPanel | EmbeddingPanel | EvidencePanel
