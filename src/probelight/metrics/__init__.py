"""Statistics of attribution maps: torchmetrics classes over the pure functions in `functional`."""

from probelight.metrics.faithfulness import Faithfulness
from probelight.metrics.groups import PerClass, RightAndWrong
from probelight.metrics.localisation import GrabCut, IoU, MassInside, PointingGame
from probelight.metrics.on_model import AverageDrop, Deletion, Infidelity, Insertion, Randomization, Sensitivity
from probelight.metrics.statistics import (
    Agreement,
    BorderMass,
    CompletenessError,
    Drift,
    EmptyFraction,
    Entropy,
    Gini,
    Magnitude,
    NonFiniteFraction,
    RSquared,
    SamplingError,
    Statistic,
)

__all__ = [
    "Agreement",
    "AverageDrop",
    "BorderMass",
    "CompletenessError",
    "Deletion",
    "Drift",
    "EmptyFraction",
    "Entropy",
    "Faithfulness",
    "Gini",
    "GrabCut",
    "Infidelity",
    "Insertion",
    "IoU",
    "Magnitude",
    "MassInside",
    "NonFiniteFraction",
    "PerClass",
    "PointingGame",
    "RSquared",
    "Randomization",
    "RightAndWrong",
    "SamplingError",
    "Sensitivity",
    "Statistic",
]
