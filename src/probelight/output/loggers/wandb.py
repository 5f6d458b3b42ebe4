"""Writes a record to Weights & Biases."""

import html
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL.Image import Image

from probelight.core.messages import ProbelightError
from probelight.output.background import pause_for_forks
from probelight.output.loggers.keys import shortened
from probelight.output.record import Record, wrapped

LONGEST_ARTIFACT_NAME = 128
NO_WAIT = timedelta(milliseconds=1)  # zero means the default, which drops an alert within a minute of the last


def write_numbers(logger: Any, record: Record, prefix: str = "") -> None:
    """Starts the run if need be, and sends the alerts. The scalars go into one row with the media."""
    run = logger.experiment
    for title, text in record.alerts:
        run.alert(title=title[:63], text=text[:4000], level="WARN", wait_duration=NO_WAIT)


def write_media(logger: Any, record: Record, prefix: str = "") -> Callable[[], None]:
    """Prepares a record's row, and returns the call that logs it. `prefix` is what the logger puts before each key.

    Only the training thread may make that call, because each row moves W&B's own step and ends the user's open one.
    """
    import wandb

    run, row, folder = logger.experiment, dict[str, Any](record.scalars), TemporaryDirectory()
    for key, histogram in record.histograms.items():
        row[key] = wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))  # type: ignore[arg-type]
    for key, text in record.texts.items():
        row[key] = wandb.Html(f"<pre>{html.escape(wrapped(text))}</pre>", data_is_not_path=True)
    vectors = {key: {**found.columns, "vector": found.vectors.tolist()} for key, found in record.embeddings.items()}
    tables = {_table_key(key, f"{run.id}{prefix}"): columns for key, columns in (record.tables | vectors).items()}
    row |= {key: _table(columns) for key, columns in tables.items() if key is not None}
    for number, (key, picture) in enumerate(record.pictures.items()):
        pause_for_forks()
        if getattr(run.settings, "allow_media_symlink", False):  # W&B would only link to our temporary file
            row[key] = wandb.Image(picture.image, caption=str(record.moment), file_type=picture.ending)
        else:
            file = Path(folder.name, f"{number}.{picture.ending}")  # from a file, W&B does not encode it again
            file.write_bytes(picture.encoded)
            row[key] = wandb.Image(str(file), caption=str(record.moment))

    def log() -> None:
        with folder:
            logger.log_metrics(row, step=record.moment.step)  # it adds the Trainer's step as a field
        if None in tables:
            raise ProbelightError(
                f"The tables are left out: W&B allows {LONGEST_ARTIFACT_NAME} characters for their names, and the "
                "run's id and the logger's prefix take nearly all. Shorten those."
            )

    return log


def _table(columns: dict[str, list[Any]]) -> Any:
    import wandb

    cells = [
        [wandb.Image(x, file_type="jpg") if isinstance(x, Image) else x for x in column] for column in columns.values()
    ]
    return wandb.Table(list(columns), [list(line) for line in zip(*cells, strict=True)])


def _table_key(key: str, id_and_prefix: str) -> str | None:
    """The key, shortened if its table's artifact would get too long a name, or None if even that does not fit.

    W&B names the artifact "run-<id>-<key>", drops the characters that it forbids, and adds a checksum of 7.
    """

    def length(text: str) -> int:
        return len(re.sub(r"[^a-zA-Z0-9_.-]", "", text))

    room = LONGEST_ARTIFACT_NAME - len("run--") - 7 - length(id_and_prefix)
    return next((one for one in (key, shortened(key, room)) if length(one) <= room), None)
