import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch


def timed(work):
    """The result and its seconds."""
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def medians(contenders, repeats=5, warm_up=True):
    """The contenders take turns, so that a slow spell of the machine hits them all."""
    seconds = {name: [] for name in contenders}
    for _ in range(repeats + warm_up):
        for name, work in contenders.items():
            seconds[name].append(timed(work)[1])
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def peak_megabytes(prepare, device, *arguments):
    """The peak memory of the work that `prepare(device, *arguments)` returns, in a fresh process. Needs Linux."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, prepare, device, arguments).result()


def _peak(prepare, device, arguments):
    work = prepare(device, *arguments)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    work()
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)


def relative_error(values, reference):
    return float(((values - reference).flatten(1).norm(dim=1) / reference.flatten(1).norm(dim=1)).mean())


def at_error(target, errors, costs):
    """The cost at which the error reaches the target, interpolated on logarithmic axes."""
    assert min(errors) < target < max(errors), f"the budgets do not span the target error: {errors}"
    return float(np.exp(np.interp(-np.log(target), -np.log(np.minimum.accumulate(errors)), np.log(costs))))
