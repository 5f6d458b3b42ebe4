"""Weights, optimizer state and the user's metrics are the same to the bit with and without the callbacks."""

import copy
import warnings
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightWarning, explain
from tests.support.identity import all_callbacks, assert_maps_were_made, differences, outcome
from tests.support.logs import read_wandb
from tests.support.methods import ATTENTION
from tests.support.scenarios import SCENARIOS
from tests.support.training import Classifier, Images, Stream, fit, gradient, loader, small_cnn, trainer, validate

# Methods that refuse these models, for an operation without a rule or a head that is not linear.
REFUSED = {
    "transformer": ["lrp"],
    "recurrent_with_dropout": [*ATTENTION, "cam", "deeplift", "deep_shap", "lrp"],
    "quantisation_observers": [*ATTENTION, "deeplift", "deep_shap", "lrp"],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SCENARIOS)
def test_training_is_bit_identical(name, device):
    options = {"accelerator": device, "devices": 1} | ({"deterministic": "warn"} if device == "cuda" else {})
    callbacks = all_callbacks(REFUSED.get(name, ATTENTION), on_error="raise")
    assert differences(outcome(SCENARIOS[name], **options), outcome(SCENARIOS[name], callbacks, **options)) == []
    assert_maps_were_made(callbacks[0])


def absent(*args, **kwargs):
    return nullcontext()


@pytest.mark.parametrize(
    ("guard", "name", "harm"),
    [
        ("isolation.context.borrowed_randomness", "random_model", "weights"),
        ("isolation.context.restored_state", "counters_and_caches", "weights"),
        ("isolation.context.restored_state", "quantisation_observers", "weights"),
        ("isolation.state.borrow_generator", "generator_at_the_top_of_a_module", "weights"),
        ("isolation.state.borrow_generator", "random_model", "weights"),
        ("isolation.state.restored_weights", "embedding_with_max_norm", "weights"),
        ("isolation.state.restored_weights", "initialised_by_the_first_batch", "weights"),
        ("isolation.context.eager_execution", "compiled_part", "compiled graphs"),
        ("isolation.context.without_checkpointing", "reentrant_checkpointing", "maps"),
        ("isolation.context.eval_mode", "dropout_and_batchnorm", "maps"),
        ("lightning.loop.muted", "logging_inside_forward", "metrics"),
    ],
)
def test_the_comparison_fails_without_each_guard(guard, name, harm, monkeypatch):
    plain, monitor = outcome(SCENARIOS[name]), ExplanationMonitor(probe=4)
    monkeypatch.setattr(f"probelight.{guard}", absent)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            changed = differences(plain, outcome(SCENARIOS[name], [monitor]))
        except RuntimeError:
            changed = ["the run"]
    assert harm in changed + ["maps" for warning in caught if warning.category is ProbelightWarning]


def test_without_its_guard_inference_mode_stops_explain(monkeypatch):
    model, images = small_cnn(), torch.rand(2, 3, 8, 8)
    with torch.inference_mode():
        assert explain(model, images.clone(), "saliency")["saliency"].heatmap.max() > 0
        monkeypatch.setattr("probelight.isolation.context.autograd_on", absent)
        with pytest.raises((AttributeError, RuntimeError, ValueError)):
            explain(model, images, "saliency")


@pytest.mark.parametrize("name", ["weight_averaging_first", "weight_averaging_last"])
@pytest.mark.parametrize("val", [loader(), loader(Stream(Images()))], ids=["indexed", "stream"])
def test_the_weights_that_validation_sees_are_explained(name, val):
    seen = []

    class Witness(pl.Callback):
        def on_validation_batch_start(self, trainer, module, *args):
            seen.append(copy.deepcopy(module.net))

    monitor = ExplanationMonitor(["saliency"])
    outcome(SCENARIOS[name], [monitor, Witness()], val=val)
    found = monitor.latest["saliency"]
    assert_close(found.values, gradient(seen[-1], *Images()[found.index]))


@pytest.mark.parametrize("name", ["compiled_module", "compiled_part", "checkpointing", "reentrant_checkpointing"])
def test_compiling_and_checkpointing_leave_the_maps_as_they_are(name):
    torch.manual_seed(0)
    expected = validate(ExplanationMonitor())
    torch.manual_seed(0)
    for method, found in validate(ExplanationMonitor(), SCENARIOS[name]()["model"]).items():
        assert found.layer == expected[method].layer
        assert_close(found.values, expected[method].values)


def test_under_mixed_precision_a_float32_model_is_explained_in_float32():
    model = Classifier()
    found = validate(ExplanationMonitor(["saliency"]), model, precision="bf16-mixed")["saliency"]
    assert_close(found.values, gradient(model.eval(), *Images()[found.index]))


def test_float16_gradients_do_not_underflow():
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 2, bias=False))
    for layer in model:
        nn.init.constant_(layer.weight, 2**-15)
    found = explain(model.half(), torch.ones(2, 4).half(), "saliency", target=0)["saliency"]
    assert_close(found.values, torch.full((2, 4), 2.0**-27), atol=0, rtol=1e-3)


def test_tensors_made_in_inference_mode_do_not_stop_the_maps():
    class Caching(Classifier):
        scale = None

        def forward(self, images):
            self.scale = torch.full((1,), 2.0) if self.scale is None else self.scale
            return self.net(images * self.scale)

    model = Caching(nn.Sequential(nn.Flatten(), nn.LazyLinear(4)))
    found = validate(ExplanationMonitor(["saliency"]), model)["saliency"]
    assert model.scale.is_inference()
    assert_close(found.values.flatten(1), 2 * model.net[1].weight.detach()[found.label])


def test_torchscript_gets_input_methods_and_keeps_its_mode(caplog):
    model, monitor = Classifier(torch.jit.script(small_cnn())), ExplanationMonitor()
    fit(monitor, model=model)
    assert model.net.training
    assert "gradcam is left out" in caplog.text
    found = monitor.latest["saliency"]
    assert_close(found.values, gradient(model.eval(), *Images()[found.index]))


def test_a_step_that_takes_the_loaders_iterator():
    class Iterating(Classifier):
        def validation_step(self, dataloader_iter):
            self.net(2 * next(dataloader_iter)[0][0])

    model = Iterating()
    found = validate(ExplanationMonitor(["saliency"]), model)["saliency"]
    images, labels = Images()[found.index]
    assert_close(found.values, gradient(model.eval(), 2 * images, labels))


def test_hooks_of_wandb_watch_do_not_see_the_probe(tmp_path):
    import wandb

    counts = []
    for name, callbacks in (("plain", []), ("explained", all_callbacks())):
        (tmp_path / name).mkdir()
        torch.manual_seed(0)
        model, logger = Classifier(), pl.loggers.WandbLogger(save_dir=tmp_path / name, offline=True)
        logger.watch(model.net, log="parameters", log_freq=4, log_graph=False)
        trainer(*callbacks, logger=logger, log_every_n_steps=1).fit(model, loader(), loader())
        wandb.finish()
        rows = read_wandb(tmp_path / name)
        counts.append([value for row in rows for key, value in row.items() if key.endswith("0.bias.bins")])
    assert counts[0] == counts[1] != []
