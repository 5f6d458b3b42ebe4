"""Small real models, data and Trainers."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

CLASSES = 4


def small_cnn(channels=3, outputs=CLASSES):
    return nn.Sequential(
        nn.Conv2d(channels, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(8, outputs),
    )


class Steps:
    """The body of a classifier, for either Lightning package."""

    def __init__(self, net=None):
        super().__init__()
        self.net = small_cnn() if net is None else net

    def forward(self, images):
        return self.net(images)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Classifier(Steps, pl.LightningModule):
    pass


class Images(Dataset):
    """Sorted by class, as an ImageFolder is. It does not list its classes."""

    def __init__(self, size=48, shape=(3, 12, 10), seed=0):
        self.images = torch.rand(size, *shape, generator=torch.Generator().manual_seed(seed))
        self.answers = torch.arange(size) * CLASSES // max(size, 1)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.answers[index]


class Logged(Images):
    """Notes in a file each index that is read, whichever process reads it. It can claim any `length`."""

    def __init__(self, length):
        super().__init__(min(length, 5000))
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with open("read.txt", "a") as file:
            print(int(index), file=file)
        return super().__getitem__(index % len(self.images))

    @property
    def read(self):
        return [int(line) for line in Path("read.txt").read_text().split()]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def loader(dataset=None, batch_size=8, **options):
    return DataLoader(Images() if dataset is None else dataset, batch_size, **options)


def trainer(*callbacks, package=pl, **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(*callbacks, model=None, train=None, val=None, ckpt_path=None, **options):
    fitted = trainer(*callbacks, **options)
    train = loader(Images(32, seed=1)) if train is None else train
    fitted.fit(Classifier() if model is None else model, train, loader() if val is None else val, ckpt_path=ckpt_path)
    return fitted


def validate(monitor, model=None, val=None, **options):
    trainer(monitor, **options).validate(
        Classifier() if model is None else model, loader() if val is None else val, verbose=False
    )
    return monitor.latest


class Runs(pl.Callback):
    """Keeps what a monitor, listed before it, has found before training and after each validation."""

    def __init__(self, explanations):
        self.explanations = explanations
        self.maps, self.scalars = [], []

    def on_train_start(self, trainer, module):
        self.maps.append(self.explanations.latest)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.maps.append(self.explanations.latest)
            self.scalars.append({key: float(value) for key, value in trainer.callback_metrics.items()})


def gradient(function, inputs, classes):
    """Saliency by plain autograd."""
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(function(inputs)[range(len(inputs)), classes].sum(), inputs)[0]


def module_with(step, **parts):
    """A LightningModule with no `forward`."""

    class Module(pl.LightningModule):
        def validation_step(self, batch, batch_idx):
            step(self, batch)

    module = Module()
    for name, part in (parts or {"net": small_cnn()}).items():
        setattr(module, name, part)
    return module


class Model(nn.Module):
    """Made of `parts`, and run by a function (model, input)."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)
