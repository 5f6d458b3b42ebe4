"""The hooks that all three callbacks share. They tell a `Monitor` when to run."""

import os
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from probelight.core.config import Config
from probelight.core.messages import Messages
from probelight.core.results.moment import Moment
from probelight.data.probe import Probe
from probelight.isolation.context import is_unbuilt
from probelight.lightning import internals
from probelight.lightning.loop import TrainerLoop, has_validation, sees_batches
from probelight.lightning.monitored_keys import Publisher
from probelight.lightning.observer import Observer
from probelight.lightning.packages import Callback
from probelight.lightning.strategies import ranks_of, why_unsupported
from probelight.monitor.monitor import Monitor
from probelight.monitor.run import Analysis
from probelight.output.history.writing import HistoryWriter


class MonitorCallback(Callback):
    """Runs before training, and in each validation or test.

    The first step of a validation is recorded and checked against. The run comes right after its last batch, because
    only there are the weights surely those that validation sees: weight averaging swaps them at the epoch's start and
    end, before or after us.
    """

    def __init__(
        self,
        analysis: Analysis[Any],
        probes: Mapping[str, Probe],
        config: Config,
        save_dir: str | os.PathLike[str] | None = None,
        keep: int | None = None,
    ) -> None:
        self.name = name = config.name
        messages = Messages(f"{type(self).__name__}[{name}]" if name != "xai" else type(self).__name__)
        history = None if save_dir is None else HistoryWriter(save_dir, keep, messages)
        # Not `monitor`: Lightning's own callbacks keep the key that they watch under that name.
        self._monitor = Monitor(analysis, probes, config, messages, history)
        self._publisher = Publisher(name, analysis.section, messages)
        self._enabled, self._due = True, False
        self._observer: Observer | None = None
        self._audience: list[Monitor] = []  # of the step that is being watched

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        monitor = self._monitor
        monitor.messages.silent = not trainer.is_global_zero
        reason = why_unsupported(trainer.strategy, monitor.config.sharded)
        self._enabled = reason is None
        if reason is not None:
            if stage != "predict":
                monitor.messages.warn(f"switched off. {reason}")
            return
        if stage == "fit" and not trainer.global_step:  # a checkpoint's state is loaded after this
            monitor.begin_training()
        monitor.open(ranks_of(trainer), TrainerLoop.sampler_of, testing=stage == "test")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._monitor.close()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Refuses a wrong layer name now, even if the first samples come only after an epoch."""
        self._monitor.analysis.check(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._monitor.schedule.start_clock()
        if self._enabled and not has_validation(trainer):
            self._monitor.do_without_validation()
        if self._enabled and not is_unbuilt(pl_module.modules()):
            self._run(trainer, pl_module, "before")
        self._monitor.faults.training_has_begun = True

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._due = not has_validation(trainer) and self._take_turn(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # W&B gives its last step to rows that have none, so a late row of ours comes just before one of Lightning's.
        if not self._monitor.reporter.is_idle and internals.logs_this_step(trainer):
            self._monitor.reporter.collect()
        if self._due and trainer.is_last_batch:  # ahead of every callback that monitors us at the epoch's end
            self._run_if_due(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._run_if_due(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._monitor.flush()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._due = not trainer.sanity_checking and self._take_turn(trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The first of our callbacks watches the step for all of them."""
        if self is not _ours(trainer)[0]:
            return
        # A sanity check serves the run before training.
        monitors = [one._monitor for one in _ours(trainer) if one._due or trainer.sanity_checking]
        first, last, ranks = batch_idx == 0, self._is_last_batch(trainer, monitors), ranks_of(trainer)
        wanted = {one: forms for one in monitors if (forms := one.wants(ranks, dataloader_idx, first, last))}
        self._audience = list(wanted)
        if wanted:
            with self._audience[0].faults.guard("Watching the step"):
                records = any("model" in forms for forms in wanted.values())
                step = TrainerLoop(trainer).step_of(pl_module, dataloader_idx) if records else None
                self._observer = Observer(pl_module, batch, step, last)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if observer := self._stop_observing():
            edited = sees_batches(trainer, takewhile(lambda other: other is not self, trainer.callbacks))
            for monitor in self._audience:
                with monitor.faults.guard("Watching the step"):
                    real = observer.real_step(trainer, batch, outputs, batch_idx, dataloader_idx, edited)
                    monitor.observe(pl_module, TrainerLoop(trainer), dataloader_idx, real)
        if self._due and self._is_last_batch(trainer, [self._monitor]):
            self._run_if_due(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop_observing()
        self._run_if_due(trainer, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._monitor.flush()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop_observing()
        self._monitor.flush()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.name}]"

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._monitor.load_state_dict(state_dict)

    @staticmethod
    def _is_last_batch(trainer: Any, monitors: list[Monitor]) -> bool:
        for monitor in monitors[:1]:
            with monitor.faults.guard("Finding the last batch"):
                return internals.is_last_batch(trainer)
        return False

    def _stop_observing(self) -> Observer | None:
        observer, self._observer = self._observer, None
        if observer is not None:
            observer.close()
        return observer

    def _take_turn(self, trainer: Any) -> bool:
        if not self._enabled or trainer.state.fn != "fit":
            return self._enabled
        if self._monitor.schedule.next_is_due(ranks_of(trainer)):
            return True
        watchers = self._publisher.watchers(trainer)
        if watchers:
            self._monitor.messages.inform(f"running at every validation, because {watchers[0].key} is monitored.")
        return bool(watchers)

    def _run_if_due(self, trainer: Any, module: Any) -> None:
        if self._due:
            self._due = False
            self._publisher.publish(trainer, self._run(trainer, module, trainer.state.fn.value))

    def _run(self, trainer: Any, module: Any, stage: str) -> dict[str, float]:
        moment = Moment(stage, trainer.current_epoch, internals.logging_step(trainer))
        scalars = self._monitor.run(module, TrainerLoop(trainer), moment)
        trainer.should_stop |= self._monitor.stop_training
        return scalars


def _ours(trainer: Any) -> list[MonitorCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, MonitorCallback)]
