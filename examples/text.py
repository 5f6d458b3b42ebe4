"""Fine-tunes a text classifier on a folder with one subfolder for each class and one text in each file."""

import argparse

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_files
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from probelight import ExplanationMonitor


class FineTuned(pl.LightningModule):
    def __init__(self, name: str, classes: list[str]) -> None:
        super().__init__()
        self.bert = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(classes))).train()

    def training_step(self, batch, batch_idx):
        return self.bert(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.bert(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    files, tokenizer = load_files(args.folder, encoding="utf-8-sig"), AutoTokenizer.from_pretrained(args.model)
    pairs = zip(files.data, files.target.tolist(), strict=True)
    texts = [dict(tokenizer(text, truncation=True, max_length=128), labels=label) for text, label in pairs]
    train, validation = (
        DataLoader(part, 16, shuffle=shuffle, collate_fn=DataCollatorWithPadding(tokenizer))
        for part, shuffle in zip(random_split(texts, [0.8, 0.2]), (True, False), strict=True)
    )
    # The tokenizer is found in the collator, and the class names in the model.
    trainer = pl.Trainer(callbacks=[ExplanationMonitor()], max_epochs=args.epochs)
    trainer.fit(FineTuned(args.model, files.target_names), train, validation)
