"""Writes a record to Weights & Biases."""

import html
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL.Image import Image

from probelight.output.record import Record, wrapped


def write_wandb(logger: Any, record: Record) -> None:
    """Logs a record as one row.

    The row goes through the logger, which adds the Trainer's step as a field and leaves W&B's own step alone.
    """
    import wandb

    row: dict[str, Any] = dict(record.scalars)
    for key, histogram in record.histograms.items():
        row[key] = wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))  # type: ignore[arg-type]
    for key, text in record.texts.items():
        row[key] = wandb.Html(f"<pre>{html.escape(wrapped(text))}</pre>", data_is_not_path=True)
    tables = {key: {**found.columns, "vector": found.vectors.tolist()} for key, found in record.embeddings.items()}
    for key, columns in (record.tables | tables).items():
        cells = [
            [wandb.Image(x, file_type="jpg") if isinstance(x, Image) else x for x in column]
            for column in columns.values()
        ]
        row[key] = wandb.Table(list(columns), [list(line) for line in zip(*cells, strict=True)])
    for title, text in record.alerts:
        logger.experiment.alert(title=title[:63], text=text[:4000], level="WARN", wait_duration=0)
    with TemporaryDirectory() as folder:
        for number, (key, picture) in enumerate(record.pictures.items()):
            file = Path(folder, f"{number}.{picture.ending}")  # from a file, W&B does not encode the picture again
            file.write_bytes(picture.encoded)
            row[key] = wandb.Image(str(file), caption=str(record.moment))
        logger.log_metrics(row, step=record.moment.step)
