"""Wrappers that compute any statistic separately for groups of samples."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from probelight.core import trees
from probelight.core.attribution import Attribution
from probelight.core.batch import Batch
from probelight.core.messages import ArgumentError
from probelight.core.outcome import NO_LABEL
from probelight.metrics.statistics import Statistic


class Grouped(Metric):
    """A statistic by group. `update` takes what the statistic takes, and `compute` gives a value for each group."""

    full_state_update = True

    def __init__(self, statistic: Statistic) -> None:
        super().__init__()
        if not isinstance(statistic, Statistic):
            raise ArgumentError(f"{type(self).__name__} takes a statistic, such as `Gini()`, not {statistic!r}.")
        self.statistic = statistic
        self.parts = nn.ModuleDict()

    @staticmethod
    def groups(label: Tensor | None, prediction: Tensor | None, mistaken: Tensor | None) -> dict[str, Tensor]:
        """A boolean mask over the samples for each group's name."""
        raise NotImplementedError

    def update(self, maps: Attribution, *others: Any, labels: Tensor | None = None, **options: Any) -> None:
        """Adds a batch. Pass `labels` with maps from `explain`, which have none. `options` go to the statistic."""
        label = maps.label if labels is None else labels.to(maps.heatmap.device)
        mistaken = None if label is None or maps.prediction is None else label != maps.prediction
        for group, chosen in self.groups(label, maps.prediction, mistaken).items():
            rows = chosen.nonzero()[:, 0].tolist()
            if rows:
                if group not in self.parts:
                    self.parts[group] = self.statistic.clone()
                part: Any = self.parts[group]
                part.update(
                    maps.take(rows),
                    *(_take(other, rows, len(chosen)) for other in others),
                    **{name: _take(option, rows, len(chosen)) for name, option in options.items()},
                )

    def compute(self) -> dict[str, Tensor]:
        parts: Any = self.parts
        return {group: part.compute() for group, part in parts.items()}

    def reset(self) -> None:
        super().reset()
        self.parts.clear()


class PerClass(Grouped):
    """A statistic for each label, or for each predicted class if there are no labels."""

    @staticmethod
    def groups(label: Tensor | None, prediction: Tensor | None, mistaken: Tensor | None) -> dict[str, Tensor]:
        classes = prediction if label is None else label
        if classes is None or classes.is_floating_point():
            return {}
        return {f"class_{number}": classes == number for number in torch.unique(classes).tolist() if number != NO_LABEL}


class RightAndWrong(Grouped):
    """A statistic for the right predictions and for the wrong ones."""

    @staticmethod
    def groups(label: Tensor | None, prediction: Tensor | None, mistaken: Tensor | None) -> dict[str, Tensor]:
        return (
            {} if mistaken is None or label is None else {"right": ~mistaken & (label != NO_LABEL), "wrong": mistaken}
        )


def _take(other: Any, rows: list[int], size: int) -> Any:
    """Selects `rows` from an argument of `update`, if it has a row for each sample."""
    if isinstance(other, Attribution):
        return other.take(rows)
    return Batch.of(other, size).take(rows).tree if trees.tensors(other) and not hasattr(other, "attribute") else other
