"""How many samples go through the model at once."""

import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from probelight.core.messages import is_out_of_memory, require_count
from probelight.isolation.context import device_of

T = TypeVar("T")

# On a CPU, larger chunks are no faster: their activations no longer fit the caches.
HOST_BUDGET = 192 * 2**20
BUDGET_PER_WEIGHT = 2  # each chunk reads all the weights, so a larger model needs larger chunks to be worth that
# Of the free memory. The rest is for the backward pass's own buffers and for other processes.
GPU_SHARE = 0.25
LARGEST_CHUNK = 1024


class Chunker:
    """Sizes chunks to the memory, and remembers the limit once memory has run out."""

    def __init__(self, size: int | None = None) -> None:
        size = None if size is None else require_count("chunk_size", size)
        self.size = size or 1
        self.ran_out = False
        self._in_use = 0  # samples in the current chunk, which may be fewer than `size`
        self.on_chunk: Callable[[int], object] | None = None
        self.last_total: int | None = None  # samples in all the chunks of the last run
        self._given = size
        self._limit = size or LARGEST_CHUNK
        self.lockstep = False  # ranks that share a model must make the same passes, whatever their memory

    def blocks(self, draws: int, samples: int, memory: float = 1) -> Iterator[tuple[slice, slice]]:
        """Cuts samples x draws into chunks, as (rows, draws). A sample's draws come in order.

        `memory` is how many times as much as a plain pass these passes hold.
        """
        size = self.size if self._given else max(min(int(self.size / memory), LARGEST_CHUNK), 1)
        rows = min(samples, size)
        step = max(size // rows, 1)
        self._in_use = rows * min(step, draws)
        for row in range(0, samples, rows):
            for draw in range(0, draws, step):
                yield slice(row, min(row + rows, samples)), slice(draw, min(draw + step, draws))
                if self.on_chunk is not None:
                    self.on_chunk(min(rows, samples - row) * min(step, draws - draw))

    def fit(self, bytes_per_sample: int, module: nn.Module) -> None:
        """Sets the chunk size from the memory budget, unless the user gave one."""
        device = device_of(module)
        budget = max(HOST_BUDGET, BUDGET_PER_WEIGHT * sum(x.numel() * x.element_size() for x in module.parameters()))
        if device.type == "cuda" and not self.lockstep:
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            budget = int(GPU_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))
        # A power of two, so that the shapes stay the same when the free memory moves a little.
        fitting = 2 ** (max(budget // max(bytes_per_sample, 1), 1).bit_length() - 1)
        self.size = min(self._given or fitting, self._limit)

    def attempt(self, work: Callable[[], T]) -> T:
        """Runs `work`, and retries with half the chunk size whenever memory runs out."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error) or min(self.size, self._in_use) <= 1 or self.lockstep:
                    raise
            # Outside the `except` block, whose traceback holds on to the failed pass's tensors.
            self._limit = self.size = min(self.size, self._in_use) // 2
            self.ran_out = True
            gc.collect()
            torch.cuda.empty_cache()


def footprint(tensors: list[int]) -> int:
    """The bytes to budget for a pass that makes tensors of these sizes.

    The largest counts sevenfold, to keep it under 32 MB. Above that, each allocation gets fresh pages, which is slow.
    """
    return max(sum(tensors), 7 * max(tensors, default=0))
