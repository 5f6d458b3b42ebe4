"""Fine-tunes the head of a pretrained ViT on a folder of photos, and logs its attention beside Grad-CAM."""

import argparse

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import AutoModelForImageClassification

from probelight import ExplanationMonitor


class FineTuned(pl.LightningModule):
    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        self.vit = AutoModelForImageClassification.from_pretrained(
            name, num_labels=classes, ignore_mismatched_sizes=True
        )
        self.vit.base_model.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.vit(batch[0], labels=batch[1]).loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.vit(batch[0], labels=batch[1]).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.vit.classifier.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with one subfolder for each class")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    prepare = [
        transforms.Resize(224),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.5),
    ]
    photos = ImageFolder(args.folder, transforms.Compose(prepare))
    train, validation = random_split(photos, [0.8, 0.2])
    monitor = ExplanationMonitor(["gradcam", "attention", "attention_rollout", "attention_relevance"])
    trainer = pl.Trainer(callbacks=[monitor], max_epochs=args.epochs)
    trainer.fit(
        FineTuned(args.model, len(photos.classes)), DataLoader(train, 16, shuffle=True), DataLoader(validation, 16)
    )
