"""Writes a record to MLflow."""

import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from probelight.output.loggers.files import files_of, stem_for
from probelight.output.loggers.keys import shortened
from probelight.output.record import Record

LONGEST_KEY = 250


def write_numbers(logger: Any, record: Record, prefix: str = "") -> None:
    """Logs scalars as metrics. `prefix` is the one that the logger itself puts before their keys."""
    metrics = {_accepted(key, LONGEST_KEY - len(prefix)): value for key, value in record.scalars.items()}
    logger.log_metrics(metrics | {"epoch": record.moment.epoch}, step=record.moment.step)


def write_media(logger: Any, record: Record, prefix: str = "") -> None:
    """Logs pictures and texts as artifacts of the logger's run."""
    if files := files_of(record):
        # MLflow overwrites an artifact of the same name, and two runs can share a step.
        stem = f"{stem_for(record.moment)}-time={time.time_ns() // 1_000_000}"
        with TemporaryDirectory() as folder:
            for key, ending, content in files:
                file = Path(folder, _accepted(prefix + key, LONGEST_KEY), stem + ending)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            logger.experiment.log_artifacts(logger.run_id, folder)


def _accepted(key: str, most: int) -> str:
    """The key in the characters that both MLflow and its logger take.

    The others are spelled out. The logger would drop them, which makes one key of "cam" and "cam++".
    """
    return shortened(re.sub(r"[^a-zA-Z0-9_/. -]", lambda bad: f"_u{ord(bad[0]):x}", key.replace("+", "_plus")), most)
