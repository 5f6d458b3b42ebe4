"""Isolation for a model that is attached to a Trainer, and the batch and precision that validation would give it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch

from probelight.callbacks.packages import PACKAGES
from probelight.callbacks.samples import Samples
from probelight.engine import trees
from probelight.engine.batch import Batch
from probelight.engine.isolation import isolated
from probelight.engine.scratch import scratch_state
from probelight.libraries import is_a


@contextmanager
def sandbox(trainer: Any, module: Any, seed: int) -> Iterator[None]:
    with (
        isolated(module, seed),
        scratch_state([trainer.datamodule], seed),
        as_validation(trainer),
        muted(trainer, module),
    ):
        yield


@contextmanager
def as_validation(trainer: Any) -> Iterator[None]:
    """Batch hooks often augment when `trainer.training`, which it is before the first step."""
    stage = trainer.state.stage
    try:
        if not trainer.evaluating:
            trainer.validating = True
        yield
    finally:
        trainer.state.stage = stage


@contextmanager
def muted(trainer: Any, module: Any) -> Iterator[None]:
    """What the model logs about our samples would be mixed into the user's metrics. Scratch state undoes the edits."""
    for part in module.modules():
        if is_a(part, "LightningModule"):
            vars(part).update(log=_ignore, log_dict=_ignore)
        for key, hook in list(part._forward_hooks.items()):
            if str(getattr(hook, "__module__", "")).startswith("wandb."):  # from `wandb.watch`
                del part._forward_hooks[key]
    with ExitStack() as stack:
        if trainer.loggers:
            stack.enter_context(patch.object(trainer, "_loggers", [PACKAGES[0].loggers.logger.DummyLogger()]))
        yield


def as_step_gets_it(trainer: Any, module: Any, samples: Samples, loader: int) -> Batch:
    """A copy of the samples, after the conversion and the batch hooks that Lightning applies."""
    tree = trees.map_tensors(samples.batch.tree, torch.clone)
    if samples.transformed:
        tree = trees.map_tensors(tree, lambda tensor: tensor.to(module.device))
    else:
        tree = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(tree), dataloader_idx=loader)
        tree = trainer.strategy.batch_to_device(tree, dataloader_idx=loader)
    return Batch.of(tree, samples.batch.size)


def precision(trainer: Any, module: Any, batch: Batch) -> AbstractContextManager[Any]:
    """A float32 model is explained in float32, also under mixed precision, where single gradients are far off."""
    tensors = chain(module.parameters(), batch.tensors.values())
    plain = all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 1)
    return nullcontext() if plain else trainer.precision_plugin.forward_context()


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
