"""Writes a record to TensorBoard, with a description for each panel and a layout that puts the main ones first."""

from textwrap import indent
from typing import Any
from weakref import WeakSet

import fsspec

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


def write_tensorboard(logger: Any, record: Record, prefix: str = "") -> None:
    """Writes a record. `prefix` is the one that the logger itself puts before scalars' keys.

    The `add_*` methods take no description, and `add_image` would encode each picture again.
    """
    from tensorboard.compat.proto import summary_pb2 as proto
    from torch.utils.tensorboard import summary

    writer = logger.experiment
    events = writer._get_file_writer()

    def add(key: str, plugin: str, data_class: Any, tag_ending: str = "", **content: Any) -> None:
        # Without a data class, TensorBoard's fast loader drops the description.
        metadata = proto.SummaryMetadata(summary_description=description_of(key), data_class=data_class)
        metadata.plugin_data.plugin_name = plugin
        value = proto.Summary.Value(tag=prefix + key + tag_ending, metadata=metadata, **content)
        events.add_summary(proto.Summary(value=[value]), record.moment.step)

    _add_layout(writer)
    for key, number in record.scalars.items():
        add(key, "scalars", proto.DATA_CLASS_SCALAR, simple_value=number)
    for key, picture in record.pictures.items():
        width, height = picture.image.size
        image = proto.Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=picture.encoded)
        add(key, "images", proto.DATA_CLASS_BLOB_SEQUENCE, image=image)
    for key, histogram in record.histograms.items():
        add(key, "histograms", proto.DATA_CLASS_TENSOR, histo=_histogram(histogram))
    for key, text in record.texts.items():
        # Markdown takes indented text as code, and so leaves the user's words as they are.
        (value,) = summary.text("", indent(wrapped(text), "    ")).value
        add(key, "text", proto.DATA_CLASS_TENSOR, value.tag, tensor=value.tensor)
    writer.flush()
    for key, embedding in record.embeddings.items():
        tag = prefix + key + ("" if record.moment.stage == "fit" else f"/{record.moment.stage}")
        write_embedding(writer, tag, record.moment.step, embedding)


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
