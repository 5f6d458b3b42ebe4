"""Statistics of attribution maps: torchmetrics classes over the pure functions in `functional`."""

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
    "BorderMass",
    "CompletenessError",
    "Drift",
    "EmptyFraction",
    "Entropy",
    "Gini",
    "Magnitude",
    "NonFiniteFraction",
    "RSquared",
    "SamplingError",
    "Statistic",
]
