"""The loaders and the step that a run stands beside."""

from typing import Any

from probelight.callbacks.packages import PACKAGES
from probelight.callbacks.sandbox import sandbox
from probelight.callbacks.schedule import has_validation, loaders_in
from probelight.libraries import is_a


def loaders_of(trainer: Any, module: Any, seed: int) -> list[Any]:
    if trainer.evaluating:
        loop = trainer._active_loop
    else:
        loop = trainer.fit_loop.epoch_loop.val_loop if has_validation(trainer) else trainer.fit_loop
    combined = loop._combined_loader
    if combined is None:  # Lightning asks for the validation loaders only in an epoch that validates
        with sandbox(trainer, module, seed):
            combined = loop._data_source.dataloader()
        if not is_a(combined, "CombinedLoader"):
            combined = PACKAGES[0].utilities.CombinedLoader(combined, "sequential")
    return loaders_in(combined)


def step_of(trainer: Any) -> str | None:
    """The step that can be rehearsed. One that runs its own optimizers cannot."""
    if trainer.testing:
        return "test_step"
    if trainer.state.fn == "validate" or has_validation(trainer):
        return "validation_step"
    return "training_step" if trainer.lightning_module.automatic_optimization else None
