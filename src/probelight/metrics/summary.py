"""The statistics that are logged for each method."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from probelight import metrics
from probelight.core.arguments import listed
from probelight.core.attribution import Attribution
from probelight.core.messages import ArgumentError, unknown
from probelight.core.outcome import Outcome
from probelight.metrics.functional import where_usable
from probelight.metrics.groups import Grouped, PerClass, RightAndWrong
from probelight.metrics.on_model import Curve, ModelStatistic
from probelight.metrics.statistics import Statistic

MetricSpec = str | Statistic | Grouped

_EXPORTED = [getattr(metrics, name) for name in metrics.__all__]
BY_NAME: dict[str, type[Statistic]] = {kind.name: kind for kind in _EXPORTED if hasattr(kind, "name")}
FREE = [name for name, kind in BY_NAME.items() if kind.__module__ == Statistic.__module__]
GROUPINGS = {"per_class": PerClass, "right_and_wrong": RightAndWrong}


class Summary:
    """The statistics of a callback: all that need no passes, faithfulness, and those that `extra` asks for."""

    def __init__(self, extra: MetricSpec | Sequence[MetricSpec] | None, faithfulness: bool = True) -> None:
        self.statistics = {name: BY_NAME[name]() for name in [metrics.Faithfulness.name] * faithfulness + FREE}
        self.groupings: list[tuple[str, type[Grouped]]] = []
        configured: set[str] = set()
        for spec in listed(extra):
            built = _build(spec)
            statistic = built.statistic if isinstance(built, Grouped) else built
            if isinstance(spec, Statistic):
                if spec.name in configured:
                    raise ArgumentError(f"Two metrics are named {spec.name!r}. Set another `name` attribute on one.")
                configured.add(spec.name)
            if isinstance(spec, Statistic) or (isinstance(spec, Grouped) and statistic.name not in configured):
                self.statistics[statistic.name] = statistic
            self.statistics.setdefault(statistic.name, statistic)
            if isinstance(built, Grouped):
                self.groupings.append((statistic.name, type(built)))

    @property
    def on_model(self) -> list[ModelStatistic]:
        return [statistic for statistic in self.statistics.values() if isinstance(statistic, ModelStatistic)]

    def wants(self, context: str) -> bool:
        """Whether any statistic has this `compares_with`."""
        return any(statistic.compares_with == context for statistic in self.statistics.values())

    def per_sample(self, maps: Attribution, context: Mapping[str, Sequence[Any]], on_device: bool) -> dict[str, Tensor]:
        """The values of our free statistics `on_device`, or else of the others, which get maps on the CPU.

        `context` holds the arguments for each `compares_with`.
        """
        values: dict[str, Tensor] = {}
        for name, statistic in self.statistics.items():
            if (name in FREE and type(statistic) is BY_NAME[name]) != on_device:
                continue
            others = context.get(statistic.compares_with, ()) if statistic.compares_with else ()
            if others or statistic.compares_with is None:
                values[name] = statistic.per_sample(maps, *others).float()
            if isinstance(statistic, Curve):
                values[f"{name}_random"] = where_usable(maps.heatmap, maps.measures.get(f"{name}_random"))
        return values

    def means(self, values: dict[str, Tensor], outcome: Outcome) -> dict[str, float]:
        """The finite means to log, over all samples and for each requested group."""
        values = dict(values)
        for name, grouping in self.groupings:
            if name in values:
                groups = grouping.groups(outcome.label, outcome.prediction, outcome.mistaken)
                values |= {f"{name}/{group}": values[name][rows] for group, rows in groups.items()}
        means = {name: float(each[each.isfinite()].mean()) for name, each in values.items()}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _build(spec: object) -> Statistic | Grouped:
    if isinstance(spec, Statistic | Grouped):
        return copy.deepcopy(spec)
    if not isinstance(spec, str):
        raise ArgumentError(f"`metrics` takes names and objects from `probelight.metrics`, not {spec!r}.")
    grouping, _, name = spec.rpartition(":")
    if name not in BY_NAME:
        raise unknown("metric", name, BY_NAME)
    if grouping and grouping not in GROUPINGS:
        raise unknown("grouping", grouping, GROUPINGS)
    return GROUPINGS[grouping](BY_NAME[name]()) if grouping else BY_NAME[name]()
