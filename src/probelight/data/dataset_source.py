"""Choosing and reading a probe from a data set that can be indexed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from numbers import Integral
from typing import Any, TypeVar

import torch

from probelight.core.batch import Batch
from probelight.core.messages import ArgumentError, ProbelightError
from probelight.data.loading import Reader
from probelight.data.samples import Request, Samples
from probelight.data.selection import classes_in_turn, covered_indices, scattered, stored_classes
from probelight.inspection.labels import classes_in
from probelight.isolation.child import ChildError, in_child
from probelight.isolation.patches import as_loader_worker
from probelight.isolation.randomness import borrowed_randomness
from probelight.isolation.state import restored_state

T = TypeVar("T")

DECODED_PER_SAMPLE = 3  # candidates that are decoded to learn their classes, where the data set does not list them
MOST_DECODED = 192  # a larger sample is spread well enough by its places alone
LISTED_CANDIDATES = 200_000
LONGEST_ORDER = 100_000


@dataclass(frozen=True)
class Preview:
    """What is needed to hold our reading of a data set against the real one."""

    first_batch: Batch | None  # as we read it
    order: list[int] | None  # in which this rank's loader yields the samples. None if it shuffles.
    repeatable: bool  # reading a sample twice gives the same
    sorts: bool = False  # the collate function sorts or drops samples


def read_preview(loader: Any, seed: int) -> Preview:
    return _in_reader(_preview, loader, seed)


def read_samples(request: Request, loader: Any, sampler: Any, turn: int) -> Samples:
    """Chooses and reads the samples. `sampler` is the user's own, and `turn` counts the runs of a `fresh` request."""
    return _in_reader(partial(_samples, request, sampler, request.seed + turn * request.fresh), loader, request.seed)


def _in_reader(work: Callable[[Reader], T], loader: Any, seed: int) -> T:
    """Does `work` in a child process, which is seeded, and is set up as the loader's workers are."""

    def set_up_and_work(progress: Callable[[], None]) -> T:
        with (
            borrowed_randomness(seed, torch.device("cpu")),
            restored_state([loader.dataset, loader.collate_fn, loader.batch_sampler], seed, data=True),  # it seeds
            as_loader_worker(loader.dataset if loader.num_workers else None, seed),
        ):
            if loader.num_workers and loader.worker_init_fn is not None:
                loader.worker_init_fn(0)
            first = list(next(iter(loader.batch_sampler), ()))
            if not all(isinstance(index, Integral) or getattr(index, "ndim", None) == 0 for index in first):
                raise ChildError(f"its samples are picked by {type(first[0]).__name__} and not by number")
            return work(Reader(loader, loader.batch_size or max(len(first), 1), progress))

    return in_child(set_up_and_work, loader.timeout or None)


def _preview(reader: Reader) -> Preview:
    batches = reader.loader.batch_sampler
    order, again = ([int(x) for x in islice(chain.from_iterable(batches), LONGEST_ORDER)] for _ in range(2))
    if not order:
        return Preview(None, None, True)
    batch, index = reader.one_batch(list(next(iter(batches))))
    once, twice = (Samples(reader.one_batch(order[:1])[0], 1, None).fingerprint for _ in range(2))
    return Preview(batch, order if order == again else None, once == twice, sorts=index is None)


def _samples(request: Request, sampler: Any, seed: int, reader: Reader) -> Samples:
    probe, given, covered = request.probe, request.probe.batch, covered_indices(reader.loader, sampler)
    if not covered and given is None:
        raise ProbelightError("The probe is empty, because its loader has no samples. Pass `probe=Probe(batch=...)`.")
    size = 0 if probe.is_explicit else probe.size
    chosen = [] if probe.indices is None else _checked(probe.indices, covered, len(reader.loader.dataset))
    ranked = _ranked(request, reader, covered, size, size + len(chosen) + request.background, seed)
    ranked = [pair for pair in ranked if pair[1] not in chosen]
    chosen += [index for _, index in sorted(ranked[:size])]
    others = [index for _, index in ranked[size : size + request.background]]
    if given is not None:
        background = reader.read(others)[0][0] if others else None
        return Samples(given.join(background) if background and given.can_join(background) else given, given.size, None)
    groups = []
    for batch, index in reader.read(chosen + others):
        size = min(len(chosen), batch.size) if index is None else sum(number in chosen for number in index)
        groups += [Samples(batch, size, index and index[:size])] * bool(size)
    takes_all = request.any_size and all(group.index for group in groups)
    return replace(groups[0], other_sizes=tuple(groups[1:]) if takes_all else ())


def _ranked(
    request: Request, reader: Reader, covered: Sequence[int], size: int, needed: int, seed: int
) -> list[tuple[Any, int]]:
    """(class, index) of the `needed` best candidates, so that the classes take turns."""
    stored = stored_classes(reader.loader.dataset) if covered else None
    if stored is not None:
        candidates = scattered(covered, LISTED_CANDIDATES, seed)
        classes = stored[candidates].tolist()
    else:
        candidates = scattered(covered, max(needed, min(DECODED_PER_SAMPLE * size, MOST_DECODED)), seed)
        classes = _decoded_classes(reader, candidates, request.label) if 0 < size < MOST_DECODED else None
        classes = classes or [0] * len(candidates)
    return [(classes[place], candidates[place]) for place in classes_in_turn(classes)[:needed]]


def _decoded_classes(reader: Reader, candidates: list[int], label: str | int | None) -> list[int] | None:
    """Only the small fields of each batch are kept, because the labels are among those."""
    parts = []
    for batch, index in reader.batches(candidates):
        small = {path: x for path, x in batch.tensors.items() if x.ndim <= 2}
        parts.append(Batch(None, batch.size, small))
        if index is None:
            return None
    paths = [path for path in parts[0].fields if len({part.signature().get(path) for part in parts}) == 1]
    fields = {path: torch.cat([part.fields[path] for part in parts]) for path in paths}
    return classes_in(Batch(None, len(candidates), fields), label) if fields else None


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
