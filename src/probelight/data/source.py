"""Where one probe's samples come from."""

from collections.abc import Callable
from typing import Any

from probelight.core.messages import ArgumentError
from probelight.data.dataset_source import DatasetSource
from probelight.data.samples import Request, Samples
from probelight.data.selection import is_indexable
from probelight.data.stream_source import StreamSource


class Source:
    """Reads the samples from the data set where that can be indexed, and else copies them from validation's batches."""

    def __init__(self, request: Request) -> None:
        self.probe, self.fresh = request.probe, request.fresh
        self._dataset = DatasetSource(request)
        self._stream = StreamSource(request)

    def loader_among(self, loaders: list[Any]) -> Any:
        return loaders[self.probe.loader] if self.probe.loader < len(loaders) else None

    def offer(self, loaders: list[Any], batch: Any, first: bool, whole_validation: bool) -> None:
        if self._is_streamed(self.loader_among(loaders)):
            self._stream.offer(batch, first, whole_validation)

    def read(self, loaders: list[Any], sampler_of: Callable[[Any], Any], turn: int) -> Samples | None:
        if loaders and self.probe.loader >= len(loaders):
            raise ArgumentError(
                f"`loader={self.probe.loader}` is out of range: there are {len(loaders)}, counted from 0."
            )
        loader = self.loader_among(loaders)
        return (
            self._stream.read() if self._is_streamed(loader) else self._dataset.read(loader, sampler_of(loader), turn)
        )

    def _is_streamed(self, loader: Any) -> bool:
        return self.probe.batch is None and not is_indexable(loader)
