"""Serving the callbacks and schedulers that monitor our keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from probelight.callbacks.packages import is_a
from probelight.messages import Messages, unknown


@dataclass(frozen=True)
class Watcher:
    """A ModelCheckpoint, an EarlyStopping or a plateau scheduler."""

    owner: Any
    key: str

    @property
    def worst(self) -> float:
        """Finite, because EarlyStopping stops at once on NaN or infinity."""
        largest = torch.finfo(torch.float32).max
        return -largest if getattr(self.owner, "mode", "min") == "max" else largest


def watchers_of(trainer: Any, owns: Callable[[str], bool]) -> list[Watcher]:
    pairs = [(callback, getattr(callback, "monitor", None)) for callback in trainer.callbacks]
    pairs += [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
    return [Watcher(owner, key) for owner, key in pairs if isinstance(key, str) and owns(key)]


def publish(
    trainer: Any, owns: Callable[[str], bool], published: set[str], scalars: Mapping[str, float], messages: Messages
) -> None:
    """Puts the scalars where monitors look. The loggers get them from our writers, whose failures are contained."""
    metrics = trainer.callback_metrics
    watchers = watchers_of(trainer, owns) if trainer.state.fn == "fit" else []
    kept = {watcher.key for watcher in watchers}
    for key in published - kept - set(scalars):
        metrics.pop(key, None)  # an old value must not pass for a new one
    published.update(scalars)
    metrics.update({key: torch.tensor(value) for key, value in scalars.items()})
    for watcher in watchers:
        if watcher.key not in scalars:
            _stand_in(watcher, metrics)
            hint = unknown("key", watcher.key, scalars) if scalars else ""
            messages.warn(
                f"{type(watcher.owner).__name__} monitors {watcher.key}, which has no value in this run. It sees the "
                f"last value, or the worst possible one, and its patience is not used up. {hint}",
                topic=watcher.key,
            )


def _stand_in(watcher: Watcher, metrics: dict[str, Any]) -> None:
    owner = watcher.owner
    metrics.setdefault(watcher.key, torch.tensor(watcher.worst))
    # Each is about to count this run as one without improvement.
    if is_a(owner, "EarlyStopping"):
        owner.wait_count -= 1
    elif is_a(owner, "ReduceLROnPlateau"):
        owner.num_bad_epochs -= 1
