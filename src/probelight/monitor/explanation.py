"""The maps of some samples, and joining those of several batches or ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.outcome import Outcome
from probelight.core.rows import padded_cat


@dataclass(frozen=True)
class Explanation:
    """The maps of some samples, with what is needed to show them."""

    attributions: dict[str, Attribution]
    outcome: Outcome
    inputs: Tensor  # as the model got them; ids for text
    of_predictions: dict[str, Attribution]  # one method's heatmaps for the predicted classes of the mistakes
    beside: dict[str, Tensor]  # the other inputs
    statistics: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by method and name, for each sample

    def with_masks(self) -> Self:
        """The same, with masks that will mark the padding once it is joined to samples of other sizes."""

        def masked(found: Attribution) -> Attribution:
            return (
                found
                if found.mask is not None
                else replace(found, mask=torch.ones_like(found.heatmap, dtype=torch.bool))
            )

        return replace(self, attributions={name: masked(found) for name, found in self.attributions.items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins the explanations of several batches. A method that failed on any of them is left out."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            _by_method([part.attributions for part in parts]),
            Outcome.concatenate([part.outcome for part in parts]),
            padded_cat([part.inputs for part in parts]),
            _by_method([part.of_predictions for part in parts]),
            _common([part.beside for part in parts]),
            {
                name: _common([part.statistics[name] for part in parts])
                for name in _in_all([x.statistics for x in parts])
            },
        )


def _by_method(parts: list[dict[str, Attribution]]) -> dict[str, Attribution]:
    return {name: _joined([part[name] for part in parts]) for name in _in_all(parts)}


def _joined(parts: list[Attribution]) -> Attribution:
    """Joins one method's attributions. A statistic that failed on any part is left out."""
    keys = _in_all([part.measures for part in parts])
    return Attribution.concatenate(
        [replace(part, measures={key: part.measures[key] for key in keys}) for part in parts]
    )


def _common(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: padded_cat([part[key] for part in parts]) for key in _in_all(parts)}


def _in_all(parts: Sequence[Mapping[str, object]]) -> list[str]:
    return [key for key in parts[0] if all(key in part for part in parts)]
