"""Chooses the writer for each logger."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from probelight.core.libraries import is_a
from probelight.output.loggers.files import write_files
from probelight.output.loggers.mlflow import write_mlflow
from probelight.output.loggers.tensorboard import write_tensorboard
from probelight.output.loggers.wandb import write_wandb
from probelight.output.record import Record

Writer = Callable[[Record], None]


def writers_for(loggers: Sequence[Any], root: str, prefix_of: Callable[[Any], str]) -> list[tuple[str, Writer]]:
    """The writers for these loggers, each with a name for messages.

    Pictures that a logger cannot take go to files in its folder, or else in `root`. `prefix_of` gives what a logger
    puts before its keys.
    """
    writers: list[tuple[str, Writer]] = []
    folders = [] if loggers else [root]
    for logger in loggers:
        name = type(logger).__name__
        if is_a(logger, "TensorBoardLogger"):
            writers.append((name, partial(write_tensorboard, logger, prefix=prefix_of(logger))))
        elif is_a(logger, "WandbLogger"):
            writers.append((name, partial(write_wandb, logger, prefix=prefix_of(logger))))
        elif is_a(logger, "MLFlowLogger"):
            writers.append((name, partial(write_mlflow, logger, prefix=prefix_of(logger))))
        elif not is_a(logger, "DummyLogger"):
            writers.append((name, partial(_write_scalars, logger)))
            folders.append(logger.log_dir or root)
    return writers + [(f"the folder {folder}", partial(write_files, folder)) for folder in dict.fromkeys(folders)]


def _write_scalars(logger: Any, record: Record) -> None:
    """Logs the scalars, which every logger takes."""
    logger.log_metrics({**record.scalars, "epoch": record.moment.epoch}, step=record.moment.step)
    logger.save()
