"""Reading real TensorBoard event files and offline W&B runs back."""

import io
import json
import struct
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_tensorboard(folder):
    events = EventAccumulator(str(folder), size_guidance={"images": 0, "histograms": 0, "tensors": 0})
    events.Reload()
    return events


def pixels(encoded):
    return np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB"))


def wandb_records(folder):
    """The file is a 7-byte header and then chunks, which never cross a 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def read_wandb(folder):
    """The rows of the run's history. Nested keys are joined with dots."""
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(folder)
        if record.HasField("history")
    ]


def wandb_file(folder, path):
    (file,) = Path(folder).glob(f"wandb/offline-run-*/files/{path}")
    return file.read_bytes()


def picture(folder, key="overview"):
    (file,) = folder.glob(f"xai/{key}/*.png")
    return np.asarray(Image.open(file)).astype(int)
