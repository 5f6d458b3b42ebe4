from textwrap import indent
from typing import Any

from probelight.writers.record import Record, wrapped


def write_tensorboard(logger: Any, record: Record) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary

    logger.log_metrics(record.scalars, step=record.step)
    writer = logger.experiment
    for key, picture in record.pictures.items():
        # `add_image` would encode the picture again, and slowly.
        image = Summary.Image(
            height=picture.image.height, width=picture.image.width, colorspace=3, encoded_image_string=picture.encoded
        )
        writer._get_file_writer().add_summary(
            Summary(value=[Summary.Value(tag=prefixed(logger, key), image=image)]), record.step
        )
    for key, histogram in record.histograms.items():
        counts, edges = histogram.counts, histogram.edges
        writer.add_histogram_raw(
            prefixed(logger, key),
            edges[0],
            edges[-1],
            sum(counts),
            histogram.total,
            histogram.squares,
            edges[1:],
            counts,
            record.step,
        )
    for key, text in record.texts.items():
        # Indented, Markdown takes it as code, and so leaves the user's words as they are.
        writer.add_text(prefixed(logger, key), indent(wrapped(text), "    "), record.step)
    for key, embedding in record.embeddings.items():
        rows = [
            [" ".join(str(cell).split()) or "-" for cell in row]
            for row in zip(*embedding.columns.values(), strict=True)
        ]
        # The projector has a folder for each step and tag, and complains on standard output about one that is there.
        tag = prefixed(logger, key) + ("" if record.stage == "fit" else f"/{record.stage}")
        writer.add_embedding(
            embedding.vectors, rows, global_step=record.step, tag=tag, metadata_header=list(embedding.columns)
        )
    writer.flush()


def prefixed(logger: Any, key: str) -> str:
    """As the logger's own `prefix=` does for scalars."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}" if logger._prefix else key
