"""A bar for runs that take a while, where the Trainer shows one too."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from probelight.execution.chunks import Chunker

DELAY = 2.0  # seconds


@contextmanager
def showing_progress(chunker: Chunker, title: str, enabled: bool) -> Iterator[None]:
    """Shows a bar that counts samples through the model. How many there will be is known from the run before."""
    if not enabled:
        yield
        return
    with tqdm(desc=title, total=chunker.last_total, unit=" passes", delay=DELAY, leave=False) as bar:
        chunker.on_chunk = bar.update
        try:
            yield
        finally:
            chunker.on_chunk, chunker.last_total = None, bar.n or None
