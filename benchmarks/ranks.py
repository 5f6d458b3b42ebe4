"""Two DDP ranks against one, with one CPU thread each: the default callback, ResNet-18 at 128 px"""

import os
import statistics
import tempfile

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import print_table
from benchmarks.subjects import labelled_photos, resnet18
from probelight import ExplanationMonitor
from tests.support.training import Classifier, trainer


class OneThread(Classifier):
    def setup(self, stage):
        torch.set_num_threads(1)


def main(device):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    cpu = torch.device("cpu")
    data, seconds = DataLoader(TensorDataset(*labelled_photos(resnet18(cpu), 32, 128, cpu)), 2), {1: [], 2: []}
    for count in (1, 2) * 5:
        with tempfile.TemporaryDirectory() as folder:
            options = {"strategy": "ddp_spawn", "devices": count, "limit_train_batches": 1, "limit_val_batches": 1}
            running = trainer(ExplanationMonitor(), logger=TensorBoardLogger(folder), **options)
            running.fit(OneThread(resnet18(cpu)), data, data)
        seconds[count].append(float(running.callback_metrics["xai/seconds"]))
    one, two = map(statistics.median, seconds.values())
    print_table(["One rank, s", "Two ranks, s", "Ratio"], [[one, two, one / two]])
