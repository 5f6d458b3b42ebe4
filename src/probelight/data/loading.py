"""Reading some samples as the user's loader would, without touching the loader."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ProbelightError
from probelight.isolation.randomness import borrowed_randomness
from probelight.isolation.state import restored_state


def load(loader: Any, indices: list[int], seed: int) -> tuple[Batch, list[int] | None]:
    """The batch, and the index of each of its samples. That is None where the collate function sorts or drops some."""
    # Where the user has workers, so do we: a file that the data set opened in this process would be shared by theirs.
    workers = min(loader.num_workers, 1)
    with borrowed_randomness(seed, torch.device("cpu")), restored_state([loader.dataset, loader.collate_fn], seed):
        private = DataLoader(
            loader.dataset,
            batch_sampler=[indices],
            collate_fn=_Collate(loader.collate_fn, loader.batch_size == 1),
            num_workers=workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context if workers else None,
        )
        ((tree, places, in_order),) = private
    tree = trees.map_tensors(tree, lambda tensor: tensor.detach().cpu())
    batch = Batch.of(tree, len(places))
    if not batch.fields:
        batch, in_order = Batch.of(tree), False
    has_inputs = any(getattr(field, "ndim", 2) > 1 for field in batch.fields.values())
    if not has_inputs and any(x.shape[1:2] == (batch.size,) for x in trees.tensors(tree).values()):
        raise ProbelightError("The loader's batches have their samples on the second axis. Use `batch_first=True`.")
    return batch, [indices[place] for place in places] if in_order else None


@dataclass(frozen=True)
class _Collate:
    collate: Any
    one_at_a_time: bool

    def __call__(self, samples: list[Any]) -> tuple[Any, list[int], bool]:
        places = list(range(len(samples)))
        if self.one_at_a_time:  # such a loader may hold samples of many sizes. Those of the commonest are taken.
            shapes = [tuple(x.shape for x in trees.tensors(sample).values()) for sample in samples]
            commonest = Counter(shapes).most_common(1)[0][0]
            places = [place for place in places if shapes[place] == commonest]
            samples = [samples[place] for place in places]
        if self.collate is default_collate:
            return self.collate(samples), places, True
        backwards = Batch.of(
            self.collate([trees.map_tensors(one, torch.clone) for one in reversed(samples)]), len(samples)
        )
        tree = self.collate(list(samples))
        pairs = zip(Batch.of(tree, len(samples)).tensors.values(), backwards.tensors.values(), strict=False)
        # A field may be random, or count the rows. One that is not the same throughout and follows is proof enough.
        telling = [(own, other) for own, other in pairs if not torch.equal(own, own.flip(0))]
        return tree, places, not telling or any(torch.equal(own, other.flip(0)) for own, other in telling)
