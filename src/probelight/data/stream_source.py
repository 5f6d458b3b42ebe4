"""Taking a probe from validation's own batches."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ArgumentError, ProbelightError
from probelight.data.samples import Form, Request, Samples
from probelight.data.selection import classes_in_turn
from probelight.inspection.labels import classes_in


class StreamSource:
    """Copies samples out of validation's own batches.

    The samples of the sanity check serve until one whole validation has been seen. They are then replaced only if that
    validation had more classes or more samples to offer. `positions` picks samples by their place in the stream.
    """

    def __init__(self, request: Request, form: Form, positions: list[int] | None) -> None:
        self.request, self.form, self.positions = request, form, positions
        self._kept: Samples | None = None
        self._variety = (0, 0)
        self._settled = False
        self._shapes: Any = None
        self._start_over()

    @property
    def wants_more(self) -> bool:
        """Whether it needs the later batches of this validation."""
        has_all = self.positions is not None and self._seen > max(self.positions) + self.request.background
        return not self._settled and not has_all

    def offer(self, batch: Batch, first: bool, whole_validation: bool) -> None:
        if first:
            shapes = [x.shape[1:] for x in batch.tensors.values() if x.is_floating_point() or x.ndim > 2]
            if shapes != self._shapes or self.request.fresh:
                self._kept, self._variety, self._settled, self._shapes = None, (0, 0), False, shapes
            self._start_over()
            self._whole = whole_validation
        if self.wants_more:
            self._collect(batch)

    def read(self) -> Samples | None:
        """The samples, with their positions as their index. None until there has been a batch to copy from."""
        indices = self.positions
        if self._pool is not None:
            size = min(self.request.probe.size, self._pool.size)
            missing = sorted(set(indices or ()) - set(self._index))
            if missing and self._whole and missing[0] < self._seen:
                raise ProbelightError("The chosen samples lie in batches of different sizes. Pass a count as `probe`.")
            if missing and self._whole:
                raise ArgumentError(
                    f"Probe index {missing[0]} is out of range: validation has {self._seen} samples. Change `indices`."
                )
            variety = (len(set(self._classes[:size])), self._pool.size)
            if variety > self._variety and not missing:
                self._kept, self._variety = self._samples(self._pool, size), variety
            self._settled = self._whole
            self._start_over()
        return self._kept

    def _start_over(self) -> None:
        self._pool: Batch | None = None
        self._classes: list[int] = []
        self._index: list[int] = []
        self._seen = 0
        self._whole = False

    def _collect(self, batch: Batch) -> None:
        start, self._seen = self._seen, self._seen + batch.size
        if self._pool is not None and not self._pool.can_join(batch):
            return  # padded to another length
        index = self._index + list(range(start, self._seen))
        classes = self._classes + (classes_in(batch, self.request.label) or [0] * batch.size)
        wanted = self.positions
        order = classes_in_turn(classes)
        if wanted is None:
            order = order[: self.request.probe.size + self.request.background]
        else:
            rest = [place for place in order if index[place] not in wanted]
            order = [index.index(number) for number in wanted if number in index] + rest[: self.request.background]
        if any(place >= len(self._index) for place in order):
            with torch.inference_mode(False):
                copy = Batch.of(trees.map_tensors(batch.tree, lambda x: x.detach().to("cpu", copy=True)), batch.size)
                copy = replace(copy, time_first=batch.time_first)
                self._pool = (copy if self._pool is None else self._pool.join(copy)).take(order)
            self._classes, self._index = [classes[place] for place in order], [index[place] for place in order]

    def _samples(self, pool: Batch, size: int) -> Samples:
        order = list(range(pool.size))
        if self.positions is None:
            order[:size] = np.argsort(self._classes[:size], kind="stable").tolist()
        return Samples(pool.take(order), size, [self._index[place] for place in order[:size]], self.form)
