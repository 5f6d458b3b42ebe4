import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import wraps
from itertools import chain
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from tests.support.training import Classifier, trainer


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


def timing_hooks(callback):
    """A list that gets the seconds which the callback's hooks hold the training thread up, one for each validation."""
    seconds = []

    def timing(hook):
        @wraps(hook)
        def timed_hook(running, *args, **kwargs):
            if hook.__name__ == "on_validation_start" and not running.sanity_checking:
                seconds.append(0.0)
            started = time.perf_counter()
            hook(running, *args, **kwargs)
            if seconds:
                seconds[-1] += time.perf_counter() - started

        return timed_hook

    for name in dir(pl.Callback):
        if name.startswith(("on_validation", "on_train_batch", "on_train_epoch")):
            setattr(callback, name, timing(getattr(callback, name)))
    return seconds


def run_seconds(callback, model, inputs, labels, runs=2, pause=0.5):
    """The training thread's time for a callback's run, with TensorBoard: the median, with `pause` for an epoch."""
    module, data = Classifier(model), DataLoader(TensorDataset(inputs.cpu(), labels.cpu()), 4)
    module.training_step, module.configure_optimizers = lambda *_: time.sleep(pause), lambda: None
    seconds, limits = timing_hooks(callback), {"limit_train_batches": 1, "limit_val_batches": 3, "max_epochs": runs}
    with tempfile.TemporaryDirectory() as folder:
        running = trainer(
            callback, logger=TensorBoardLogger(folder), accelerator=inputs.device.type, devices=1, **limits
        )
        running.fit(module, data, data)
    model.eval().to(inputs.device)
    return statistics.median_low(seconds)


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
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)


def relative_error(values, reference):
    return float(((values - reference).flatten(1).norm(dim=1) / reference.flatten(1).norm(dim=1)).mean())


def at_error(target, errors, costs):
    """The cost at which the error reaches the target, interpolated on logarithmic axes."""
    assert min(errors) < target < max(errors), f"the budgets do not span the target error: {errors}"
    return float(np.exp(np.interp(-np.log(target), -np.log(np.minimum.accumulate(errors)), np.log(costs))))
