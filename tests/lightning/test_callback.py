"""The one line in a Trainer: entry points, packages, schedule and monitors."""

import copy
import inspect
import pickle
import pydoc
import subprocess
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.testing import assert_close

from probelight import ExplanationMonitor, Probe, ProbelightWarning, RepresentationMonitor, ShortcutDetector, explain
from probelight.metrics import Statistic, functional
from tests.support.training import Classifier, Images, Runs, Steps, fit, gradient, loader, trainer, validate

KEYS = [
    *(f"saliency/{name}" for name in ("entropy", "gini", "border_mass", "magnitude", "drift", "agreement")),
    *(f"shap/{name}" for name in ("completeness_error", "sampling_error", "empty_fraction", "nonfinite_fraction")),
    "seconds",
]


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
@pytest.mark.parametrize("entry", ["fit", "validate", "test"])
def test_works_in_every_entry_point_of_both_packages(package, entry):
    model, monitor, data = type("Model", (Steps, package.LightningModule), {})(), ExplanationMonitor(), Images()
    running = package.Trainer(callbacks=monitor, max_epochs=1, accelerator="cpu", enable_progress_bar=False)
    getattr(running, entry)(model, *[loader(data)] * (2 if entry == "fit" else 1))

    assert list(monitor.latest) == ["gradcam", "saliency", "shap"]
    found = monitor.latest["saliency"]
    assert_close(found.label, data.answers[found.index])
    assert_close(found.target, found.label)
    assert_close(found.prediction, model.eval()(data.images[found.index]).argmax(1))
    assert_close(found.values, gradient(model, data.images[found.index], found.label))
    prefix = "xai/test" if entry == "test" else "xai"
    assert_close(running.callback_metrics[f"{prefix}/saliency/entropy"], functional.entropy(found.heatmap).mean())


@pytest.mark.parametrize(("blocked", "used"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning")])
def test_either_package_is_enough(blocked, used):
    code = f"import sys; sys.modules[{blocked!r}] = None; import {used} as L, probelight as p"
    subprocess.run([sys.executable, "-c", f"{code}; L.Trainer(callbacks=p.ExplanationMonitor())"], check=True)


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2, "max_epochs": 2}])
def test_one_run_comes_before_training_and_gives_drift_its_first_value(options):
    model, monitor, data = Classifier(), ExplanationMonitor(), Images()
    untrained, runs = copy.deepcopy(model), Runs(monitor)
    fit(monitor, runs, model=model, **options)
    before, after = (maps["saliency"] for maps in runs.maps)
    assert_close(before.values, gradient(untrained.eval(), data.images[before.index], before.label))
    assert runs.scalars[0]["xai/saliency/drift"] == pytest.approx(
        functional.drift(after.heatmap, before.heatmap).mean()
    )


def test_the_callback_and_explain_agree():
    model, data = Classifier(), Images()
    found = validate(ExplanationMonitor(["gradcam"], target="predicted"), model)["gradcam"]
    assert_close(found.values, explain(model, data.images[found.index], ["gradcam"])["gradcam"].values)


def test_every_n_validations():
    monitor = ExplanationMonitor(["saliency"], every_n_validations=3)
    runs = Runs(monitor)
    fit(monitor, runs, max_epochs=5)
    assert [now is not last for last, now in zip(runs.maps, runs.maps[1:], strict=False)] == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("key", KEYS)
def test_each_statistic_can_be_monitored(key):
    key, monitor = f"xai/{key}", ExplanationMonitor(["saliency", "shap"], 4)
    runs, stopping, checkpoint = Runs(monitor), EarlyStopping(key, patience=5), ModelCheckpoint(monitor=key)
    fit(stopping, monitor, runs, checkpoint, max_epochs=2, enable_checkpointing=True)
    assert float(checkpoint.best_model_score) == float(stopping.best_score) == min(run[key] for run in runs.scalars)


@pytest.mark.parametrize("probe", [Probe(indices=[5, 1]), Probe(batch=Images(32, seed=1)[[5, 1]])])
def test_without_validation_an_explicit_probe_is_explained_at_each_epochs_end(probe, tmp_path):
    model, monitor, data = Classifier(), ExplanationMonitor(probe=probe), Images(32, seed=1)
    trainer(EarlyStopping("xai/shap/drift"), monitor, max_epochs=2).fit(model, loader(data))
    assert len(list(tmp_path.glob("xai/overview/*.png"))) == 3
    assert_close(monitor.latest["saliency"].values, gradient(model.eval(), *data[[5, 1]]))


def test_without_validation_the_default_probe_says_what_to_pass():
    monitor = ExplanationMonitor()
    with pytest.warns(ProbelightWarning, match=r"no validation.*Probe\(batch") as caught:
        trainer(monitor, max_epochs=2).fit(Classifier(), loader())
    assert sum(warning.category is ProbelightWarning for warning in caught) == 1
    assert monitor.latest == {}


def test_automatic_choices_are_logged_once(caplog):
    fit(ExplanationMonitor(), max_epochs=3)
    assert caplog.text.count("gradcam uses layer net.4") == 1
    assert caplog.text.count("for the label (batch field 1); task: multiclass; input: images (image)") == 1


def test_a_statistic_of_the_users_own():
    class Peak(Statistic):
        name = "peak"

        def per_sample(self, maps):
            return maps.heatmap.amax((1, 2))

    monitor = ExplanationMonitor(["saliency"], metrics=[Peak()])
    logged = fit(monitor).callback_metrics["xai/saliency/peak"]
    assert_close(logged, monitor.latest["saliency"].heatmap.amax((1, 2)).mean())


def test_two_monitors_and_pickling():
    first, second = ExplanationMonitor(["saliency"]), ExplanationMonitor(["gradcam"], name="other")
    logged = fit(first, second).callback_metrics
    assert {"xai/saliency/gini", "other/gradcam/empty_fraction"} <= logged.keys()
    assert_close(pickle.loads(pickle.dumps(first)).latest["saliency"].values, first.latest["saliency"].values)


def test_fast_dev_run_writes_nothing(tmp_path):
    monitor = ExplanationMonitor()
    fit(monitor, fast_dev_run=True, logger=True)
    assert torch.isfinite(monitor.latest["shap"].values).all()
    assert not list(tmp_path.rglob("*.png"))


def test_a_time_budget_skips_runs_by_the_clock(monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("probelight.monitor.schedule.time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Ticking(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            clock.now += 10

    def one_second(score, inputs):
        clock.now += 1
        return inputs

    monitor = ExplanationMonitor([one_second], 1, target=0, time_budget=0.05)
    runs = Runs(monitor)
    fit(Ticking(), monitor, runs, max_epochs=10)
    ran = [now is not last for last, now in zip(runs.maps, runs.maps[1:], strict=False)]
    assert ran == [1, 0, 0, 0, 0, 1, 0, 1, 0, 1]
    assert caplog.text.count("to stay within 5.0% of the training time") == 1


@pytest.mark.parametrize("bar", [True, False])
def test_slow_runs_show_progress_when_the_trainers_bar_is_on(bar, monkeypatch, capsys):
    monkeypatch.setattr("probelight.monitor.progress.DELAY", 0)
    fit(ExplanationMonitor(target=0), enable_progress_bar=bar)
    assert (f"0/{16 * (1 + 32 + 3 * 4)} [" in capsys.readouterr().err) == bar


@pytest.mark.parametrize("callback", [ExplanationMonitor, ShortcutDetector, RepresentationMonitor])
def test_help_shows_every_option_with_its_default_and_meaning(callback):
    parameters, text = inspect.signature(callback).parameters, pydoc.render_doc(callback)
    assert (parameters["name"].default, parameters["every_n_validations"].default) == ("xai", 1)
    assert [name for name in parameters if f"    {name}: " not in text] == []
    with pytest.raises(TypeError, match=r"Unknown argument 'sed'\. Did you mean 'seed'"):
        callback(sed=1)
