"""The default methods on other models, through `explain` and through the callback, with 4 SHAP samples on large ones"""

import tempfile
from functools import partial

import timm
import torch
import transformers as hf
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import medians, print_table
from benchmarks.shortcuts.images import network
from benchmarks.subjects import bare_passes, frozen
from probelight import ExplanationMonitor, explain
from probelight.methods import GradientSHAP
from tests.support.training import Classifier, Model, Runs, trainer


def subjects():
    """The model, one sample's shape, the size of the probe and the SHAP samples."""
    bert = hf.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    volume = [nn.Conv3d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv3d(16, 32, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool3d(1)]
    return {
        "CNN, 28 px": (network("pool", 1, 28, 10), (1, 28, 28), 16, 32),
        "CNN, 28 px, 160 samples": (network("pool", 1, 28, 10), (1, 28, 28), 160, 32),
        "MLP, 30 columns": (nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 2)), (30,), 16, 32),
        "3D CNN, 32 x 64 x 64": (nn.Sequential(*volume, nn.Flatten(), nn.Linear(32, 2)), (1, 32, 64, 64), 16, 4),
        "ResNet-50, 224 px": (timm.create_model("resnet50"), (3, 224, 224), 8, 4),
        "ViT-B/16, 224 px": (timm.create_model("vit_base_patch16_224"), (3, 224, 224), 4, 4),
        "DistilBERT, 48 tokens": (
            Model(lambda m, x: m.bert(**{"inputs_embeds" if x.ndim == 3 else "input_ids": x}).logits, bert=bert),
            (48,),
            16,
            4,
        ),
    }


def callback_seconds(model, inputs, size, methods, device):
    """`xai/seconds` of the later runs, which have the plan of the first."""
    data, monitor = (
        TensorDataset(inputs.cpu(), torch.arange(len(inputs)) % 2),
        ExplanationMonitor(methods, size, background=1),
    )
    module, runs = Classifier(model), Runs(monitor)
    module.training_step = lambda *_: None
    module.configure_optimizers = lambda: None
    with tempfile.TemporaryDirectory() as folder:
        limits = {
            "limit_train_batches": 1,
            "limit_val_batches": 1,
            "max_epochs": 2,
            "accelerator": device.type,
            "devices": 1,
        }
        trainer(monitor, runs, logger=TensorBoardLogger(folder), **limits).fit(
            module, DataLoader(data), DataLoader(data)
        )
    model.to(device)
    return min(run["xai/seconds"] for run in runs.scalars)


def main(device):
    rows = []
    for name, (model, shape, size, samples) in subjects().items():
        model, text = frozen(model.eval().to(device)), "BERT" in name
        inputs = (torch.randint(1000, 9000, (size + 2, *shape)) if text else torch.randn(size + 2, *shape)).to(device)
        methods = ["saliency", GradientSHAP(samples)] + ["gradcam"] * (len(shape) > 1)
        explained = model.bert.get_input_embeddings()(inputs[:size]) if text else inputs[:size]
        work = {
            "bare": bare_passes(model, explained, gradients=samples + 1),
            "explain": partial(explain, model, inputs[:size], methods),
        }
        seconds = medians(work, repeats=2)
        seconds["callback"] = callback_seconds(model, inputs, size, methods, device)
        rows.append(
            [name, *seconds.values(), seconds["explain"] / seconds["bare"], seconds["callback"] / seconds["bare"]]
        )
    print_table(["Model", "Bare passes, s", "explain, s", "Callback, s", "explain / bare", "Callback / bare"], rows)
