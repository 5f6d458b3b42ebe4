"""Validation accuracy says 100%, and the detector shows why.

Every photo of a digit carries a small stamp that gives its class away, as if each class came from another scanner.
"""

import argparse

import pytorch_lightning as pl
import torch
from demo import DigitReader
from digits_on_photos import DigitsOnPhotos
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from probelight import ExplanationMonitor, ShortcutDetector

STAMPS = (torch.rand(10, 3, 6, 6, generator=torch.Generator().manual_seed(0)) > 0.5).float()


def stamped(data: DigitsOnPhotos) -> DigitsOnPhotos:
    data.images[:, :, 1:7, 1:7] = STAMPS[data.targets]
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--logs", default="runs")
    args = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    model, detector = DigitReader(), ShortcutDetector()
    trainer = pl.Trainer(
        callbacks=[ExplanationMonitor(), detector],
        logger=TensorBoardLogger(args.logs, name="shortcut"),
        max_epochs=args.epochs,
        devices=1,
        enable_progress_bar=False,
    )
    train, validation = stamped(DigitsOnPhotos(2000, train=True)), stamped(DigitsOnPhotos(500, train=False))
    trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 100))

    print(f"\nValidation accuracy: {trainer.callback_metrics['val/accuracy']:.0%}")
    for finding in detector.findings:
        print(finding)
    unstamped = DigitsOnPhotos(500, train=False)
    right = model.eval()(unstamped.images.to(model.device)).argmax(1).cpu() == unstamped.targets
    print(f"Accuracy on the same images without the stamp: {right.float().mean():.0%}")


if __name__ == "__main__":
    main()
