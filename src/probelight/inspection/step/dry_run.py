"""Running the user's step ourselves, in isolation, where no real one can be recorded."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ProbelightError
from probelight.inspection.step.program import PASS_FORWARD
from probelight.inspection.step.recorder import StepRecorder
from probelight.inspection.step.recording import Event, Recording
from probelight.inspection.step.uses.losses import FAMILIES, Stop
from probelight.isolation.patches import replaced, without_file_writes

BATCH_INDEX = 1  # many steps log pictures for batch 0


@dataclass(frozen=True)
class Step:
    """The model's method that handles a batch of one loader. `precision` is the context that the loop runs it in."""

    model: Any
    name: str
    loader: int = 0
    trained: Collection[nn.Module] = ()
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext

    def run(
        self,
        tree: Any,
        log: Callable[[Mapping[str, Any]], None] = lambda _: None,
        in_model: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Runs the step without letting it write to files, or reach the optimizers or other ranks."""
        method = getattr(self.model, self.name)
        parameters = inspect.signature(method).parameters
        positional = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters.values())
        first = iter([(tree, BATCH_INDEX, self.loader)]) if "dataloader_iter" in parameters else tree
        stand_ins = dict.fromkeys(("optimizers", "lr_schedulers", "all_gather"), _stop) | {
            "log": lambda name, value, *_, **__: log({name: value}),
            "log_dict": lambda dictionary, *_, **__: log(dictionary),
        }
        with ExitStack() as undo:
            undo.enter_context(without_file_writes(only_appending=in_model))
            for name in filter(partial(hasattr, self.model), stand_ins):
                undo.enter_context(replaced(self.model, name, stand_ins[name]))
            return method(first, *[BATCH_INDEX, self.loader][: positional - 1])

    @torch.no_grad()
    def record(self, batch: Batch, until_logged: bool = False) -> tuple[Recording, dict[str, Any]]:
        """Records as little of the step as shows its loss. With `until_logged`, it goes on until that is logged.

        Returns the recording, and what the step has logged or returned by then.
        """
        tree = batch.as_loaded(batch.take(range(batch.size)).tree)
        recorder = StepRecorder(self.model, tree, batch, self.trained)
        reported: dict[str, Any] = {}
        seen_model = seen_loss = False

        def on_event(event: Event | None) -> None:
            nonlocal seen_model, seen_loss
            ours = event is not None and any(x.from_model and (x.trained or not self.trained) for x in event.results)
            seen_model |= ours
            if event is not None and ours:
                gets_labels = any(x.from_data for x in event.inputs.values())
                returns_loss = event.module is not None and any(x.shape == () for x in event.results)
                seen_loss |= returns_loss or (event.name in FAMILIES and gets_labels)
            # Once numbers leave torch, the step is reporting, and may do so in ways that we cannot undo.
            if not until_logged and (seen_loss or (event is None and seen_model)):
                raise Stop

        def log(values: Mapping[str, Any]) -> None:
            reported.update(values if seen_model else {})
            if seen_loss or (seen_model and not until_logged):
                raise Stop

        recorder.on_event = on_event
        try:
            with suppress(Stop), self.precision():
                recorder.start()
                recorder.enter_step()
                reported |= returned_values(self.run(tree, log, lambda: recorder.busy))
        except Exception:
            if not seen_model:
                raise
        finally:
            recorder.stop()
        if recorder.recording is None:
            raise ProbelightError(f"`{self.name}` uses tensors in a way that cannot be recorded. {PASS_FORWARD}")
        return recorder.recording, reported


def returned_values(output: Any) -> dict[str, Any]:
    """A step's result, under names that no logged value has."""
    return {f" returned {trees.dotted(path)}": tensor for path, tensor in trees.tensors(output).items()}


def _stop(*args: Any, **kwargs: Any) -> None:
    raise Stop
