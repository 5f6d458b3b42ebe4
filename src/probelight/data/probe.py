"""The user's description of which samples to explain."""

import operator
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from probelight.core import trees
from probelight.core.arguments import loaded
from probelight.core.batch import Batch
from probelight.core.config import checked_name
from probelight.core.messages import ArgumentError, require_count

DEFAULT_SIZE = 16
WORST_AMONG = 512


class Probe:
    """The samples that are explained at every run. Give one of `size`, `indices` and `batch`.

    Args:
        size: this many validation samples, spread over the classes.
        indices: these samples of the validation data set.
        batch: a batch of your own, in the form that the validation loader yields.
        worst: at each run, this many samples with the worst loss among `size`, which is then 512 by default.
        loader: which of several validation loaders the samples, and SHAP's background, come from.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        indices: Iterable[int] | None = None,
        batch: Any = None,
        worst: int | None = None,
        loader: int = 0,
    ) -> None:
        if sum(given is not None for given in (size, indices, batch)) > 1:
            raise ArgumentError("A Probe takes one of `size`, `indices` and `batch`, not several.")
        self.loader = require_count("loader", loader, least=0)
        self.indices = None if indices is None else _whole_numbers(indices)
        batch = loaded("batch", batch)
        # A copy, so that the probe stays the same whatever becomes of the user's tensors.
        self.batch = (
            None if batch is None else Batch.from_loader(trees.map_tensors(batch, lambda x: x.detach().cpu().clone()))
        )
        if self.indices is not None:
            size = len(self.indices)
        elif self.batch is not None:
            size = self.batch.size
        if size == 0:
            raise ArgumentError("The probe is empty. Give `size`, `indices` or `batch` at least one sample.")
        self.worst = None if worst is None else require_count("worst", worst)
        self.size = require_count("size", (WORST_AMONG if worst else DEFAULT_SIZE) if size is None else size)

    @property
    def is_explicit(self) -> bool:
        return self.indices is not None or self.batch is not None


ProbeSpec = int | Probe | Mapping[str, int | Probe]


def named_probes(spec: ProbeSpec) -> dict[str, Probe]:
    """The probes by name. A single one has the empty name."""
    if not isinstance(spec, Mapping):
        return {"": as_probe(spec)}
    if not spec:
        raise ArgumentError("`probe` is an empty mapping. Give it at least one named probe.")
    return {checked_name("A probe's name", name): as_probe(probe) for name, probe in spec.items()}


def as_probe(spec: object) -> Probe:
    if not isinstance(spec, Integral | Probe):
        raise ArgumentError(
            f"`probe` takes a count, a Probe or a mapping of names to those, not a {type(spec).__name__}. "
            "Pass samples as `Probe(batch=...)` and indices as `Probe(indices=...)`."
        )
    return spec if isinstance(spec, Probe) else Probe(require_count("size", spec, least=0))


def _whole_numbers(indices: Iterable[int]) -> list[int]:
    try:
        return [operator.index(index) for index in indices]
    except TypeError:
        raise ArgumentError(f"`indices` must be a list of whole numbers, not {indices!r}.") from None
