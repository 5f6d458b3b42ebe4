"""Giving our scalars to the callbacks and schedulers that monitor them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from probelight.core.libraries import is_a
from probelight.core.messages import Messages, unknown

SECTIONS = ("shortcut", "representation")


@dataclass(frozen=True)
class Watcher:
    """A ModelCheckpoint, an EarlyStopping or a plateau scheduler."""

    owner: Any
    key: str

    @property
    def worst(self) -> float:
        """The worst value at which EarlyStopping does not stop at once."""
        limit = getattr(self.owner, "divergence_threshold", None)
        largest = torch.finfo(torch.float32).max
        return limit if limit is not None else -largest if getattr(self.owner, "mode", "min") == "max" else largest


class Publisher:
    """Puts a callback's scalars where monitors look. Loggers get them from our writers, whose faults are contained."""

    def __init__(self, name: str, section: str, messages: Messages) -> None:
        self.name, self.section, self.messages = name, section, messages
        self._published: set[str] = set()
        self._spared: dict[str, int] = {}  # for a scheduler's key, the scheduler's step that was made up for

    def watchers(self, trainer: Any) -> list[Watcher]:
        pairs = [(callback, getattr(callback, "monitor", None)) for callback in trainer.callbacks]
        pairs += [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
        return [Watcher(owner, key) for owner, key in pairs if isinstance(key, str) and self._owns(trainer, key)]

    def publish(self, trainer: Any, scalars: Mapping[str, float]) -> None:
        metrics = trainer.callback_metrics
        watchers = self.watchers(trainer) if trainer.state.fn == "fit" else []
        for key in self._published - {watcher.key for watcher in watchers} - set(scalars):
            metrics.pop(key, None)  # an old value must not pass for a new one
        self._published.update(scalars)
        metrics.update({key: torch.tensor(value) for key, value in scalars.items()})
        for watcher in watchers:
            if watcher.key not in scalars:
                metrics.setdefault(watcher.key, torch.tensor(watcher.worst))
                self._spare_patience(watcher)
                hint = unknown("key", watcher.key, scalars) if scalars else ""
                self.messages.warn(
                    f"{type(watcher.owner).__name__} monitors {watcher.key}, which has no value in this run. It sees "
                    f"the last value, or the worst possible one, and its patience is not used up. {hint}",
                    topic=watcher.key,
                )

    def _owns(self, trainer: Any, key: str) -> bool:
        names = [
            one.name for one in trainer.callbacks if is_a(one, "MonitorCallback") and key.startswith(f"{one.name}/")
        ]
        section = key.removeprefix(f"{self.name}/").removeprefix("test/").partition("/")[0]
        return (
            max(names, key=len, default=None) == self.name and (section if section in SECTIONS else "") == self.section
        )

    def _spare_patience(self, watcher: Watcher) -> None:
        """Gives back the unit of patience that the watcher is about to lose for this run."""
        owner = watcher.owner
        if is_a(owner, "EarlyStopping"):
            owner.wait_count -= 1
        elif is_a(owner, "ReduceLROnPlateau") and self._spared.get(watcher.key) != owner.last_epoch:
            self._spared[watcher.key] = owner.last_epoch  # it may step once for several validations
            owner.num_bad_epochs -= 1
