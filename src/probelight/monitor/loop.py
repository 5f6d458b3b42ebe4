"""What a run needs from the training loop around it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.data.samples import Samples
from probelight.isolation.context import device_of, isolated
from probelight.monitor.ranks import Ranks
from probelight.output.loggers.routing import Writer


class Loop:
    """A loop in one process that shows no step, loader or logger. A subclass stands for a framework's loop."""

    ranks = Ranks()
    step: str | None = None  # the name of the model's method that handles a batch
    datamodule: Any = None
    shows_progress = False

    def loaders(self, seed: int) -> list[Any]:
        """The loaders that probes are taken from."""
        return []

    def sampler_of(self, loader: Any) -> Any:
        """The sampler that the user gave the loader, which the loop may have wrapped."""
        return getattr(getattr(loader, "batch_sampler", None), "sampler", None)

    def isolated(self, model: nn.Module, seed: int) -> AbstractContextManager[Any]:
        """A context in which neither the model nor the loop can be changed."""
        return isolated(model, seed)

    def as_step_gets_it(self, model: nn.Module, samples: Samples, loader: int) -> Batch:
        """A copy of the samples, on the model's device."""
        tree = trees.map_tensors(samples.batch.tree, lambda tensor: tensor.to(device_of(model), copy=True))
        return Batch.of(tree, samples.batch.size)

    def precision(self, model: nn.Module, batch: Batch) -> AbstractContextManager[Any]:
        """The context that the model needs for its floating-point types."""
        return nullcontext()

    def writers(self) -> list[tuple[str, Writer]]:
        """Where records go, each with a name for messages."""
        return []
