"""The training whose files are kept in `stored/`.

To store those of a release, run this with that release installed: `python -m tests.release.training FOLDER`
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from probelight import ExplanationMonitor, Probe, RepresentationMonitor, ShortcutDetector
from probelight.methods import GradientSHAP
from tests.support.training import Classifier, fit, loader


def stamped_images():
    """A mark at the top right gives the class away. Without random draws, the bytes are the same on any machine."""
    labels = torch.arange(120) % 2
    images = (torch.arange(120 * 20 * 20) ** 2 % 61).view(120, 1, 20, 20) / 256
    images[:, :, 1:4, 16:19] = (2.0 * labels - 1)[:, None, None, None]
    data = TensorDataset(images, labels)
    data.classes = ["plain", "stamped"]
    return data


class Cheat(Classifier):
    """Reads the mark, and learns nothing else."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.Flatten(), nn.Linear(400, 2, bias=False)))
        self.net[0].weight.data.fill_(1)
        weight = self.net[2].weight.data.zero_().view(2, 20, 20)
        weight[0, 1:4, 16:19], weight[1, 1:4, 16:19] = -0.25, 0.25

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def train(folder, **options):
    """Returns the Trainer, whose callbacks are the three in this order."""
    methods = ["gradcam", "saliency", GradientSHAP(4)]
    probes = {"fixed": 2, "chosen": Probe(indices=[7])}
    callbacks = [
        ExplanationMonitor(methods, probes, metrics=["deletion"], save_dir=Path(folder, "history")),
        ShortcutDetector(),
        RepresentationMonitor(views=["dead_units"]),
    ]
    data = loader(stamped_images(), 60)
    return fit(*callbacks, model=Cheat(), train=data, val=data, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    trainer = train(folder, max_epochs=1, default_root_dir=folder / "logs")
    trainer.save_checkpoint(folder / "last.ckpt")
    torch.save({key: vars(found) for key, found in trainer.callbacks[0].latest.items()}, folder / "latest.pt")
