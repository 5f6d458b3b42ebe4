"""The default callback in training: ResNet-18 at 224 px. An epoch of 50,000 samples is extrapolated from its steps"""

import statistics
import tempfile
import time
from collections import defaultdict

import lightning.pytorch as pl
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import print_table
from benchmarks.subjects import labelled_photos, resnet18
from probelight import ExplanationMonitor
from tests.support.training import Classifier, trainer

BATCH = 16


class Clock(pl.Callback):
    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, *args):
        self.starts.append(time.perf_counter())


def main(device):
    images, labels = (tensor.cpu() for tensor in labelled_photos(resnet18(device), 96, 224, device))
    data, steps, costs = DataLoader(TensorDataset(images, labels), BATCH), defaultdict(list), []
    for name in ("without", "with") * 3:
        clock, callbacks = Clock(), [ExplanationMonitor()] * (name == "with")
        with tempfile.TemporaryDirectory() as folder:
            running = trainer(
                clock,
                *callbacks,
                logger=TensorBoardLogger(folder),
                accelerator=device.type,
                devices=1,
                limit_val_batches=1,
            )
            running.fit(Classifier(resnet18(device).train()), data, data)
        steps[name] += [later - earlier for earlier, later in zip(clock.starts[1:], clock.starts[2:], strict=False)]
        if callbacks:
            costs.append(float(running.callback_metrics["xai/seconds"]))
    plain, watched = (statistics.median(steps[name]) for name in ("without", "with"))
    epoch, cost = plain * 50_000 / BATCH, statistics.median(costs)
    print_table(
        ["Step without, s", "Step with, s", "Epoch, s", "Callback, s", "Share of the epoch"],
        [[plain, watched, round(epoch), cost, f"{cost / epoch:.2%}"]],
    )
