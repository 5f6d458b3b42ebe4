"""What is asked of a source of samples, and what it gives."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.data.probe import Probe

# Samples as the loader yields them, as the step gets them after the batch hooks, or as the model really got them.
Form = Literal["loader", "step", "model"]


@dataclass(frozen=True)
class Samples:
    """A probe, which is the first `size` samples of `batch`, and then its background."""

    batch: Batch
    size: int
    index: list[int] | None
    form: Form = "loader"
    other_sizes: "tuple[Samples, ...]" = ()  # more of the probe, which cannot be joined to it

    @property
    def contents(self) -> list[Any]:
        return [group.batch.tree for group in (self, *self.other_sizes)]

    @cached_property
    def fingerprint(self) -> str:
        """A digest that tells whether two runs had the same samples, and reveals nothing of them."""
        digest = hashlib.sha256()
        for _, leaf in trees.leaves(self.contents):
            if isinstance(leaf, Tensor) and not leaf.is_sparse:
                digest.update(leaf.flatten().contiguous().view(torch.uint8).numpy().data)
            elif isinstance(leaf, str):
                digest.update(leaf.encode(errors="replace"))
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Request:
    """Which samples a callback needs."""

    probe: Probe
    background: int
    label: str | int | None
    seed: int
    fresh: bool = False  # other samples at every run
    any_size: bool = False  # else only those of the commonest size
