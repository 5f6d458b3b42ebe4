"""Where one probe's samples come from."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import SequentialSampler

from probelight.core import trees
from probelight.core.batch import Batch
from probelight.core.messages import ArgumentError, Messages, ProbelightError
from probelight.core.trees import Path
from probelight.data.dataset_source import Preview, read_preview, read_samples
from probelight.data.samples import Form, Request, Samples
from probelight.data.selection import is_indexable
from probelight.data.stream_source import StreamSource
from probelight.inspection.step.agreement import distance
from probelight.inspection.step.recording import sketch_of
from probelight.isolation.child import ChildError

MOST_KEPT = 2**30  # bytes of samples between runs. More are read again.


class Source:
    """Reads the samples from the data set, for as long as that gives what the step gets.

    Otherwise, and where the data set cannot be indexed or read by us, it copies them out of validation's batches.
    """

    def __init__(self, request: Request, messages: Messages, sampler_of: Callable[[Any], Any]) -> None:
        self.request, self.probe, self.messages, self._sampler_of = request, request.probe, messages, sampler_of
        self.keeps_order = True  # False where the collate function or the step may sort the samples
        self._stream: StreamSource | None = None
        self._loader: Any = None
        self._length = 0  # of its data set
        self._preview: Preview | None = None
        self._kept: Samples | None = None
        self._unreadable: str | None = None  # why
        self._order: Sequence[int] | None = None  # each position's index in the data set, where that is known
        self._expected: dict[Path, Tensor] = {}  # a sketch of the first batch as the step should get it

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
        findable = self.keeps_order and order is not None and all(map(self._comes, indices or ()))
        return self.probe.batch is None and (indices is None or findable)

    def loader_among(self, loaders: list[Any]) -> Any:
        if loaders and self.probe.loader >= len(loaders):
            raise ArgumentError(
                f"`loader={self.probe.loader}` is out of range: there are {len(loaders)}, counted from 0."
            )
        return loaders[self.probe.loader] if loaders else None

    def check(self, loader: Any, real: Batch, transform: Callable[[Batch], Batch], edited: bool) -> None:
        """Holds our reading against validation's first batch, and turns to the real batches if it differs.

        `transform` applies the batch hooks. `edited` says whether other code may have changed the batch after those.
        """
        if not self._follow(loader) or (self.probe.batch is not None and not edited):
            return
        found = _sketches(real)
        if self._preview is not None and self._matches(self._preview, found, edited, whole_form=True):
            return
        self._kept = None if self._preview is not None else self._kept  # the data may have changed
        with self._reading():
            preview = read_preview(loader, self.request.seed)
            self._expected = {} if preview.first_batch is None else _sketches(transform(preview.first_batch))
            self._preview, self._order = replace(preview, first_batch=None), preview.order
            self.keeps_order = not preview.sorts
            if not self._matches(preview, found, edited, whole_form=False):
                self._collect("step", "validation's batches are not those that we read from its data set")

    def collect_from_model(self, sorts: bool) -> None:
        """From now on, takes the samples as the model gets them in real steps, which may sort them."""
        self.keeps_order &= not sorts
        if self.collects != "model":
            self._collect("model", None)

    def read(self, loader: Any, turn: int) -> Samples | None:
        """The samples, or None until validation has had batches to copy them from."""
        if self._follow(loader):
            with self._reading():
                samples = self._kept or read_samples(self.request, loader, self._sampler_of(loader), turn)
                self._kept = samples if self._is_worth_keeping(samples) else None
                return samples
        if self._stream is None:
            return None if self.probe.batch is None else Samples(self.probe.batch, self.probe.size, None)
        copied, order = self._stream.read(), self._order
        if copied is None or copied.index is None:
            return copied
        known = self.keeps_order and order is not None and max(copied.index) < len(order)
        return replace(copied, index=[order[place] for place in copied.index] if order and known else None)

    def offer(self, batch: Batch, form: Form, first: bool, whole_validation: bool) -> None:
        if self._stream is not None and self._stream.form == form:
            self._stream.offer(batch, first, whole_validation)

    def _follow(self, loader: Any) -> bool:
        """Notices another loader, and says whether the samples are to be read from its data set."""
        if self._stream is None and not is_indexable(loader):
            self._order = range(sys.maxsize)
            if self.probe.batch is None:
                self._collect("step", None)
        if self._stream is not None or not is_indexable(loader):
            return False
        if loader is not self._loader or len(loader.dataset) != self._length:
            self._loader, self._length, self._preview, self._kept = loader, len(loader.dataset), None, None
        if self._unreadable and self.probe.batch is None:
            self._collect("step", self._unreadable)
        return not self._unreadable

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Gives the data set up if our process cannot read it."""
        try:
            yield
        except ChildError as error:
            self._unreadable = f"the data set cannot be read in a process of our own ({error})"
            if type(getattr(self._loader.batch_sampler, "sampler", None)) is SequentialSampler:
                self._order = range(self._length)
            self._follow(self._loader)

    def _is_worth_keeping(self, samples: Samples) -> bool:
        """Whether a change in the data would be noticed and they are small, or they could not be read alike again."""
        preview, size = self._preview, sum(x.nbytes for x in trees.tensors(samples.contents).values())
        if self.request.fresh or preview is None:
            return not self.request.fresh and size <= MOST_KEPT
        return not preview.repeatable or (preview.order is not None and size <= MOST_KEPT)

    def _matches(self, preview: Preview, found: dict[Path, Tensor], edited: bool, whole_form: bool) -> bool:
        """Samples that are shuffled or transformed at random can only be compared by their form."""
        if self._expected.keys() != found.keys():
            return False
        if preview.order is not None and preview.repeatable:
            return distance(self._expected, found, torch.finfo().eps) < 1e-5
        return not edited and (
            not whole_form or all(x.shape == self._expected[path].shape for path, x in found.items())
        )

    def _collect(self, form: Form, reason: str | None) -> None:
        if not self.can_collect:
            raise ProbelightError(
                f"The chosen samples cannot be explained: {reason or 'the step sorts its samples'}, and they "
                "cannot be told among the real ones. Pass a count as `probe`, or validate in one process "
                "without shuffling."
            )
        if reason is not None:
            self.messages.inform(f"{reason}, so the probe is taken from the real batches.")
        indices, order = self.probe.indices, self._order or ()
        positions = None if indices is None else [order.index(self._resolved(index)) for index in indices]
        self._stream, self._kept = StreamSource(self.request, form, positions), None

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
