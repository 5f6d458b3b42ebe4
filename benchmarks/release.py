"""The default callback's time on the training thread, beside the first release's. It needs a git clone"""

import io
import logging
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import warnings

import torch

from benchmarks.measuring import print_table, run_seconds
from benchmarks.shortcuts.images import network
from benchmarks.subjects import labelled_photos, resnet18
from probelight import ExplanationMonitor
from tests.support.photos import photo_crops

RELEASE = "db4cc58"
TURNS = {"CNN at 28 px": 3, "ResNet-18 at 224 px": 1}


def one_training(subject, device):
    torch.manual_seed(0)
    if subject.startswith("CNN"):
        images, labels = photo_crops(64, 28)
        return run_seconds(ExplanationMonitor(), network("pool", 1, 28, 10), images[:, :1].to(device), labels, runs=9)
    model = resnet18(device)
    images, labels = labelled_photos(model, 64, 224, device)
    labels[::4] += 1  # a quarter are mistakes
    return run_seconds(ExplanationMonitor(), model, images, labels % 1000, runs=3, pause=2)


def in_process(source, subject, device):
    command = [sys.executable, "-m", __name__, subject, str(device)]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": source}, stderr=subprocess.DEVNULL))


def main(device):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        rows = []
        for subject, turns in TURNS.items():
            pairs = [[in_process(source, subject, device) for source in (f"{folder}/src", "src")] for _ in range(turns)]
            then, now = map(statistics.median, zip(*pairs, strict=True))
            rows.append([subject, then, now, then / now])
    print_table(["Seconds for a run", RELEASE, "Now", "Ratio"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(one_training(sys.argv[1], torch.device(sys.argv[2])))
