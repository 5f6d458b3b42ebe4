"""How many samples a pass takes."""

import pytest
import torch

from probelight.execution.chunks import Chunker

MB = 2**20


def test_passes_that_take_little_memory_are_halved_too_when_it_runs_out():
    chunker, sizes = Chunker(), []

    def work():
        for rows, _ in chunker.blocks(1, 40, memory=1 / 20):
            sizes.append(rows.stop - rows.start)
            if sizes[-1] > 5:
                raise torch.OutOfMemoryError

    chunker.attempt(work)
    assert sizes == [20, 10, *[5] * 8]


@pytest.mark.parametrize(("peak", "size"), [(3300, 64), (900, 16), (200, 1)])
def test_in_training_a_gpu_chunk_stays_under_the_peak_so_far(peak, size, monkeypatch):
    """The allocator's figures are given here, so this checks the rule and not a device."""
    stats = {"allocated_bytes": {"all": {"peak": peak * MB, "current": 200 * MB}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    chunker = Chunker()
    chunker.in_training = True
    chunker.fit(27 * MB, 45 * MB, torch.device("cuda"))
    assert chunker.size == size
