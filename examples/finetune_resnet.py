"""Fine-tunes a pretrained ResNet-18 on a folder of photos, with one subfolder for each class."""

import argparse

import pytorch_lightning as pl
import timm
import torch
from pytorch_lightning.loggers import TensorBoardLogger, WandbLogger
from torch.nn import functional as F
from torch.utils.data import DataLoader, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

from probelight import ExplanationMonitor


class FineTuned(pl.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.resnet(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val/accuracy", (self.resnet(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--logs", default="runs")
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases as well")
    args = parser.parse_args()

    pl.seed_everything(0)
    prepare = [transforms.Resize(args.size), transforms.CenterCrop(args.size), transforms.ToTensor()]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    photos = ImageFolder(args.folder, transforms.Compose([*prepare, normalise]))
    train, validation = random_split(photos, [0.8, 0.2])

    loggers = [TensorBoardLogger(args.logs, name="resnet")]
    if args.wandb:
        loggers.append(WandbLogger(save_dir=args.logs))
    trainer = pl.Trainer(callbacks=[ExplanationMonitor()], logger=loggers, max_epochs=args.epochs)
    trainer.fit(FineTuned(len(photos.classes)), DataLoader(train, 16, shuffle=True), DataLoader(validation, 16))


if __name__ == "__main__":
    main()
