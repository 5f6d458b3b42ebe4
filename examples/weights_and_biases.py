"""The demo's model, logged to Weights & Biases. Set WANDB_MODE=offline to try it without an account."""

import argparse

import pytorch_lightning as pl
from demo import DigitReader
from digits_on_photos import DigitsOnPhotos
from pytorch_lightning.loggers import WandbLogger
from torch.utils.data import DataLoader

from probelight import ExplanationMonitor, Probe

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    monitor = ExplanationMonitor(probe={"fixed": 16, "worst": Probe(worst=8)})
    trainer = pl.Trainer(callbacks=[monitor], logger=WandbLogger(project="probelight"), max_epochs=args.epochs)
    train, validation = DigitsOnPhotos(2000, train=True), DigitsOnPhotos(500, train=False)
    trainer.fit(DigitReader(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 100))
