"""Where one probe's samples come from."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import SequentialSampler

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ArgumentError, Messages, ProbelightError
from probelight.core.trees import Path
from probelight.data.dataset_source import Reading, read_dataset
from probelight.data.samples import Form, Request, Samples
from probelight.data.selection import is_indexable
from probelight.data.stream_source import StreamSource
from probelight.inspection.step.agreement import distance
from probelight.inspection.step.recording import sketch_of
from probelight.isolation.child import ChildError

MOST_KEPT = 64 * 2**20  # bytes of samples between runs. More are read again.


class Source:
    """Reads the samples from the data set, for as long as that gives what the step gets.

    Otherwise, and where the data set cannot be indexed or read by us, it copies them out of validation's batches.
    """

    def __init__(self, request: Request, messages: Messages, sampler_of: Callable[[Any], Any]) -> None:
        self.request, self.probe, self.messages, self._sampler_of = request, request.probe, messages, sampler_of
        self.keeps_order = True  # False where the collate function or the step may sort the samples
        self._stream: StreamSource | None = None
        self._reading: Reading | None = None
        self._read_for: tuple[Any, ...] = ()
        self._length = 0  # of the data set
        self._order: Sequence[int] | None = None  # each position's index in the data set, where that is known
        self._expected: dict[Path, Tensor] | None = None  # a sketch of the first batch as the step should get it

    @property
    def collects(self) -> Form | None:
        """The form in which it copies samples out of validation, if it does."""
        return self._stream.form if self._stream else None

    @property
    def wanted_form(self) -> Form | None:
        """The form in which it needs the later batches of this validation, if it does."""
        return self._stream.form if self._stream is not None and self._stream.wants_more else None

    @property
    def can_collect(self) -> bool:
        """Whether the probe's samples can be recognised among validation's batches."""
        indices, order = self.probe.indices, self._order
        return self.probe.batch is None and (indices is None or (order is not None and all(map(self._comes, indices))))

    def loader_among(self, loaders: list[Any]) -> Any:
        if loaders and self.probe.loader >= len(loaders):
            raise ArgumentError(
                f"`loader={self.probe.loader}` is out of range: there are {len(loaders)}, counted from 0."
            )
        return loaders[self.probe.loader] if loaders else None

    def check(self, loader: Any, turn: int, real: Batch, transform: Callable[[Batch], Batch], edited: bool) -> None:
        """Holds our reading against validation's first batch, and turns to the real batches if it differs.

        `transform` applies the batch hooks. `edited` says whether other code may have changed the batch after those.
        """
        for again in (False, True):  # the data may have changed since it was read
            self._read(loader, turn, again)
            reading = self._reading
            if reading is None or self._stream is not None:
                return
            if reading.first_batch is not None:
                self._expected = _sketches(transform(reading.first_batch))
                self._reading = replace(reading, first_batch=None)
            if self._matches(reading, real, edited):
                return
        reason = "validation's batches are not those that we read from its data set"
        self._collect("step", reason)

    def collect_from_model(self) -> None:
        """From now on, takes the samples as the model gets them in real steps."""
        if self._stream is None or self._stream.form != "model":
            self._collect("model", None)

    def offer(self, batch: Batch, form: Form, first: bool, whole_validation: bool) -> None:
        if self._stream is not None and self._stream.form == form:
            self._stream.offer(batch, first, whole_validation)

    def read(self, loader: Any, turn: int) -> Samples | None:
        """The samples, or None until validation has had batches to copy them from."""
        self._read(loader, turn)
        if self._stream is None:
            if (reading := self._reading) is not None:
                size = sum(tensor.nbytes for tensor in trees.tensors(reading.samples.batch.tree).values())
                if self.request.fresh or (size > MOST_KEPT and reading.repeatable):
                    self._reading, self._read_for = None, ()
                return reading.samples
            return None if self.probe.batch is None else Samples(self.probe.batch, self.probe.size, None)
        samples, order = self._stream.read(), self._order
        if samples is None or samples.index is None:
            return samples
        known = self.keeps_order and order is not None and max(samples.index) < len(order)
        return replace(samples, index=[order[place] for place in samples.index] if order and known else None)

    def _read(self, loader: Any, turn: int, again: bool = False) -> None:
        if self._stream is not None:
            return
        if not is_indexable(loader):
            self._order = range(sys.maxsize)
            if self.probe.batch is None:
                self._collect("step", None)
            return
        self._length = len(loader.dataset)
        key = (loader, self._length, turn * self.request.fresh)
        if again or key != self._read_for:
            self._reading, self._read_for = None, ()  # before the next is read, to hold only one in memory
            try:
                self._reading = read_dataset(self.request, loader, self._sampler_of(loader), turn)
                self._order = self._reading.order
                self.keeps_order = self._reading.samples.index is not None
            except ChildError as error:
                in_order = type(getattr(loader.batch_sampler, "sampler", None)) is SequentialSampler
                self._order = range(len(loader.dataset)) if in_order else None
                if self.probe.batch is None:
                    self._collect("step", f"the data set cannot be read in a process of our own ({error})")
            self._read_for = key

    def _matches(self, reading: Reading, real: Batch, edited: bool) -> bool:
        """Samples that are shuffled or transformed at random can only be compared by their form."""
        expected, found = self._expected or {}, _sketches(real)
        if self.probe.batch is not None and not edited:
            return True
        if reading.order is None or not reading.repeatable:
            return not edited and expected.keys() == found.keys()
        return expected.keys() == found.keys() and distance(expected, found, torch.finfo().eps) < 1e-5

    def _collect(self, form: Form, reason: str | None) -> None:
        if not self.can_collect:
            self._reading, self._read_for = None, ()
            raise ProbelightError(
                f"The chosen samples cannot be explained: {reason}, and they cannot be told among the real ones. "
                "Pass a count as `probe`, or validate in one process without shuffling."
            )
        if reason is not None:
            self.messages.inform(f"{reason}, so the probe is taken from the real batches.")
        indices, order = self.probe.indices, self._order or ()
        positions = None if indices is None else [order.index(self._resolved(index)) for index in indices]
        self._stream, self._reading = StreamSource(self.request, form, positions), None

    def _resolved(self, index: int) -> int:
        return index + self._length if index < 0 else index

    def _comes(self, index: int) -> bool:
        return self._resolved(index) in (self._order or ())


def _sketches(batch: Batch) -> dict[Path, Tensor]:
    tensors = trees.tensors(batch.tree).items()
    return {
        path: sketch_of(x.reshape(1, -1)).cpu()
        for path, x in tensors
        if x.layout == torch.strided and not x.is_complex()
    }
