"""The statistics as torchmetrics classes. `update` takes an `Attribution`, or heatmaps `(batch, *grid)`."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from probelight.core.attribution import Attribution
from probelight.metrics import functional

Maps = Attribution | Tensor


class Statistic(Metric):
    """The mean of `per_sample` over the samples for which it is finite, and NaN if there are none."""

    name: str
    compares_with: ClassVar[str | None] = None  # what a callback passes after the maps: "previous", "others" or "masks"
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def per_sample(self, maps: Attribution, *others: Any) -> Tensor:
        raise NotImplementedError

    def update(self, maps: Maps, *others: Any) -> None:
        self.add(self.per_sample(as_attribution(maps), *others))

    def add(self, values: Tensor) -> None:
        """Accumulates the finite ones of these per-sample values."""
        values = values.to(self.total)
        self.total += values[values.isfinite()].sum()
        self.count += values.isfinite().sum()

    def compute(self) -> Tensor:
        return self.total / self.count


def as_attribution(maps: Maps) -> Attribution:
    """Wraps bare heatmaps in an `Attribution`."""
    return maps if isinstance(maps, Attribution) else Attribution(maps, maps)


class Entropy(Statistic):
    """How spread out a map is: 0 for a single point, 1 for a uniform map."""

    name = "entropy"

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.entropy(maps.heatmap, maps.mask)


class Gini(Statistic):
    """How concentrated a map is: 0 for a uniform map, nearly 1 for a single point."""

    name = "gini"

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.gini(maps.heatmap, maps.mask)


class BorderMass(Statistic):
    """The fraction of a map that lies in the outer tenth of any axis."""

    name = "border_mass"

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.border_mass(maps.heatmap, maps.mask)


class Magnitude(Statistic):
    """The mean of a map, in the method's own units."""

    name = "magnitude"

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.magnitude(maps.heatmap, maps.mask)


class Drift(Statistic):
    """The fraction of a map that has moved since an earlier one. Call `update(maps, previous)`."""

    name, compares_with = "drift", "previous"

    def per_sample(self, maps: Attribution, *others: Maps) -> Tensor:
        (previous,) = others
        return functional.drift(maps.heatmap, as_attribution(previous).heatmap)


class Agreement(Statistic):
    """The mean correlation with the maps of other methods. Call `update(maps, *others)`."""

    name, compares_with = "agreement", "others"

    def per_sample(self, maps: Attribution, *others: Maps) -> Tensor:
        each = [functional.agreement(maps.heatmap, as_attribution(other).heatmap, maps.mask) for other in others]
        return torch.stack(each).nanmean(0)


class _Reported(Statistic):
    """A figure that the method reports itself, in the `Attribution` field of this name."""

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.where_usable(maps.heatmap, getattr(maps, self.name))


class CompletenessError(_Reported):
    """The gap between the sum of the values and the change in the score, relative to that change."""

    name = "completeness_error"


class SamplingError(_Reported):
    """The estimated distance of the values from those of an unlimited budget, relative to their norm."""

    name = "sampling_error"


class RSquared(_Reported):
    """The fraction of the score's variance that LIME's linear proxy explains."""

    name = "r_squared"


class EmptyFraction(Statistic):
    """The fraction of maps that are all zero."""

    name = "empty_fraction"

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.is_empty(maps.heatmap)


class NonFiniteFraction(Statistic):
    """The fraction of maps that hold NaN or infinity."""

    name = "nonfinite_fraction"

    def per_sample(self, maps: Attribution, *_: Any) -> Tensor:
        return functional.is_nonfinite(maps.heatmap)
