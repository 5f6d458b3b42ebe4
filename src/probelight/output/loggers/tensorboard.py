"""Writes a record to TensorBoard, with a description for each panel and a layout that puts the main ones first."""

from textwrap import indent
from typing import Any
from weakref import WeakSet

import fsspec

from probelight.core.libraries import is_framework
from probelight.output.descriptions import description_of
from probelight.output.loggers.projector import write_embedding
from probelight.output.record import Histogram, Record, wrapped

# For the Custom Scalars tab. The patterns hold for any prefix, method and probe.
LAYOUT = {
    "probelight": {
        "Faithfulness: which map to believe (0 is chance)": ["Multiline", [".*/faithfulness$"]],
        "Drift: how far maps moved since the last run": ["Multiline", [".*/drift$"]],
        "Shortcut score: is the model cheating?": ["Multiline", [".*/shortcut/score$"]],
    }
}
_with_layout: WeakSet[Any] = WeakSet()


def write_numbers(logger: Any, record: Record, prefix: str = "") -> None:
    """Writes the scalars. `prefix` is the one that the logger itself puts before their keys."""
    _checksum_in_c()
    _add_layout(logger.experiment)
    if is_framework(getattr(logger.log_metrics, "__module__", "")):
        _add(logger, record, [_described(prefix + key, "scalars", simple_value=x) for key, x in record.scalars.items()])
    else:  # the user's own may rename or mirror them, which counts for more than their descriptions
        logger.log_metrics(record.scalars, step=record.moment.step)


def write_media(logger: Any, record: Record, prefix: str = "") -> None:
    """Writes all else. The writer puts events into a queue, so any thread may call it."""
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import summary

    for key, picture in record.pictures.items():
        width, height = picture.image.size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=picture.encoded)
        _add(logger, record, [_described(prefix + key, "images", image=image)])
    values = [_described(prefix + key, "histograms", histo=_histogram(x)) for key, x in record.histograms.items()]
    for key, text in record.texts.items():
        # Markdown takes indented text as code, and so leaves the user's words as they are.
        (plain,) = summary.text(prefix + key, indent(wrapped(text), "    ")).value
        values.append(_described(prefix + key, "text", tensor=plain.tensor))
        values[-1].tag = plain.tag
    _add(logger, record, values)
    logger.experiment.flush()
    for key, embedding in record.embeddings.items():
        tag = prefix + key + ("" if record.moment.stage == "fit" else f"/{record.moment.stage}")
        write_embedding(logger.experiment, tag, record.moment.step, embedding)


def _described(tag: str, plugin: str, **content: Any) -> Any:
    """A summary's value. The writer's `add_*` methods take no description, and would encode each picture again."""
    from tensorboard.compat.proto import summary_pb2 as proto

    # Without a data class, TensorBoard's fast loader drops the description.
    kinds = {"scalars": proto.DATA_CLASS_SCALAR, "images": proto.DATA_CLASS_BLOB_SEQUENCE}
    metadata = proto.SummaryMetadata(data_class=kinds.get(plugin, proto.DATA_CLASS_TENSOR))
    metadata.summary_description, metadata.plugin_data.plugin_name = description_of(tag), plugin
    return proto.Summary.Value(tag=tag, metadata=metadata, **content)


def _add(logger: Any, record: Record, values: list[Any]) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary

    if values:
        logger.experiment._get_file_writer().add_summary(Summary(value=values), record.moment.step)


def _checksum_in_c() -> None:
    """TensorBoard's own is plain Python, and holds the interpreter's lock for a fifth of a second for each megabyte."""
    import google_crc32c
    from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

    pywrap_tensorflow.crc32c = lambda data: google_crc32c.value(bytes(data))


def _histogram(histogram: Histogram) -> Any:
    from tensorboard.compat.proto.summary_pb2 import HistogramProto

    counts, edges = histogram.counts, histogram.edges
    sums = {"sum": histogram.total, "sum_squares": histogram.squares}
    return HistogramProto(min=edges[0], max=edges[-1], num=sum(counts), bucket_limit=edges[1:], bucket=counts, **sums)


def _add_layout(writer: Any) -> None:
    """TensorBoard shows only a run's last layout, so ours is left out where the user has written one."""
    from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG

    events = writer._get_file_writer()
    if events not in _with_layout:
        _with_layout.add(events)
        writer.flush()
        with fsspec.open(events.event_writer._file_name, expand=False) as file:
            if CONFIG_SUMMARY_TAG.encode() not in file.read():
                writer.add_custom_scalars(LAYOUT)
