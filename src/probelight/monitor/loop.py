"""What a run needs from the training loop around it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.rows import sent
from probelight.data.samples import Samples
from probelight.inspection.step.dry_run import Step
from probelight.isolation.context import device_of, isolated
from probelight.monitor.ranks import Ranks
from probelight.output.loggers.routing import Writer


class Loop:
    """A loop in one process that shows no step, loader or logger. A subclass stands for a framework's loop."""

    ranks = Ranks()
    datamodule: Any = None
    shows_progress = False
    trains_in_bfloat16 = False
    edits_batches = False  # its hooks may change a batch in ways that only a real step shows
    validates = False  # it has batches that a probe can be copied from

    def step_of(self, model: nn.Module, loader: int) -> Step | None:
        """The model's method that handles a batch. It must be asked for outside isolation."""
        return None

    def loaders(self, seed: int) -> list[Any]:
        """The loaders that probes are taken from."""
        return []

    @staticmethod
    def sampler_of(loader: Any) -> Any:
        """The sampler that the user gave the loader, which the loop may have wrapped."""
        return getattr(getattr(loader, "batch_sampler", None), "sampler", None)

    def isolated(self, model: nn.Module, seed: int) -> AbstractContextManager[Any]:
        """A context in which neither the model nor the loop can be changed."""
        return isolated(model, seed)

    def as_step_gets_it(self, model: nn.Module, samples: Samples, loader: int) -> Batch:
        """The samples on the model's device. On the CPU they are not copied."""
        device = device_of(model)
        tree = trees.map_tensors(samples.batch.tree, lambda tensor: sent(tensor, device))
        return replace(Batch.of(tree, samples.batch.size), time_first=samples.batch.time_first)

    def precision(self, model: nn.Module, batch: Batch) -> AbstractContextManager[Any]:
        """The context that the model needs for its floating-point types."""
        return nullcontext()

    def writers(self) -> list[Writer]:
        """Where records go."""
        return []
