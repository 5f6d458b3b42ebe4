"""Bounds the pictures and texts that a training leaves on disk."""

import zlib
from collections.abc import Hashable
from contextlib import suppress

from probelight.output.folders import Folder, unused_name
from probelight.output.pictures.thinning import Thinned

MOST_FILES = 50


class BoundedFiles:
    """Writes series of files, and keeps at most `MOST_FILES` of each: the first, the latest, and evenly spaced ones.

    Trainings may share a folder, so it overwrites nothing, and deletes only what it wrote itself and finds unchanged.
    """

    def __init__(self) -> None:
        self._series: dict[Hashable, Thinned[tuple[str, int]]] = {}  # names and checksums

    def add(self, folder: Folder, series: Hashable, stem: str, ending: str, content: bytes) -> None:
        """Writes the next file of a series, and deletes those that no longer fit."""
        with folder.locked() as names:
            name = unused_name(stem, ending, names)
            folder.write(name, content)
        kept = self._series.setdefault((folder.root, ending, series), Thinned(MOST_FILES))
        before = kept.items
        kept.append((name, zlib.crc32(content)))
        for dropped, checksum in set(before) - set(kept.items):
            with suppress(FileNotFoundError):
                if zlib.crc32(folder.read(dropped)) == checksum:
                    folder.remove(dropped)
