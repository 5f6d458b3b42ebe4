"""The statistics that are logged for each method."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from probelight import metrics
from probelight.engine.attribution import Attribution
from probelight.engine.layout import Kind
from probelight.messages import ArgumentError, unknown
from probelight.metrics.statistics import Statistic

MetricSpec = str | Statistic

FREE: tuple[type[Statistic], ...] = (
    metrics.Entropy,
    metrics.Gini,
    metrics.BorderMass,
    metrics.Magnitude,
    metrics.Drift,
    metrics.Agreement,
    metrics.CompletenessError,
    metrics.SamplingError,
    metrics.RSquared,
    metrics.EmptyFraction,
    metrics.NonFiniteFraction,
)


class Summary:
    def __init__(self, extra: MetricSpec | Sequence[MetricSpec] | None) -> None:
        self.statistics = {kind.name: kind() for kind in FREE}
        for spec in [extra] if isinstance(extra, str | Statistic) else extra or []:
            if isinstance(spec, Statistic):
                self.statistics[spec.name] = copy.deepcopy(spec)
            elif not isinstance(spec, str):
                raise ArgumentError(f"`metrics` takes names and `probelight.metrics.Statistic` objects, not {spec!r}.")
            elif spec not in self.statistics:
                raise unknown("metric", spec, self.statistics)
        for statistic in self.statistics.values():
            statistic._to_sync = statistic.sync_on_compute = False  # one rank computes these, for all samples

    def of(
        self, maps: Attribution, kind: Kind, previous: Tensor | None, others: Sequence[Attribution]
    ) -> dict[str, float]:
        """The statistics that have a value for these maps."""
        compared: Mapping[str, Sequence[Any]] = {"drift": [] if previous is None else [previous], "agreement": others}
        values = {}
        for name, statistic in self.statistics.items():
            if (name in compared and not compared[name]) or (name == "border_mass" and kind in ("table", "text")):
                continue
            statistic.reset()
            statistic.update(maps, *compared.get(name, ()))
            values[name] = float(statistic.compute())
        return {name: value for name, value in values.items() if math.isfinite(value)}
