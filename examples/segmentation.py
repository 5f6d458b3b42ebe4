"""A small encoder and decoder learns where the digit is. The maps explain its logits on the true region."""

import argparse

import pytorch_lightning as pl
import torch
from demo import block
from digits_on_photos import DigitsOnPhotos
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from probelight import ExplanationMonitor


class Segmenter(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(block(3, 16, 2), block(16, 32, 2))
        self.decoder = nn.Sequential(nn.Upsample(scale_factor=4), block(32, 8, 1), nn.Conv2d(8, 1, 1))

    def forward(self, images):
        return self.decoder(self.encoder(images))

    def training_step(self, batch, batch_idx):
        images, masks = batch
        return F.binary_cross_entropy_with_logits(self(images), masks)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def with_masks(data: DigitsOnPhotos) -> TensorDataset:
    return TensorDataset(data.images, (data.images.amin(1, keepdim=True) > 0.72).float())  # brighter than any photo


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    train, validation = with_masks(DigitsOnPhotos(1000, train=True)), with_masks(DigitsOnPhotos(100, train=False))
    monitor = ExplanationMonitor(class_names=["photo", "digit"], metrics=["mass_inside"], masks=1)
    trainer = pl.Trainer(callbacks=[monitor], max_epochs=args.epochs)
    trainer.fit(Segmenter(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 50))
