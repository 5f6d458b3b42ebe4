"""Writes a record to TensorBoard."""

from textwrap import indent
from typing import Any

from probelight.output.loggers.projector import write_embedding
from probelight.output.record import Record, wrapped


def write_tensorboard(logger: Any, record: Record, prefix: str = "") -> None:
    """Writes a record. `prefix` is the one that the logger itself puts before scalars' keys."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    logger.log_metrics(record.scalars, step=record.moment.step)
    writer = logger.experiment
    for key, picture in record.pictures.items():
        # `add_image` would encode the picture again, and slowly.
        image = Summary.Image(
            height=picture.image.height, width=picture.image.width, colorspace=3, encoded_image_string=picture.encoded
        )
        writer._get_file_writer().add_summary(
            Summary(value=[Summary.Value(tag=prefix + key, image=image)]), record.moment.step
        )
    for key, histogram in record.histograms.items():
        counts, edges = histogram.counts, histogram.edges
        writer.add_histogram_raw(
            prefix + key,
            edges[0],
            edges[-1],
            sum(counts),
            histogram.total,
            histogram.squares,
            edges[1:],
            counts,
            record.moment.step,
        )
    for key, text in record.texts.items():
        # Markdown takes indented text as code, and so leaves the user's words as they are.
        writer.add_text(prefix + key, indent(wrapped(text), "    "), record.moment.step)
    writer.flush()
    for key, embedding in record.embeddings.items():
        tag = prefix + key + ("" if record.moment.stage == "fit" else f"/{record.moment.stage}")
        write_embedding(writer, tag, record.moment.step, embedding)
