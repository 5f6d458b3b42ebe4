"""A folder on any file system that fsspec knows, which several processes may write to.

Paths are literal. Only what all file systems have is used: no exclusive creation, and no call that expands a glob.
"""

import os
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import has_magic

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

PATIENCE = 10.0  # seconds, after which a lock counts as left by a killed process
LOCK = ".probelight-lock-"


class Folder:
    """Lists, reads, writes and removes the files of one folder, which is made at the first write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path).rstrip("/") or "/"
        self.filesystem, self.root = url_to_fs(self.path)
        self._is_made = False

    def names(self) -> list[str]:
        """The names of the files, or none if the folder does not exist."""
        self.filesystem.invalidate_cache()
        listed = self.filesystem.ls(self.root, detail=False) if self.filesystem.isdir(self.root) else []
        return sorted(name.rpartition("/")[2] for name in listed)

    def read(self, name: str) -> bytes:
        content: bytes = self.filesystem.cat_file(f"{self.root}/{name}")
        return content

    def size(self, name: str) -> int:
        return int(self.filesystem.size(f"{self.root}/{name}"))

    def write(self, name: str, content: bytes) -> None:
        """Writes a file so that a reader sees all of it or none, where the file system allows that."""
        if not self._moves():
            self._put(name, content)
            return
        partial = f".{uuid.uuid4().hex}.partial"
        try:
            self._put(partial, content)
            self.filesystem.mv(f"{self.root}/{partial}", f"{self.root}/{name}")
        except BaseException:
            self.remove(partial)
            raise

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.rm_file(f"{self.root}/{name}")

    @contextmanager
    def locked(self) -> Iterator[list[str]]:
        """Keeps other processes out of their own `locked` blocks, and gives the names of the files. For short work.

        Each process writes a marker and then lists the folder. Of two that overlap, at least one sees the other's
        marker, withdraws and tries again. After `PATIENCE` it goes on, and removes the markers that never went away.
        """
        deadline, stale = time.monotonic() + PATIENCE, None
        while True:
            marker = f"{LOCK}{uuid.uuid4().hex}"
            try:
                self._put(marker, b"")
                others = {name for name in self.names() if name.startswith(LOCK)} - {marker}
                stale = others if stale is None else stale & others
                if not others or time.monotonic() > deadline:
                    for name in stale:
                        self.remove(name)
                    yield self.names()  # again: the first listing may have begun before the last holder was done
                    return
            finally:
                self.remove(marker)
            time.sleep(random.SystemRandom().uniform(0.01, 0.3))  # the global generator is the training's

    def _put(self, name: str, content: bytes) -> None:
        if not self._is_made:
            self.filesystem.makedirs(self.root, exist_ok=True)
            self._is_made = True
        self.filesystem.pipe_file(f"{self.root}/{name}", content)

    def _moves(self) -> bool:
        """Whether to write under another name first.

        An object store shows only finished uploads anyway. And beyond the local disk, `mv` reads a path as a glob.
        """
        return isinstance(self.filesystem, LocalFileSystem) or not (self.filesystem.async_impl or has_magic(self.root))


def unused_name(stem: str, ending: str, taken: list[str]) -> str:
    """`stem + ending`, with "-v1", "-v2" and so on between them if that name is taken."""
    name, version = stem + ending, 0
    while name in taken:
        version += 1
        name = f"{stem}-v{version}{ending}"
    return name
