"""Modules whose step is a function, and what plain autograd says about them."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from probelight import ExplanationMonitor, Probe
from tests.support.training import trainer

ROWS = [21, 2, 9, 30, 16]  # the probe, from both batches


class Stepping(pl.LightningModule):
    """`step(module, batch)` gives the loss, in training and in validation."""

    def __init__(self, step=None, **parts):
        super().__init__()
        self.step = step or (lambda m, batch: F.cross_entropy(m.net(batch[0]), batch[1]))
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.step(self, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def mlp(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), nn.Linear(12, outputs))


def dense_cnn(outputs=3):
    return nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, outputs, 1))


def table(size=32):
    return torch.randn(size, 6), torch.arange(size) % 3


def batches(*tensors, batch_size=16, **options):
    return DataLoader(TensorDataset(*tensors), batch_size, **options)


def saliency(module, data, *callbacks, **options):
    monitor = ExplanationMonitor(["saliency"], options.pop("probe", Probe(indices=ROWS)), **options)
    trainer(*callbacks, monitor).validate(module, data, verbose=False)
    return monitor.latest.get("saliency")


def assert_explains(found, score, inputs):
    """`score` gives a number, or some to add up, for each of `inputs`."""
    inputs = inputs.clone().requires_grad_()
    (expected,) = torch.autograd.grad(score(inputs).sum(), inputs)
    assert expected.abs().max() > 0
    assert_close(found.values, expected[found.index], rtol=1e-3, atol=1e-5)


def logit(net, labels):
    return lambda inputs: net(inputs).gather(1, labels[:, None])
