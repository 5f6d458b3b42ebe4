"""Reading chosen samples through a copy of the user's loader. It is for a child process, and undoes nothing."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from probelight.core import trees
from probelight.core.batch import Batch, plain
from probelight.inspection.inputs import refuse_graphs
from probelight.isolation.patches import as_loader_worker


class Reader:
    """Reads no more samples at a time than `batch_size`, and calls `progress` after each such batch."""

    def __init__(self, loader: Any, batch_size: int, progress: Callable[[], None]) -> None:
        self.loader, self.batch_size, self.progress = loader, batch_size, progress

    def batches(self, indices: Sequence[int]) -> Iterator[tuple[Batch, list[int] | None]]:
        """Each batch, and the index of each of its samples. That is None where the collate function sorts or drops."""
        for start in range(0, len(indices), self.batch_size):
            yield self.one_batch(indices[start : start + self.batch_size])

    def read(self, indices: Sequence[int]) -> list[tuple[Batch, list[int] | None]]:
        """All the samples as one batch, and their indices as in `batches`.

        A loader of single samples may hold many sizes. Then there is a batch for each, the largest batch first.
        """
        by_form = defaultdict(list)
        for batch, index in self.batches(indices):
            by_form[str(batch.signature())].append((batch, index))
        if len(by_form) > 1 and self.batch_size > 1:
            return [self.one_batch(indices)]  # each batch is padded to its own length
        return [_joined(parts) for parts in sorted(by_form.values(), key=len, reverse=True)]

    def one_batch(self, indices: Sequence[int]) -> tuple[Batch, list[int] | None]:
        # A copy keeps the loader's class, whose `__iter__` may prepare the batches.
        private, collate = copy.copy(self.loader), _Collate(self.loader.collate_fn)
        vars(private).update(batch_sampler=[list(indices)], collate_fn=collate, num_workers=0, timeout=0)
        vars(private).update(pin_memory=False, persistent_workers=False, prefetch_factor=None, _iterator=None)
        tree = trees.map_tensors(next(iter(private)), lambda tensor: plain(tensor).detach())
        self.progress()
        refuse_graphs(tree)
        batch, in_order = Batch.from_loader(tree, len(indices)), collate.in_order
        if not batch.fields:
            batch, in_order = Batch.of(tree), False
        return batch, list(indices) if in_order else None


def _joined(parts: list[tuple[Batch, list[int] | None]]) -> tuple[Batch, list[int] | None]:
    in_order = all(index is not None for _, index in parts)
    joined = parts[0][0].join(*(batch for batch, _ in parts[1:]))
    return joined, [number for _, index in parts for number in index or ()] if in_order else None


@dataclass
class _Collate:
    """The user's collate function, which also finds out whether that keeps the samples `in_order`."""

    collate: Any
    in_order: bool = True

    def __call__(self, samples: list[Any]) -> Any:
        with as_loader_worker(None, 0):  # in a worker, batches would be put into shared memory
            if self.collate is default_collate:
                return self.collate(samples)
            copies = [trees.map_tensors(one, torch.clone) for one in reversed(samples)]
            backwards, tree = Batch.of(self.collate(copies), len(samples)), self.collate(list(samples))
        fields = Batch.of(tree, len(samples)).tensors.values()
        pairs = zip(map(plain, fields), map(plain, backwards.tensors.values()), strict=False)
        # A field may be random, or count the rows. One that is not the same throughout and follows is proof enough.
        telling = [(own, other) for own, other in pairs if not torch.equal(own, own.flip(0))]
        self.in_order = not telling or any(torch.equal(own, other.flip(0)) for own, other in telling)
        return tree
