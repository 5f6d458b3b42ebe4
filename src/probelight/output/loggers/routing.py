"""Chooses the writer for each logger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from probelight.core.libraries import is_a
from probelight.output.loggers import mlflow, tensorboard, wandb
from probelight.output.loggers.files import write_files
from probelight.output.record import Record

WITH_MEDIA = {"TensorBoardLogger": tensorboard, "WandbLogger": wandb, "MLFlowLogger": mlflow}


@dataclass(frozen=True)
class Writer:
    """Writes records to one place: `numbers` on the training thread, and later `media` on another.

    Where a logger must not be called from another thread, `media` returns that call.
    """

    name: str  # for messages
    numbers: Callable[[Record], None] = lambda record: None
    media: Callable[[Record], Callable[[], None] | None] = lambda record: None


def writers_for(loggers: Sequence[Any], root: str, prefix_of: Callable[[Any], str]) -> list[Writer]:
    """The writers for these loggers.

    Pictures that a logger cannot take go to files in its folder, or else in `root`. `prefix_of` gives what a logger
    puts before its keys.
    """
    writers, folders = [], [] if loggers else [root]
    for logger in loggers:
        name = type(logger).__name__
        if own := next((module for kind, module in WITH_MEDIA.items() if is_a(logger, kind)), None):
            both = (partial(write, logger, prefix=prefix_of(logger)) for write in (own.write_numbers, own.write_media))
            writers.append(Writer(name, *both))
        elif not is_a(logger, "DummyLogger"):
            writers.append(Writer(name, partial(_write_scalars, logger)))
            folders.append(logger.log_dir or root)
    return writers + [Writer(f"the folder {x}", media=partial(write_files, x)) for x in dict.fromkeys(folders)]


def _write_scalars(logger: Any, record: Record) -> None:
    """Logs the scalars, which every logger takes."""
    logger.log_metrics({**record.scalars, "epoch": record.moment.epoch}, step=record.moment.step)
    logger.save()
