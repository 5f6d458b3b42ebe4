"""How many samples go through the model at once."""

import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from probelight.core.messages import is_out_of_memory, require_count

T = TypeVar("T")

# On a CPU, larger chunks are no faster: their activations no longer fit the caches.
HOST_BUDGET = 192 * 2**20
BUDGET_PER_WEIGHT = 2  # each chunk reads all the weights, so a larger model needs larger chunks to be worth that
GPU_BUDGET = 4 * 2**30  # larger chunks are hardly faster
LEAST_GPU_BUDGET = 32 * 2**20
PEAK_SHARE = 0.75  # the rest is for the backward pass's own buffers, and for gaps between the allocator's blocks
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
        self.in_training = False
        self.lockstep = False  # ranks that share a model must make the same passes, whatever their memory

    def blocks(self, draws: int, samples: int, memory: float = 1) -> Iterator[tuple[slice, slice]]:
        """Cuts samples x draws into chunks, as (rows, draws). A sample's draws come in order.

        `memory` is how many times as much as a plain pass these passes hold.
        """
        size = self.size if self._given else max(min(int(self.size / memory), self._limit), 1)
        rows = min(samples, size)
        step = max(size // rows, 1)
        self._in_use = rows * min(step, draws)
        for row in range(0, samples, rows):
            for draw in range(0, draws, step):
                yield slice(row, min(row + rows, samples)), slice(draw, min(draw + step, draws))
                if self.on_chunk is not None:
                    self.on_chunk(min(rows, samples - row) * min(step, draws - draw))

    def fit(self, bytes_per_sample: int, weight_bytes: int, device: torch.device) -> None:
        """Sets the chunk size from the memory budget, unless the user gave one."""
        budget = max(HOST_BUDGET, BUDGET_PER_WEIGHT * weight_bytes)
        if device.type == "cuda" and not self.lockstep:
            budget = _within_training(weight_bytes, device) if self.in_training else _without_training(device)
        # A power of two, so that the shapes stay the same when the budget moves a little.
        fitting = 2 ** (max(budget // max(bytes_per_sample, 1), 1).bit_length() - 1)
        self.size = min(self._given or fitting, self._limit)

    def attempt(self, work: Callable[[], T]) -> T:
        """Runs `work`, and retries with half the chunk size whenever memory runs out."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error) or self._in_use <= 1 or self.lockstep:
                    raise
            # Outside the `except` block, whose traceback holds on to the failed pass's tensors.
            self._limit = self._in_use = min(self._limit, self._in_use) // 2
            self.size = min(self.size, self._limit)
            self.ran_out = True
            gc.collect()
            torch.cuda.empty_cache()


def _within_training(weight_bytes: int, device: torch.device) -> int:
    """A share of what the process has held at its peak, and does not hold now.

    Before the first step that may be nothing. Training will then add at least gradients and a few activations.
    """
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    spare = int(PEAK_SHARE * (allocated["peak"] - allocated["current"]))
    return min(max(spare, weight_bytes, LEAST_GPU_BUDGET), 2 * GPU_BUDGET)


def _without_training(device: torch.device) -> int:
    return min(GPU_BUDGET, int(torch.cuda.get_device_properties(device).total_memory) // 8)


def footprint(tensors: list[int]) -> int:
    """The bytes to budget for a pass that makes tensors of these sizes.

    The largest counts sevenfold, to keep it under 32 MB. Above that, each allocation gets fresh pages, which is slow.
    """
    return max(sum(tensors), 7 * max(tensors, default=0))
