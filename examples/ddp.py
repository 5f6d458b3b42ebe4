"""The demo's model on two processes. Each explains half of the probe, and both stop when the maps have settled."""

import argparse

import pytorch_lightning as pl
from demo import DigitReader
from digits_on_photos import DigitsOnPhotos
from pytorch_lightning.callbacks import EarlyStopping
from torch.utils.data import DataLoader

from probelight import ExplanationMonitor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()

    callbacks = [ExplanationMonitor(), EarlyStopping("xai/gradcam/drift", stopping_threshold=0.05)]
    trainer = pl.Trainer(
        callbacks=callbacks, strategy="ddp", devices=2, accelerator=args.accelerator, max_epochs=args.epochs
    )
    train, validation = DigitsOnPhotos(2000, train=True), DigitsOnPhotos(500, train=False)
    trainer.fit(DigitReader(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 100))
