"""A Trainer, as the loop around a run."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.libraries import defines, is_a, is_framework
from probelight.data.samples import Samples
from probelight.inspection.step.dry_run import Step
from probelight.isolation.context import isolated
from probelight.isolation.state import restored_state
from probelight.lightning import internals
from probelight.lightning.strategies import ranks_of
from probelight.monitor.loop import Loop
from probelight.output.loggers.routing import Writer, writers_for

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class TrainerLoop(Loop):
    """The Trainer in its present stage."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.datamodule = trainer, trainer.datamodule
        self.ranks = ranks_of(trainer)
        self.shows_progress = trainer.is_global_zero and getattr(trainer.progress_bar_callback, "is_enabled", False)
        self.trains_in_bfloat16 = trainer.precision == "bf16-mixed"
        self.validates = trainer.state.fn != "fit" or has_validation(trainer)
        self.edits_batches = self.validates and sees_batches(trainer, [*trainer.callbacks, trainer.lightning_module])

    def step_of(self, model: nn.Module, loader: int) -> Step | None:
        trainer = self.trainer
        name = "test_step" if trainer.testing else "validation_step" if self.validates else "training_step"
        if name == "training_step" and not model.automatic_optimization:
            return None  # a step that runs its own optimizers cannot be tried
        groups = [group["params"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
        optimized = set(chain.from_iterable(groups)) or set(model.parameters())
        owners = [(part, weight) for part in model.modules() for weight in part.parameters(recurse=False)]
        trained = {part for part, weight in owners if weight.requires_grad and weight in optimized}
        return Step(model, name, loader, trained, trainer.precision_plugin.forward_context)

    def loaders(self, seed: int) -> list[Any]:
        isolation = self.isolated(self.trainer.lightning_module, seed)
        return internals.loaders(self.trainer, has_validation(self.trainer), isolation)

    @staticmethod
    def sampler_of(loader: Any) -> Any:
        return internals.unwrapped_sampler(Loop.sampler_of(loader))

    @contextmanager
    def isolated(self, model: nn.Module, seed: int) -> Iterator[None]:
        with (
            isolated(model, seed),
            restored_state([self.datamodule], seed),
            as_validation(self.trainer),
            muted(self.trainer, model),
        ):
            yield

    def as_step_gets_it(self, model: nn.Module, samples: Samples, loader: int) -> Batch:
        """The samples after the conversion and the batch hooks that Lightning applies."""
        if samples.form != "loader":
            return super().as_step_gets_it(model, samples, loader)
        owners = [owner for owner in (model, self.datamodule) if owner is not None]
        has_hooks = any(not is_framework(getattr(owner, hook).__module__) for owner in owners for hook in BATCH_HOOKS)
        tree = samples.batch.as_loaded(samples.batch.tree)
        tree = trees.map_tensors(tree, torch.clone if has_hooks else Tensor.detach)  # they may edit it
        tree = self.trainer.precision_plugin.convert_input(tree)
        tree = internals.before_batch_transfer(model, tree, loader)
        tree, size = self.trainer.strategy.batch_to_device(tree, dataloader_idx=loader), samples.batch.size
        return samples.batch.from_loaded(tree) if samples.batch.time_first else Batch.of(tree, size)

    def precision(self, model: nn.Module, batch: Batch) -> AbstractContextManager[Any]:
        """The Trainer's precision, except for a float32 model: under mixed precision single gradients are far off."""
        tensors = chain(model.parameters(), batch.tensors.values())
        plain = all(x.dtype == torch.float32 for x in tensors if x.is_floating_point() and x.ndim > 1)
        return nullcontext() if plain else self.trainer.precision_plugin.forward_context()

    def writers(self) -> list[Writer]:
        return writers_for(self.trainer.loggers, self.trainer.default_root_dir, internals.key_prefix)


def sees_batches(trainer: Any, owners: Iterable[Any]) -> bool:
    """Whether any of these callbacks or modules has a hook of the user's that gets each batch before the step."""
    hook = "on_test_batch_start" if trainer.testing else "on_validation_batch_start"
    return any(not is_framework(getattr(getattr(owner, hook), "__module__", "")) for owner in owners)


def has_validation(trainer: Any) -> bool:
    return bool(trainer.enable_validation) and defines(trainer.lightning_module, "validation_step")


@contextmanager
def as_validation(trainer: Any) -> Iterator[None]:
    """Puts the Trainer into its validation stage. Batch hooks often augment when `trainer.training`."""
    stage = trainer.state.stage
    try:
        if not trainer.evaluating:
            trainer.validating = True
        yield
    finally:
        trainer.state.stage = stage


@contextmanager
def muted(trainer: Any, module: Any) -> Iterator[None]:
    """Keeps what the model logs about our samples out of the user's metrics. Isolation undoes these edits."""
    for part in module.modules():
        if is_a(part, "LightningModule"):
            vars(part).update(log=_ignore, log_dict=_ignore)
        for key, hook in list(part._forward_hooks.items()):
            if str(getattr(hook, "__module__", "")).startswith("wandb."):  # from `wandb.watch`
                del part._forward_hooks[key]
    with internals.without_loggers(trainer):
        yield


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
