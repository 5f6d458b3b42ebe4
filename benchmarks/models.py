"""The default methods on other models, through `explain` and through the callback, with 4 SHAP samples on large ones"""

from functools import partial

import timm
import torch
import transformers as hf
from torch import nn

from benchmarks.measuring import medians, print_table, run_seconds
from benchmarks.shortcuts.images import network
from benchmarks.subjects import bare_passes, frozen
from probelight import ExplanationMonitor, explain
from probelight.methods import GradientSHAP
from tests.support.training import Model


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
        seconds = medians(work, repeats=2 if samples == 4 and len(shape) < 4 else 7)
        seconds["callback"] = run_seconds(
            ExplanationMonitor(methods, size, background=1), model, inputs, torch.arange(size + 2) % 2
        )
        rows.append(
            [name, *seconds.values(), seconds["explain"] / seconds["bare"], seconds["callback"] / seconds["bare"]]
        )
    print_table(["Model", "Bare passes, s", "explain, s", "Callback, s", "explain / bare", "Callback / bare"], rows)
