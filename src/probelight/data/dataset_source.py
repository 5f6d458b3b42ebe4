"""Taking a probe from a data set that can be indexed, or from the user's own batch."""

from collections.abc import Sequence
from typing import Any

import torch

from probelight.core.messages import ArgumentError, ProbelightError
from probelight.data.loading import load
from probelight.data.samples import Request, Samples
from probelight.data.selection import classes_in_turn, covered_indices, is_indexable, scattered, stored_classes
from probelight.inspection.labels import classes_in
from probelight.isolation.randomness import borrowed_randomness
from probelight.isolation.state import restored_state

DECODED_PER_SAMPLE = 3  # candidates that are decoded to learn their classes, where the data set does not list them
MOST_DECODED = 192  # a larger sample is spread well enough by its places alone
LISTED_CANDIDATES = 200_000


class DatasetSource:
    """Reads the chosen samples again at every run, so that a change in the data is noticed."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._chosen_for: tuple[Any, int] | None = None
        self._probe: list[int] = []
        self._background: list[int] = []
        self._kept: Samples | None = None

    def read(self, loader: Any, sampler: Any, turn: int) -> Samples:
        if not is_indexable(loader):
            assert self.request.probe.batch is not None
            return Samples(self.request.probe.batch, self.request.probe.size, None)
        if self.request.fresh:
            self._choose(loader, sampler, self.request.seed + turn)
            return self._read(loader)
        if self._chosen_for != (loader, len(loader.dataset)):
            self._choose(loader, sampler, self.request.seed)
            self._chosen_for = (loader, len(loader.dataset))
        samples, kept = self._read(loader), self._kept
        comparable = kept is not None and kept.index == samples.index and kept.batch.can_join(samples.batch)
        if kept and comparable and kept.fingerprint != samples.fingerprint != self._read(loader).fingerprint:
            return kept  # the data has not changed: its transforms draw from a source that cannot be seeded
        self._kept = samples
        return samples

    def _read(self, loader: Any) -> Samples:
        given = self.request.probe.batch
        if given is None:
            wanted = self._probe + self._background
            batch, index = load(loader, wanted, self.request.seed)
            size = min(len(self._probe), batch.size) if index is None else sum(x in self._probe for x in index)
            return Samples(batch, size, index and index[:size])
        background = load(loader, self._background, self.request.seed)[0] if self._background else None
        return Samples(given.join(background) if background and given.can_join(background) else given, given.size, None)

    def _choose(self, loader: Any, sampler: Any, seed: int) -> None:
        probe = self.request.probe
        with borrowed_randomness(seed, torch.device("cpu")), restored_state([loader.batch_sampler], seed):
            covered = covered_indices(loader, sampler)
        if not covered and probe.batch is None:
            raise ProbelightError(
                "The probe is empty, because its loader has no samples. Pass `probe=Probe(batch=...)`."
            )
        size = 0 if probe.is_explicit else probe.size
        self._probe = [] if probe.indices is None else _checked(probe.indices, covered, len(loader.dataset))
        ranked = [pair for pair in self._ranked(loader, covered, size, seed) if pair[1] not in self._probe]
        self._probe += [index for _, index in sorted(ranked[:size])]
        self._background = [index for _, index in ranked[size : size + self.request.background]]

    def _ranked(self, loader: Any, covered: Sequence[int], size: int, seed: int) -> list[tuple[Any, int]]:
        """(class, index) of enough candidates, the best first."""
        needed = size + len(self._probe) + self.request.background
        stored = stored_classes(loader.dataset) if covered else None
        if stored is not None:
            candidates = scattered(covered, LISTED_CANDIDATES, seed)
            classes = stored[candidates].tolist()
        else:
            candidates = scattered(covered, max(needed, min(DECODED_PER_SAMPLE * size, MOST_DECODED)), seed)
            worth_decoding = 0 < size < MOST_DECODED and len(covered) > 0
            batch, index = load(loader, candidates, seed) if worth_decoding else (None, None)
            found = classes_in(batch, self.request.label) if batch and index == candidates else None
            classes = found or [0] * len(candidates)
        return [(classes[place], candidates[place]) for place in classes_in_turn(classes)[:needed]]


def _checked(indices: list[int], covered: Sequence[int], dataset_size: int) -> list[int]:
    resolved = [index + dataset_size if index < 0 else index for index in indices]
    allowed = covered if isinstance(covered, range) else set(covered)
    for given, index in zip(indices, resolved, strict=True):
        if not 0 <= index < dataset_size:
            raise ArgumentError(
                f"Probe index {given} is out of range: the set has {dataset_size} samples. Change `indices`."
            )
        if index not in allowed:
            raise ArgumentError(
                f"Probe index {given} is not among the samples that the loader's sampler covers, so it may be training "
                "data. Change `indices`, or pass the sample itself with `Probe(batch=...)`."
            )
    return resolved
