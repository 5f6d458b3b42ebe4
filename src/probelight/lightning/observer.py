"""Watches one real step of a Trainer, for all our callbacks together."""

import inspect
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from probelight.core import trees
from probelight.core.batch import Batch, plain
from probelight.inspection.step.dry_run import Step, returned_values
from probelight.inspection.step.recorder import StepRecorder
from probelight.isolation.patches import replaced
from probelight.lightning import internals
from probelight.monitor.observing import RealStep


class Observer:
    """Copies the batch and, if given the `step`, records from now until that step returns."""

    def __init__(self, module: Any, batch: Any, step: Step | None, last: bool) -> None:
        self._last = last
        self._undo, self._recorder, self._wanted_recording = ExitStack(), None, step is not None
        self._batch = None if batch is None else _copied(batch)
        if step is None or self._batch is None:
            return
        method = getattr(module, step.name)
        if "dataloader_iter" in inspect.signature(method).parameters:  # it takes its batch itself
            self._batch = None
            return
        self._recorder = recorder = StepRecorder(module, batch, self._batch, step.trained)
        unwrap = self._undo.enter_context(ExitStack())

        @wraps(method)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            unwrap.close()  # a compiled step must find the module as it always is
            try:
                recorder.enter_step()
                return method(*args, **kwargs)
            finally:
                recorder.stop()

        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._undo.callback(recorder.stop)
            recorder.start()
            unwrap.enter_context(replaced(module, step.name, recorded))
            on_failure.pop_all()

    def close(self) -> None:
        self._undo.close()

    def real_step(self, trainer: Any, batch: Any, outputs: Any, number: int, loader: int, edited: bool) -> RealStep:
        """What was seen, given the arguments of the hook at the batch's end.

        Only that hook has the batch's `number` right: for a step that takes `dataloader_iter`, the other lags by one.
        """
        recording, reported = self._recorder and self._recorder.recording, {}
        if self._wanted_recording and recording is None:
            reported = internals.logged_values(trainer, loader) | returned_values(outputs)
        copy = self._batch or _copied(
            trees.map_tensors(batch, lambda tensor: tensor.to(trainer.lightning_module.device))
        )
        return RealStep(copy, number == 0, self._last, not trainer.sanity_checking, recording or None, reported, edited)


def _copied(batch: Any) -> Batch:
    with torch.inference_mode(False):
        return Batch.from_loader(trees.map_tensors(batch, lambda tensor: plain(tensor).detach().clone()))
