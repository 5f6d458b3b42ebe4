"""Everything about a finished run that a callback must not change."""

import csv
import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch._dynamo.utils import counters

from probelight import ExplanationMonitor, RepresentationMonitor, ShortcutDetector
from probelight.core import trees
from probelight.metrics import Sensitivity
from probelight.views import ClassImages, Concepts
from tests.support.methods import ATTENTION, every_method
from tests.support.training import fit


def all_callbacks(without=ATTENTION, **options):
    """Every callback, with every method."""
    metrics = ["deletion", "infidelity", Sensitivity(2), "randomization"]
    measuring = ExplanationMonitor(["saliency"], 2, metrics=metrics, name="xai/measured", **options)
    views = [
        "feature_maps",
        "top_patches",
        Concepts({"bright": torch.ones(10, 3, 12, 10)}, classes=[0]),
        ClassImages(steps=2),
    ]
    others = [ShortcutDetector(samples=48, **options), measuring, RepresentationMonitor(views=views, **options)]
    return [ExplanationMonitor(every_method(without), probe=4, **options), *others]


@patch("probelight.isolation.weights.SMALL", 0)  # as for a model of real size
def outcome(build, callbacks=(), **options):
    seed_everything(0, verbose=False)
    torch.compiler.reset()
    counters.clear()
    arguments = {"max_epochs": 2, "log_every_n_steps": 1} | build() | options
    with tempfile.TemporaryDirectory() as folder:
        logger = CSVLogger(folder)
        loggers = [logger, *arguments.pop("loggers", [])]
        trainer = fit(*arguments.pop("first", []), *callbacks, *arguments.pop("last", []), logger=loggers, **arguments)
        with Path(logger.log_dir, "metrics.csv").open() as file:
            rows = [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]
    return state_of(trainer) | {
        "metrics": [row for row in rows if not any(key.startswith("xai/") for key in row)],
        "compiled graphs": counters["stats"]["unique_graphs"],
    }


def state_of(trainer):
    module = trainer.lightning_module
    state = {
        "weights": module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "flags": [part.training for part in module.modules()]
        + [weight.requires_grad for weight in module.parameters()],
        "random": [torch.rand(()), np.random.rand(), random.random(), torch.rand((), device=module.device)],
    }
    return {name: trees.map_tensors(part, as_bytes) for name, part in state.items()}


def as_bytes(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def differences(first, second):
    return [name for name in first if first[name] != second[name]]


def assert_maps_were_made(monitor):
    assert [key for key in monitor.latest if "/" not in key] == [method.name for method in monitor.methods]
    for name, found in monitor.latest.items():
        assert found.heatmap.isfinite().all(), name
        assert found.heatmap.max() > 0, name
