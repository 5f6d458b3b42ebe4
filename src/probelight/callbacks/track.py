"""One probe, followed through a fit, a validation or a test."""

from typing import Any

from torch import nn

from probelight.callbacks.dataset_source import DatasetSource
from probelight.callbacks.route import Route
from probelight.callbacks.samples import Request, Samples
from probelight.callbacks.selection import is_indexable
from probelight.callbacks.stream_source import StreamSource
from probelight.messages import ArgumentError


class Track:
    def __init__(self, prefix: str, name: str, request: Request) -> None:
        self.name = name
        self.prefix = f"{prefix}/{name}" if name else prefix
        self.label = f" for {name!r}" if name else ""
        self.probe, self.fresh = request.probe, request.fresh
        # What was worked out about the model, kept for as long as it holds.
        self.route: Route | None = None
        self.prepared: Any = None  # the callback's own
        self._structure: list[tuple[str, type]] = []
        self._dataset = DatasetSource(request)
        self._stream = StreamSource(request)

    def loader_among(self, loaders: list[Any]) -> Any:
        return loaders[self.probe.loader] if self.probe.loader < len(loaders) else None

    def offer(self, loaders: list[Any], batch: Any, first: bool, whole_validation: bool) -> None:
        if self._is_streamed(self.loader_among(loaders)):
            self._stream.offer(batch, first, whole_validation)

    def read(self, loaders: list[Any], turn: int) -> Samples | None:
        if loaders and self.probe.loader >= len(loaders):
            raise ArgumentError(
                f"`loader={self.probe.loader}` is out of range: there are {len(loaders)}, counted from 0."
            )
        loader = self.loader_among(loaders)
        return self._stream.read() if self._is_streamed(loader) else self._dataset.read(loader, turn)

    def follow_model(self, module: nn.Module) -> None:
        """Quantisation and growing models swap their layers in mid-run."""
        structure = [(name, type(part)) for name, part in module.named_modules()]
        if structure != self._structure:
            self._structure = structure
            self.start_afresh()

    def start_afresh(self) -> None:
        self.route = self.prepared = None

    def _is_streamed(self, loader: Any) -> bool:
        return self.probe.batch is None and not is_indexable(loader)
