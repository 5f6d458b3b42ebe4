"""Finding the labels in a batch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import unknown
from probelight.core.trees import Path
from probelight.inspection import names


def label_fields(
    batch: Batch, wanted: Hashable | None = None, is_spare: Callable[[Tensor], bool] = lambda _: True
) -> dict[Path, Tensor]:
    """The fields that may be labels: the one named `wanted`, else those named like labels, else the spare ones."""
    fields = batch.tensors
    if wanted is not None:
        chosen = {path: field for path, field in fields.items() if wanted in (trees.dotted(path), *path[-1:])}
        if not chosen:
            raise unknown("label", str(wanted), map(trees.dotted, fields))
        return chosen
    named = {path: field for path, field in fields.items() if path and names.is_label(path[-1])}
    return named or {
        path: field for path, field in fields.items() if path and not names.is_identifier(path[-1]) and is_spare(field)
    }


def classes_in(batch: Batch, wanted: Hashable | None = None) -> list[int] | None:
    """The class of each sample, as far as the batch alone tells."""
    guesses = []
    for field in label_fields(batch, wanted).values():
        rows = field.reshape(batch.size, -1)
        if rows.shape[1] == 1 and bool((rows == rows.long()).all()):
            guesses.append(rows[:, 0].long().tolist())
        elif field.ndim == 2 and is_distribution(rows):
            guesses.append(rows.float().argmax(1).tolist())
    return min(guesses, key=lambda classes: len(set(classes)), default=None)  # ids never repeat; classes do


def is_distribution(rows: Tensor) -> bool:
    """Whether these are one-hot or soft labels."""
    rows = rows.float()
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.02).all())


def same_numbers(tensor: Tensor, other: Any) -> bool:
    """Whether two tensors hold the same numbers in the same order, whatever their shapes and types."""
    if not isinstance(other, Tensor) or other.numel() != tensor.numel():
        return False
    first, second = (x.flatten().to(tensor.device, torch.float32) for x in (tensor, other))
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
