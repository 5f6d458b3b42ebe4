"""Every use of a private name of Lightning. A new version of it can break nothing outside this module."""

from contextlib import AbstractContextManager
from typing import Any

from probelight.core.libraries import is_a
from probelight.isolation.patches import replaced
from probelight.lightning.packages import PACKAGES


def logging_step(trainer: Any) -> int:
    """The count at which Lightning logs the user's metrics, which differs from `global_step`."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def logs_this_step(trainer: Any) -> bool:
    """Whether Lightning is about to send this training step's metrics to the loggers."""
    return bool(trainer._logger_connector.should_update_logs)


def is_last_batch(trainer: Any) -> bool:
    """Whether the batch under way ends the validation or test."""
    return bool(trainer._active_loop.batch_progress.is_last_batch)


def loaders(trainer: Any, validates: bool, isolation: AbstractContextManager[Any]) -> list[Any]:
    """The loaders of the validation or test, or else of training. Those whose batches come together count as one.

    Lightning asks for the validation loaders only in an epoch that validates. Until then we do, in `isolation`.
    """
    if trainer.evaluating or trainer.sanity_checking:
        loop = trainer._active_loop
    else:
        loop = trainer.fit_loop.epoch_loop.val_loop if validates else trainer.fit_loop
    combined = loop._combined_loader
    if combined is None:
        with isolation:
            combined = loop._data_source.dataloader()
        if not is_a(combined, "CombinedLoader"):
            combined = PACKAGES[0].utilities.CombinedLoader(combined, "sequential")
    together = combined._mode != "sequential" and len(combined.flattened) > 1
    return [combined] if together else list(combined.flattened)


def logged_values(trainer: Any, loader: int) -> dict[str, Any]:
    """What the step logged for the first batch of this loader, which is all that has been accumulated."""
    values = {}
    for result in trainer._results.values():
        meta = result.meta
        if result.is_tensor and meta.fx.endswith("_step") and meta.dataloader_idx in (None, loader):
            if meta.on_epoch:
                values[meta.name] = (
                    result.value / result.cumulated_batch_size if meta.is_mean_reduction else result.value
                )
            elif not meta.sync.should:
                values[meta.name] = result.value
    return values


def unwrapped_sampler(sampler: Any) -> Any:
    """The user's own sampler, which Lightning wraps under DDP."""
    return sampler.dataset._sampler if is_a(sampler, "DistributedSamplerWrapper") else sampler


def before_batch_transfer(module: Any, batch: Any, loader: int) -> Any:
    """Calls that hook of the data module or the module."""
    return module._on_before_batch_transfer(batch, dataloader_idx=loader)


def without_loggers(trainer: Any) -> AbstractContextManager[Any]:
    """A context in which `trainer.logger` takes everything and writes nothing."""
    return replaced(trainer, "_loggers", [PACKAGES[0].loggers.logger.DummyLogger()] if trainer.loggers else [])


def key_prefix(logger: Any) -> str:
    """What the logger's `prefix=` puts before each key."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
