"""What the default callbacks add to whole trainings, in wall time and peak memory. On a GPU, in bf16-mixed"""

import logging
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning.pytorch as pl
import timm
import torch
import transformers as hf
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

import probelight
from benchmarks.measuring import print_table, timed
from tests.support.photos import normalised, photo_crops
from tests.support.training import Classifier, Model, trainer

EPOCH = 50_000  # samples
# The model, its batch on a GPU, and the callbacks to measure.
SUBJECTS = {
    "ResNet-18": ("resnet18", 256, ["ExplanationMonitor", "RepresentationMonitor"]),
    "ResNet-50": ("resnet50", 128, ["ExplanationMonitor"]),
    "ViT-B/16": ("vit_base_patch16_224", 128, ["ExplanationMonitor"]),
    "BERT, 128 tokens": (None, 64, ["ExplanationMonitor"]),
}


class EpochClock(pl.Callback):
    """Notes when the second epoch starts. The first pays for imports, kernels' warm-up and the trace."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.started = timed(time.perf_counter)[0]


def model_and_samples(name, count):
    """Random weights take as long as trained ones, and make nearly every sample a mistake, which costs us most."""
    if name is None:
        bert = hf.BertForSequenceClassification(hf.BertConfig(num_labels=6))
        return Model(lambda m, ids: m.bert(ids).logits, bert=bert), torch.randint(1000, 9000, (count, 128))
    return timm.create_model(name, num_classes=6), normalised(photo_crops(count)[0])


def training(subject, callback, device, batch, steps, epochs):
    """The seconds for an epoch with its validation, the last flush included, and the peak GiB of a GPU."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    model, samples = model_and_samples(SUBJECTS[subject][0], 600)
    labels, clock = torch.arange(len(samples)) % 6, EpochClock()
    on_device = [(samples[:batch].to(device), labels[:batch].to(device))] * steps  # so that the device sets the pace
    options = {"accelerator": device.type, "devices": 1, "max_epochs": 1 + epochs, "limit_val_batches": 2}
    options["precision"] = "bf16-mixed" if device.type == "cuda" else "32-true"
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [getattr(probelight, callback)()] if callback else []
        running = trainer(clock, *callbacks, logger=TensorBoardLogger(folder), **options)
        running.fit(Classifier(model), DataLoader(on_device, None), DataLoader(TensorDataset(samples, labels), batch))
        seconds = (time.perf_counter() - clock.started) / epochs
    assert not callback or any(key.endswith("/seconds") for key in running.callback_metrics), "it made no run"
    peaks = (torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved) if device.type == "cuda" else ()
    return seconds, " / ".join(f"{peak(device) / 2**30:.2f}" for peak in peaks)


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(training, *arguments).result()


def rows(device):
    for subject, (_, batch, callbacks) in list(SUBJECTS.items())[: None if device.type == "cuda" else 1]:
        batch, steps, epochs = (batch, 40, 5) if device.type == "cuda" else (16, 4, 2)
        alone, memory = in_fresh_process(subject, None, device, batch, steps, epochs)
        epoch = alone * EPOCH / (batch * steps)
        for callback in callbacks:
            seconds, with_us = in_fresh_process(subject, callback, device, batch, steps, epochs)
            yield [
                subject,
                callback,
                seconds - alone,
                round(epoch, 1),
                f"{(seconds - alone) / epoch:.2%}",
                memory,
                with_us,
            ]


def main(device):
    memory = ["Peak GiB allocated / reserved, alone", "With the callback"]
    print_table(["Model", "Callback", "A run adds, s", "Epoch of 50,000, s", "Share", *memory], rows(device))
