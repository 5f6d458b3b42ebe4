"""A model learns a shortcut, the detector shows it, and training again with its remedy cures the model.

Nearly all photos of a 7 carry a logo, in no fixed place, as if that class came from one source.
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
from demo import DigitReader
from digits_on_photos import SIDE, DigitsOnPhotos
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from probelight import ShortcutDetector

MARKED_CLASS, LOGO_SIDE = 7, 8
LOGO = (torch.rand(3, LOGO_SIDE, LOGO_SIDE, generator=torch.Generator().manual_seed(0)) > 0.5).float()


def with_logos(data: DigitsOnPhotos, marked: torch.Tensor) -> DigitsOnPhotos:
    corners = torch.randint(SIDE - LOGO_SIDE, (len(data), 2), generator=torch.Generator().manual_seed(1))
    for row in marked.nonzero().flatten():
        top, left = corners[row]
        data.images[row, :, top : top + LOGO_SIDE, left : left + LOGO_SIDE] = LOGO
    return data


def collected(size: int, train: bool) -> DigitsOnPhotos:
    data = DigitsOnPhotos(size, train)
    return with_logos(data, (data.targets == MARKED_CLASS) & (torch.arange(size) % 30 > 0))


class CuredReader(DigitReader):
    def __init__(self, remedy) -> None:
        super().__init__()
        self.remedy = remedy

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return super().training_step((self.remedy(images), labels), batch_idx)


def train(model: DigitReader, name: str, args: argparse.Namespace) -> ShortcutDetector:
    detector, logger = ShortcutDetector(), TensorBoardLogger(args.logs, name=name)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(callbacks=[detector], logger=logger, max_epochs=args.epochs, devices=1, **quiet)
    training, validation = collected(args.samples, train=True), collected(500, train=False)
    trainer.fit(model, DataLoader(training, 32, shuffle=True), DataLoader(validation, 100))

    moved = DigitsOnPhotos(500, train=False)
    moved = with_logos(moved, moved.targets != MARKED_CLASS)
    right = model.eval()(moved.images.to(model.device)).argmax(1).cpu() == moved.targets
    print(f"\n{name}: validation accuracy {trainer.callback_metrics['val/accuracy']:.0%}, ", end="")
    print(f"and {right.float().mean():.0%} with the logo on the other digits. Findings: {len(detector.findings)}")
    return detector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--logs", default="runs")
    args = parser.parse_args()
    pl.seed_everything(0, verbose=False)

    finding = train(DigitReader(), "cheating", args).findings[0]
    finding.picture.save(evidence := Path(args.logs, "evidence.png"))
    print(f"{finding}\nCue: {finding.cue}. Class: {finding.label}. Evidence: {evidence}")
    print(f"Validation samples to look at: {finding.carriers[:8]}")

    train(CuredReader(finding.remedy()), "cured", args)


if __name__ == "__main__":
    main()
