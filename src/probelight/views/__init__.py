"""Views of what the layers have learned, for `RepresentationMonitor`."""

from probelight.views.base import View
from probelight.views.concepts import Concepts
from probelight.views.dead_units import DeadUnits
from probelight.views.embedding import EmbeddingMap
from probelight.views.filters import Filters
from probelight.views.linear_probe import LinearProbe
from probelight.views.preferred_inputs import ClassImages, UnitImages
from probelight.views.proxy_tree import ProxyTree
from probelight.views.similarity import Similarity
from probelight.views.units import FeatureMaps, TopPatches

__all__ = [
    "ClassImages",
    "Concepts",
    "DeadUnits",
    "EmbeddingMap",
    "FeatureMaps",
    "Filters",
    "LinearProbe",
    "ProxyTree",
    "Similarity",
    "TopPatches",
    "UnitImages",
    "View",
]
