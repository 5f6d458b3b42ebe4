"""When a callback runs. It knows nothing of what a run does."""

import time
from typing import Any, ClassVar

from probelight.callbacks.monitors import Publisher
from probelight.callbacks.packages import Callback, defines
from probelight.callbacks.ranks import Ranks
from probelight.callbacks.selection import is_indexable
from probelight.engine.isolation import is_unbuilt
from probelight.messages import ArgumentError, Messages, require_count, require_size
from probelight.writers.record import Record


class ScheduledCallback(Callback):
    """Runs before training, and in each validation or test.

    A run comes right after a batch, because only there are the weights surely those that validation sees: weight
    averaging swaps them at the epoch's start and end, before or after us. That is the first batch, or the last one
    where samples have to be copied out of the batches.
    """

    section: ClassVar[str] = ""  # of the logged keys, after the prefix

    def __init__(self, name: str, every_n_validations: int, time_budget: float | None) -> None:
        self.name = name
        self.every_n_validations = require_count("every_n_validations", every_n_validations)
        if time_budget is not None and not 0 < require_size("time_budget", time_budget) <= 1:
            raise ArgumentError(f"`time_budget` is a fraction of the training time, such as 0.05, not {time_budget!r}.")
        self.time_budget = time_budget
        self._began = self._spent = self._last_cost = 0.0
        self.messages = Messages(f"{type(self).__name__}[{name}]" if name != "xai" else type(self).__name__)
        self.publisher = Publisher(name, self.section, self.messages)
        self.enabled = True
        self.validations = 0
        self._due = False

    def run(self, trainer: Any, module: Any, before_training: bool = False) -> None:
        raise NotImplementedError

    def offer(self, trainer: Any, batch: Any, first: bool, loader: int) -> None:
        """Sees each batch of a validation or test before the step can edit it."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._began, self._spent = time.perf_counter(), 0.0
        if self.enabled and not is_unbuilt(pl_module):
            self._timed_run(trainer, pl_module, before_training=True)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._due = not has_validation(trainer) and self._take_turn(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._due and trainer.is_last_batch:  # ahead of every callback that monitors us at the epoch's end
            self._run_if_due(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._run_if_due(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._due = not trainer.sanity_checking and self._take_turn(trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._due or (self.enabled and trainer.sanity_checking):
            self.offer(trainer, batch, batch_idx == 0, dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._due:
            loop = trainer._active_loop
            if loop.batch_progress.is_last_batch or all(map(is_indexable, loaders_in(loop._combined_loader))):
                self._run_if_due(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._run_if_due(trainer, pl_module)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _take_turn(self, trainer: Any) -> bool:
        if not self.enabled or trainer.state.fn != "fit":
            return self.enabled
        self.validations += 1
        if (self.validations - 1) % self.every_n_validations == 0 and self._fits_budget(trainer):
            return True
        watchers = self.publisher.watchers(trainer)
        if watchers:
            self.messages.inform(f"running at every validation, because {watchers[0].key} is monitored.")
        return bool(watchers)

    def _run_if_due(self, trainer: Any, module: Any) -> None:
        if self._due:
            self._due = False
            self._timed_run(trainer, module)

    def _timed_run(self, trainer: Any, module: Any, before_training: bool = False) -> None:
        started = time.perf_counter()
        self.run(trainer, module, before_training)
        self._last_cost = time.perf_counter() - started
        self._spent += self._last_cost

    def _fits_budget(self, trainer: Any) -> bool:
        if self.time_budget is None or self.validations == 1:
            return True
        training = time.perf_counter() - self._began - self._spent
        # By rank zero's clock: ranks that disagreed would wait for each other for ever.
        fits = bool(Ranks(trainer).from_first(self._spent + self._last_cost <= self.time_budget * training))
        if not fits:
            self.messages.inform(
                f"some validations are skipped, to stay within {self.time_budget:.1%} of the training time."
            )
        return fits


def loaders_in(combined: Any) -> list[Any]:
    """Loaders whose batches come together are one stream."""
    together = combined._mode != "sequential" and len(combined.flattened) > 1
    return [combined] if together else list(combined.flattened)


def has_validation(trainer: Any) -> bool:
    return bool(trainer.enable_validation) and defines(trainer.lightning_module, "validation_step")


def new_record(trainer: Any, before_training: bool) -> Record:
    # Lightning logs the user's metrics at this count, which differs from `global_step`.
    step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    return Record(step, trainer.current_epoch, "before" if before_training else trainer.state.fn.value)
