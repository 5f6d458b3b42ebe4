"""Writes embeddings for TensorBoard's projector."""

import re
from collections.abc import Iterable
from typing import Any

from probelight.output.folders import Folder, unused_name
from probelight.output.record import Embedding

CONFIG_FILE = "projector_config.pbtxt"


def write_embedding(writer: Any, tag: str, step: int, embedding: Embedding) -> None:
    """Adds an embedding to those that the folder of a `SummaryWriter` lists, in the layout of `add_embedding`.

    That method would list only what this process wrote, and overwrite an embedding of the same tag and step.
    """
    from google.protobuf import text_format  # type: ignore[import-untyped]
    from tensorboard.plugins.projector import ProjectorConfig

    logs, subfolder = Folder(writer.get_logdir()), f"{step:05d}"
    stem = re.sub(r"[%/\\]", lambda special: f"%{ord(special[0]):02x}", tag)
    vectors = _tsv(embedding.vectors.tolist())
    metadata = _tsv([embedding.columns, *zip(*embedding.columns.values(), strict=True)])
    with logs.locked() as names:
        config = text_format.Parse(logs.read(CONFIG_FILE) if CONFIG_FILE in names else "", ProjectorConfig())
        name = unused_name(stem, "", Folder(f"{logs.path}/{subfolder}").names())
        files = Folder(f"{logs.path}/{subfolder}/{name}")
        files.write("tensors.tsv", vectors)
        files.write("metadata.tsv", metadata)
        config.embeddings.add(
            tensor_name=f"{tag}{name.removeprefix(stem)}:{subfolder}",
            tensor_path=f"{subfolder}/{name}/tensors.tsv",
            metadata_path=f"{subfolder}/{name}/metadata.tsv",
        )
        logs.write(CONFIG_FILE, text_format.MessageToString(config).encode())
    writer._projector_config = config  # the user's own `add_embedding` rewrites the file from this


def _tsv(rows: Iterable[Iterable[Any]]) -> bytes:
    """Tab-separated lines. The format has no quoting, so white space within a cell becomes one space."""
    return "".join("\t".join(" ".join(str(cell).split()) or "-" for cell in row) + "\n" for row in rows).encode()
