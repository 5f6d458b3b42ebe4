"""The presets and every option, from YAML."""

import inspect
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningCLI

from probelight import ExplanationMonitor, RepresentationMonitor, ShortcutDetector, load_history
from probelight.core.config import Config
from tests.support.scenarios import small_transformer
from tests.support.training import Classifier, Images, loader

PRESETS = Path(__file__).parents[2] / "callbacks"


class Cnn(Classifier):
    def __init__(self):
        super().__init__()


class Transformer(Classifier):
    def __init__(self):
        super().__init__(small_transformer())


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(Images(80))


def fit_with(*configs, model=Cnn):
    arguments = [
        "fit",
        *(f"--config={config}" for config in configs),
        "--trainer.max_epochs=1",
        "--trainer.accelerator=cpu",
    ]
    return LightningCLI(model, Data, args=arguments).trainer


@pytest.mark.parametrize(
    ("preset", "keys"),
    [
        ("quick", ["saliency/drift"]),
        ("default", ["gradcam/drift", "shap/drift"]),
        ("transformer", ["attention_rollout/drift", "integrated_gradients/completeness_error"]),
        ("audit", ["worst/shap/deletion", "fixed/shap/randomization", "shortcut/score", "representation/net.2/cka"]),
    ],
)
def test_training_with_each_preset(preset, keys):
    trainer = fit_with(PRESETS / f"{preset}.yaml", model=Transformer if preset == "transformer" else Cnn)
    assert {f"xai/{key}" for key in keys} <= trainer.callback_metrics.keys()
    assert preset != "audit" or len(load_history("xai_history")) == 2
    assert (
        fit_with("lightning_logs/version_0/config.yaml", model=type(trainer.model)).callback_metrics.keys()
        == trainer.callback_metrics.keys()
    )


def test_a_preset_adds_to_the_users_own_callbacks():
    Path("own.yaml").write_text("trainer: {callbacks: [{class_path: lightning.pytorch.callbacks.LearningRateMonitor}]}")
    names = {type(callback).__name__ for callback in fit_with("own.yaml", PRESETS / "quick.yaml").callbacks}
    assert {"LearningRateMonitor", "ExplanationMonitor"} <= names


def through_net(module, batch):
    return module.net(batch[0])


def first_logit(output, batch):
    return output[:, 0]


def top_half(batch):
    return (torch.arange(12) < 6)[:, None].expand(len(batch[0]), 12, 10)


def built(path, **arguments):
    return {"class_path": f"probelight.{path}", "init_args": arguments}


def test_every_option_can_be_given_from_yaml():
    images, labels = Images()[:12]
    torch.save(images, "images.pt"), torch.save((images, labels), "batch.pt"), torch.save(images[0, 0] > 0.5, "mask.pt")
    shared = {"forward": f"{__name__}.through_net", "input": 0, "output": None, "label": 1, "task": "multiclass"}
    shared |= {
        "kind": "image",
        "class_names": list("abcd"),
        "feature_names": ["x"],
        "tokenizer": ["pad"],
        "mean": [0.5] * 3,
    }
    shared |= {"std": 0.5, "every_n_validations": 2, "time_budget": 0.5, "chunk_size": 64, "private": False}
    shared |= {"sharded": False, "on_error": "raise", "name": "why", "seed": 3}
    own = {
        ExplanationMonitor: {
            "methods": [
                "saliency",
                built("methods.KernelSHAP", groups=[[0] * 5 + [1] * 5], baselines="images.pt", name="halves"),
            ],
            "probe": {"own": built("Probe", batch="batch.pt"), "some": built("Probe", indices=[1, 2])},
            "target": f"{__name__}.first_logit",
            "metrics": ["iou", built("metrics.PerClass", statistic=built("metrics.Deletion", steps=2))],
            "faithfulness": False,
            "masks": "mask.pt",
            "background": 2,
            "save_dir": "maps",
            "keep": 1,
        },
        ShortcutDetector: {
            "expected": "mask.pt",
            "interventions": {"brighter": "torch.maximum"},
            "allow": ["colour"],
            "samples": 48,
            "stop": True,
            "loader": 0,
        },
        RepresentationMonitor: {
            "layers": ["net.2", "net.4"],
            "views": ["dead_units"],
            "also": [built("views.Concepts", examples={"noise": "images.pt"})],
            "probe": 64,
        },
    }
    assert ["target", *shared] == [field.name for field in fields(Config)]
    for kind, options in own.items():
        assert [*options, *shared] == list(inspect.signature(kind).parameters)
    callbacks = [built(kind.__name__, **options, **shared) for kind, options in own.items()]
    Path("all.yaml").write_text(yaml.dump({"trainer": {"callbacks": callbacks}}))
    trainer = fit_with("all.yaml")
    keys = {
        "own/halves/deletion/class_0",
        "some/saliency/iou",
        "shortcut/score",
        "representation/concepts/noise/class_1/tcav",
    }
    assert {f"why/{key}" for key in keys} <= trainer.callback_metrics.keys()
    assert trainer.callbacks[0].latest["own/halves"].target is None


@pytest.mark.parametrize(
    ("given", "meant"),
    [(f"{__name__}.top_half", top_half), ("masks", "masks"), ("target.boxes", "target.boxes"), (2, 2)],
)
def test_regions_from_yaml_are_a_function_or_a_field(given, meant):
    callbacks = [built("ExplanationMonitor", masks=given), built("ShortcutDetector", expected=given)]
    Path("regions.yaml").write_text(yaml.dump({"trainer": {"callbacks": callbacks}}))
    monitor, detector = LightningCLI(Cnn, Data, args=["--config=regions.yaml"], run=False).trainer.callbacks[:2]
    assert monitor._monitor.analysis.masks == detector.expected == meant
