"""An MLP on scikit-learn's breast cancer table (UCI, Wolberg and others): ranked features and a tree that mimics it."""

import argparse

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

from probelight import ExplanationMonitor, RepresentationMonitor


class Diagnosis(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        columns, labels = batch
        return F.binary_cross_entropy_with_logits(self.mlp(columns)[:, 0], labels)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    table = load_breast_cancer()
    rows = TensorDataset(torch.tensor(scale(table.data)).float(), torch.tensor(table.target).float())
    train, validation = random_split(rows, [0.7, 0.3])
    names = {"feature_names": table.feature_names, "class_names": table.target_names}
    callbacks = [
        ExplanationMonitor(["shap", "kernel_shap"], **names),
        RepresentationMonitor(also=["proxy_tree"], **names),
    ]
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=args.epochs)
    trainer.fit(Diagnosis(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 64))
