"""Trains under a monitor with its defaults, and holds what it showed against plain autograd."""

import logging
import re
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path

import lightning.pytorch as L
import pytorch_lightning as pl
import torch
from torch.nn import functional as F

from probelight import ExplanationMonitor, ProbelightWarning
from tests.support.logs import read_tensorboard

PROBE = 4
SAMPLES, BATCH = 12, 6
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Tutorial(L.LightningModule):
    """For libraries that leave the module to their users. `step(model, batch)` gives the loss."""

    def __init__(self, model, step, validate=None):
        super().__init__()
        self.model, self.step, self.validate = model, step, validate or step

    def training_step(self, batch, batch_idx):
        return self.step(self.model, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.validate(self.model, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@dataclass
class Seen:
    """What a user gets from a monitor in one training."""

    monitor: object
    warned: list[str] = field(default_factory=list)
    told: list[str] = field(default_factory=list)

    def assert_explains(self, inputs, scores, *, task, layer, labels=None, kind=None, part=lambda x: x):
        """`scores(inputs)` has a number for each validation sample. `layer` is a pattern, or None for no Grad-CAM.

        `part` picks the values for `inputs`, where the map covers more.
        """
        assert self.warned == []
        maps = self.monitor.latest
        assert {"saliency", "shap"} <= maps.keys()
        assert pictures()
        assert {found[1] for line in self.told if (found := re.search(r"task: (\w+)", line))} == {task}
        assert not [line for line in self.told if "taken again" in line]  # the run before training had other inputs
        assert "- passed" in cards()[-1]

        inputs = inputs.detach().clone().requires_grad_()
        (expected,) = torch.autograd.grad(scores(inputs).sum(), inputs)
        saliency = replace(maps["saliency"], values=part(maps["saliency"].values))
        assert saliency.values.shape == (PROBE, *expected.shape[1:])
        rows = saliency.index
        if rows is None:  # the samples came from the loader's stream
            rows = torch.cdist(saliency.values.flatten(1), expected.flatten(1)).argmin(1)
        assert len(rows.unique()) == PROBE
        assert expected[rows].abs().max() > 0
        # Not element by element: in a batch of another size, rounding may put a unit on a ReLU's other side.
        error = (saliency.values - expected[rows]).flatten(1).norm(dim=1) / expected[rows].flatten(1).norm(dim=1)
        assert error.max() < 0.05
        assert kind in (None, saliency.settings.kind)
        if labels is None:
            assert saliency.label is None
        else:
            assert saliency.label is not None
            torch.testing.assert_close(saliency.label.float(), labels[rows].float())
        if layer is None:
            assert "gradcam" not in maps, maps["gradcam"].layer
        else:
            assert re.fullmatch(layer, maps["gradcam"].layer)

    def assert_refuses(self, cause):
        assert len(self.warned) == 1
        (message,) = self.warned
        assert re.search(cause, message)
        assert re.search(r"[Pp]ass `(target|forward)=`", message)
        assert not re.search(r"[A-Z]\w+Error", message)
        assert not self.monitor.latest
        assert not pictures()


@contextmanager
def watched(monitor=None):
    """Yields a `Seen`, whose `monitor` is for the Trainer, and which is filled in at the end."""
    seen, lines = Seen(monitor or ExplanationMonitor(probe=PROBE)), BufferingHandler(10_000)
    logging.getLogger("probelight").addHandler(lines)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ProbelightWarning)
            yield seen
    finally:
        logging.getLogger("probelight").removeHandler(lines)
    seen.warned = [str(one.message) for one in caught if issubclass(one.category, ProbelightWarning)]
    seen.told = [record.getMessage() for record in lines.buffer]
    print(*seen.told, *seen.warned, sep="\n")  # pytest shows it after a failure


def fit(module, *loaders, monitor=None, datamodule=None, **options):
    with watched(monitor) as seen:
        package = L if isinstance(module, L.LightningModule) else pl
        trainer = package.Trainer(callbacks=[seen.monitor], max_epochs=2, **QUIET | options)
        trainer.fit(module, *loaders, datamodule=datamodule)
    assert_trained(trainer)
    module.eval()
    return seen


def assert_trained(trainer):
    assert trainer.state.finished
    assert trainer.current_epoch == trainer.max_epochs


def pictures():
    """In files or, where a library sets up that logger, in TensorBoard."""
    logged = [tag for events in event_files() for tag in events.Tags()["images"] if tag.startswith("xai/")]
    return logged + [path for path in Path().rglob("*.png") if "xai" in path.parts]


def cards():
    logged = [card for events in event_files() for card in events.Tensors("xai/about/text_summary")]
    files = sorted(Path().rglob("about/*.txt"))
    return [card.tensor_proto.string_val[0].decode() for card in logged] + [path.read_text() for path in files]


def event_files():
    return [read_tensorboard(path) for path in Path().rglob("events.out.tfevents.*")]


def whole(loader):
    """All of a loader's samples as one batch."""
    return loader.collate_fn([loader.dataset[index] for index in range(len(loader.dataset))])


def picked(logits, labels):
    return logits.gather(1, labels[:, None])


def signed(logit, labels):
    """One logit speaks for class 1, and its negative for class 0."""
    return logit.flatten() * (2 * labels.flatten() - 1)


def masks(classes, *grid):
    """A block of one class on a background of 0 for each sample, and those classes."""
    labels = 1 + torch.arange(SAMPLES) % (classes - 1)
    mask = torch.zeros(SAMPLES, *grid, dtype=torch.long)
    for row, label in enumerate(labels):
        mask[row, 2 + row % 3 : grid[0] // 2 + 2, ..., 3:-2] = label
    return mask, labels


def over_region(logits, mask):
    """The logit of each mask's class, summed where the mask has it."""
    if logits.shape[1] == 1:
        return logits[:, 0] * mask
    return logits * F.one_hot(mask, logits.shape[1]).movedim(-1, 1) * (mask > 0)[:, None]
