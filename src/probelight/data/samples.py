"""What is asked of a source of samples, and what it gives."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.data.probe import Probe


@dataclass(frozen=True)
class Samples:
    """The first `size` samples of `batch` are the probe. The rest are the background."""

    batch: Batch
    size: int
    index: list[int] | None
    transformed: bool = False  # the batch hooks have been applied

    @cached_property
    def fingerprint(self) -> str:
        """Tells whether two runs had the same samples, and reveals nothing of them."""
        digest = hashlib.sha256()
        for _, leaf in trees.leaves(self.batch.tree):
            if isinstance(leaf, Tensor) and not leaf.is_sparse:
                digest.update(leaf.flatten().contiguous().view(torch.uint8).numpy().data)
            elif isinstance(leaf, str):
                digest.update(leaf.encode(errors="replace"))
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Request:
    probe: Probe
    background: int
    label: str | int | None
    seed: int
    fresh: bool = False  # other samples at every run
