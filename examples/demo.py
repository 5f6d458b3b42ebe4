"""Trains a small CNN to read digits on photos, and shows its maps settling on the digit. Run it with `make demo`."""

import argparse
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from digits_on_photos import DIGIT, SIDE, DigitsOnPhotos
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from probelight import ExplanationMonitor


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class DigitReader(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(block(3, 16, 1), block(16, 32, 2), block(32, 48, 2), block(48, 64, 1))
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.features(images).amax((2, 3)))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val/accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ShareOnDigit(pl.Callback):
    """Prints how much of each map lies on the digit, whose place this data set knows."""

    def __init__(self, monitor: ExplanationMonitor, data: DigitsOnPhotos) -> None:
        self.explanations, self.data = monitor, data

    def on_train_start(self, trainer, module):
        print(f"\nShare of each map on the digit, which covers {DIGIT**2 / SIDE**2:.0%} of the image")
        print(f"{'':10}{'accuracy':>10}" + "".join(f"{name:>10}" for name in self.explanations.latest))
        self.print_row("before", "")

    def on_train_epoch_end(self, trainer, module):
        self.print_row(f"epoch {trainer.current_epoch}", f"{trainer.callback_metrics['val/accuracy']:.0%}")

    def print_row(self, when: str, accuracy: str) -> None:
        row = f"{when:10}{accuracy:>10}"
        for maps in self.explanations.latest.values():
            pairs = zip(maps.heatmap, self.data.corners[maps.index], strict=True)
            shares = [heat[top : top + DIGIT, left : left + DIGIT].sum() / heat.sum() for heat, (top, left) in pairs]
            row += f"{torch.stack(shares).nanmean():>10.0%}"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--samples", type=int, default=6000)
    parser.add_argument("--logs", default="runs")
    args = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    train, validation = DigitsOnPhotos(args.samples, train=True), DigitsOnPhotos(500, train=False)
    monitor = ExplanationMonitor()
    trainer = pl.Trainer(
        callbacks=[monitor, ShareOnDigit(monitor, validation)],
        logger=TensorBoardLogger(args.logs, name="demo", default_hp_metric=False),
        max_epochs=args.epochs,
        devices=1,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(DigitReader(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 100))
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print(f"\nTo see the maps, open the Images tab of:\n\n    {tensorboard} --logdir {args.logs}\n")


if __name__ == "__main__":
    main()
