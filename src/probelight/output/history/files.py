"""The files of a history: their names, formats and checksums."""

import json
import re
import zlib
from typing import Any

import safetensors.torch
from torch import Tensor

from probelight.core.messages import ProbelightError
from probelight.output.folders import Folder

FORMAT = 1
RUN_FILE = "run.json"
FINDINGS_FILE = "findings.json"


class DamagedFileError(ProbelightError):
    """A file of a history is missing, cut short or changed."""


class HistoryFolder(Folder):
    """Reads and writes the files of one history. A missing or damaged file raises an error that names it."""

    def entries(self) -> list[int]:
        """The numbers of the saved entries, in order."""
        return sorted(int(name[:-5]) for name in self.names() if re.fullmatch(r"\d{6,}\.json", name))

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=1).encode())

    def write_tensors(self, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Writes a safetensors file. Returns its name and checksum, which `read_tensors` takes."""
        content = encoded(tensors)
        self.write(name, content)
        return {"file": name, "crc32": zlib.crc32(content)}

    def read(self, name: str) -> bytes:
        try:
            return super().read(name)
        except FileNotFoundError:
            raise self.damaged(name, "it is missing") from None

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

    def damaged(self, name: str, reason: str) -> DamagedFileError:
        cure = "delete it" if name == FINDINGS_FILE else "delete its entry's .json file"
        return DamagedFileError(f"{self.path}/{name} is damaged: {reason}. Copy it again, or {cure}.")


def encoded(tensors: dict[str, Tensor]) -> bytes:
    """The tensors as the bytes of a safetensors file."""
    # Copies, because safetensors refuses tensors that share memory.
    return safetensors.torch.save({key: tensor.clone().contiguous() for key, tensor in tensors.items()})
