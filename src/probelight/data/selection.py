"""Choosing samples from a loader's data set without iterating the loader or decoding the set."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from probelight.inspection import names


def is_indexable(loader: Any) -> bool:
    """Whether single samples can be read by their index: not from a stream, ready-made batches or a foreign loader."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    return loader.batch_sampler is not None and hasattr(loader.dataset, "__len__")


def covered_indices(loader: Any, sampler: Any) -> Sequence[int]:
    """The indices that the loader can yield over all ranks, where `sampler` is the one that the user gave it."""
    everything = range(len(loader.dataset))
    if type(loader.batch_sampler) is not data.BatchSampler:
        return _distinct(chain.from_iterable(loader.batch_sampler), len(everything))
    kind: type = type(sampler)
    if kind in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if kind is data.DistributedSampler:
        return range(len(sampler.dataset))
    if kind is data.WeightedRandomSampler:
        return list(sampler.weights.nonzero().flatten().tolist())
    return _distinct(sampler, len(everything))


def stored_classes(dataset: Any) -> Any:
    """The class of every sample, where the data set keeps a list of them."""
    if isinstance(dataset, data.Subset):
        classes = stored_classes(dataset.dataset)
        return None if classes is None else classes[np.asarray(dataset.indices, dtype=int)]
    if isinstance(dataset, data.ConcatDataset):
        parts = [stored_classes(part) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    lists = [getattr(dataset, name, None) for name in names.LABEL_ATTRIBUTES]
    for stored in lists + (list(dataset.tensors[1:2]) if isinstance(dataset, data.TensorDataset) else []):
        if isinstance(stored, Tensor | np.ndarray | list) and len(stored) == len(dataset):
            first = stored[0]
            if isinstance(first, int | str | np.integer) or (isinstance(first, Tensor) and _is_class(first)):
                return np.asarray(stored.cpu() if isinstance(stored, Tensor) else stored).reshape(-1)
    return None


def scattered(indices: Sequence[int], count: int, seed: int) -> list[int]:
    """One at random from each of `count` equal stretches: even on a sorted set, out of step with a repeating one."""
    rng = random.Random(seed)
    count = min(count, len(indices))
    chosen = [indices[rng.randrange(k * len(indices) // count, (k + 1) * len(indices) // count)] for k in range(count)]
    rng.shuffle(chosen)
    return chosen


def classes_in_turn(classes: Sequence[Hashable]) -> list[int]:
    """The places in `classes`, ordered so that every class has had its turn before any comes again."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, label in enumerate(classes):
        places[label].append(place)
    return [place for turn in zip_longest(*places.values()) for place in turn if place is not None]


def _distinct(indices: Any, dataset_size: int) -> list[int]:
    return sorted({int(index) for index in islice(indices, 10 * dataset_size)})  # a sampler may be endless


def _is_class(value: Tensor) -> bool:
    return value.numel() == 1 and not value.is_floating_point()
