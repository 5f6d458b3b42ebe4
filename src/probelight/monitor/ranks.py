"""Sharing work between processes. Every rank must reach each exchange, whatever went wrong before it."""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode

from probelight.core.messages import ProbelightError
from probelight.monitor.faults import Faults

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among those that train together. `sharded` ranks each hold a part of the model."""

    rank: int = 0
    count: int = 1
    sharded: bool = False

    def rows_among(self, size: int) -> range:
        """The samples that this rank explains. Ranks that share a model all make the same passes."""
        if self.sharded:
            return range(size)
        return range(-(-size * self.rank // self.count), -(-size * (self.rank + 1) // self.count))

    def gather(self, own: T, faults: Faults | None = None) -> list[T | None]:
        """Every rank's value, on every rank. None for one that could not be pickled."""
        if self.count == 1:
            return [own]
        payloads: list[Any] = [None] * self.count
        with torch.inference_mode(False):
            distributed.all_gather_object(payloads, _pickled(own, faults))
            return [pickle.loads(payload) for payload in payloads]

    def from_first(self, value: T, faults: Faults | None = None) -> T | None:
        """Rank zero's value, on every rank."""
        if self.count == 1:
            return value
        payload = [_pickled(value if self.rank == 0 else None, faults)]
        with torch.inference_mode(False):
            distributed.broadcast_object_list(payload, src=0)
            received: T | None = pickle.loads(payload[0])
        return received

    def alone(self) -> AbstractContextManager[Any]:
        """Inside, a collective in the user's model raises instead of waiting for ranks that make other passes."""
        return nullcontext() if self.count == 1 or self.sharded else _no_collectives()


def _pickled(value: object, faults: Faults | None) -> bytes:
    """Before the exchange, because a failure inside it would leave the other ranks waiting."""
    with faults.guard("Sending samples or maps to the other ranks") if faults else nullcontext():
        return pickle.dumps(value)
    return pickle.dumps(None)


@contextmanager
def _no_collectives() -> Iterator[None]:
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "c10d" in func.namespace:
                raise ProbelightError(
                    f"The model talks to other ranks ({func.__name__}), and each rank explains its own samples. "
                    "Pass `forward=`, a function (module, batch) -> output that does not."
                )
            return func(*args, **(kwargs or {}))

    with Refuse():  # type: ignore[no-untyped-call]
        yield
