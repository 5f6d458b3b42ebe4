"""A history's folder, on any file system that fsspec knows."""

import json
import os
import re
import uuid
import zlib
from contextlib import suppress
from typing import Any

import safetensors.torch
from fsspec.core import url_to_fs
from torch import Tensor

from probelight.core.messages import ProbelightError

FORMAT = 1
RUN_FILE = "run.json"
FINDINGS_FILE = "findings.json"


class Folder:
    """Reads and writes the files of one history. A missing or damaged file raises an error that names it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path).rstrip("/") or "/"
        self.filesystem, self.root = url_to_fs(self.path)

    def names(self) -> list[str]:
        """The names of the files, or none if the folder does not exist."""
        self.filesystem.invalidate_cache()
        listed = self.filesystem.ls(self.root, detail=False) if self.filesystem.isdir(self.root) else []
        return sorted(name.rpartition("/")[2] for name in listed)

    def entries(self) -> list[int]:
        """The numbers of the saved entries, in order."""
        return sorted(int(name[:-5]) for name in self.names() if re.fullmatch(r"\d{6,}\.json", name))

    def write(self, name: str, content: bytes) -> None:
        """Writes a file atomically: a reader sees all of it or none."""
        self.filesystem.makedirs(self.root, exist_ok=True)
        partial = f"{self.root}/.{uuid.uuid4().hex}.partial"
        try:
            self.filesystem.pipe_file(partial, content)
            self.filesystem.mv(partial, f"{self.root}/{name}")
        finally:
            if self.filesystem.exists(partial):
                self.filesystem.rm_file(partial)

    def claim(self, run_id: str) -> None:
        """Marks the folder as a training's own, unless another has done so first."""
        self.filesystem.makedirs(self.root, exist_ok=True)
        with suppress(FileExistsError), self.filesystem.open(f"{self.root}/{RUN_FILE}", "xb") as file:
            file.write(json.dumps({"format": FORMAT, "id": run_id}).encode())

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=1).encode())

    def write_tensors(self, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Writes a safetensors file. Returns its name and checksum, which `read_tensors` takes."""
        content = encoded(tensors)
        self.write(name, content)
        return {"file": name, "crc32": zlib.crc32(content)}

    def read(self, name: str) -> bytes:
        try:
            content: bytes = self.filesystem.cat_file(f"{self.root}/{name}")
        except FileNotFoundError:
            raise self.damaged(name, "it is missing") from None
        return content

    def read_json(self, name: str, *keys: str) -> dict[str, Any]:
        """Reads a JSON file, and checks that its format is known and that it has `keys`."""
        content = self.read(name)
        try:
            found: dict[str, Any] = json.loads(content)
            newer = found["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(name, repr(error)) from None
        if newer:
            raise ProbelightError(
                f"{self.path}/{name} has format {found['format']}, which is newer than the {FORMAT} that this "
                "probelight reads. Upgrade probelight."
            )
        if missing := [key for key in keys if key not in found]:
            raise self.damaged(name, f"it lacks {missing[0]!r}")
        return found

    def read_tensors(self, reference: dict[str, Any]) -> dict[str, Tensor]:
        """Reads the file that `write_tensors` wrote, and verifies its checksum."""
        name = reference["file"].rpartition("/")[2]
        content = self.read(name)
        if zlib.crc32(content) != reference["crc32"]:
            raise self.damaged(name, "its checksum is wrong")
        return safetensors.torch.load(content)

    def remove(self, name: str) -> None:
        self.filesystem.rm_file(f"{self.root}/{name}")

    def damaged(self, name: str, reason: str) -> ProbelightError:
        return ProbelightError(
            f"{self.path}/{name} is damaged: {reason}. Copy it again, or delete its entry's .json file."
        )


def encoded(tensors: dict[str, Tensor]) -> bytes:
    """The tensors as the bytes of a safetensors file."""
    # Copies, because safetensors refuses tensors that share memory.
    return safetensors.torch.save({key: tensor.clone().contiguous() for key, tensor in tensors.items()})
