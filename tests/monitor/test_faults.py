"""A fault gives one warning with cause and cure, and training ends with the same weights."""

import errno
import gc
import re
import warnings
from contextlib import contextmanager

import lightning.pytorch as pl
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction

from probelight import ExplanationMonitor, ProbelightWarning
from probelight.methods import Saliency
from tests.support.identity import differences, outcome
from tests.support.training import Classifier, Images, Runs, fit, loader


@contextmanager
def warned(*patterns):
    """Exactly these warnings, once each."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(warning.message) for warning in caught if warning.category is ProbelightWarning]
    assert len(texts) == len(patterns), texts
    for text, pattern in zip(texts, patterns, strict=True):
        assert re.search(pattern, text), text


class Broken(Saliency):
    """Raises in these runs, of which the one before training is number 0."""

    def __init__(self, error, runs=range(100)):
        super().__init__(name="broken")
        self.error, self.runs, self.count = error, runs, -1

    def attribute(self, passes, needs):
        self.count += 1
        if self.count in self.runs:
            raise self.error(f"no luck in run {self.count}")
        return super().attribute(passes, needs)


@pytest.mark.parametrize("error", [RuntimeError, StopIteration])
def test_a_method_that_raises(error):
    monitor = ExplanationMonitor([Broken(error), "gradcam"])
    with warned(f'broken failed, and training goes on. {error.__name__}: no luck.*`on_error="raise"`'):
        assert differences(outcome(dict), outcome(dict, [monitor])) == []
    assert list(monitor.latest) == ["gradcam"]


def test_on_error_raise():
    with pytest.raises(KeyError, match="no luck in run 1"):
        fit(ExplanationMonitor([Broken(KeyError, [1])], on_error="raise"))


def short_of_memory(most, refused):
    def forward(module, batch):
        if len(batch[0]) > most:
            refused.append(len(batch[0]))
            torch.empty(2**60, dtype=torch.uint8)
        return module(batch[0])

    return forward


def test_out_of_memory_is_retried_in_smaller_chunks_and_remembered():
    refused, roomy = [], ExplanationMonitor()
    tight = ExplanationMonitor(forward=short_of_memory(5, refused))
    with warned("memory ran out, so passes now take 4 samples.*`chunk_size=`"):
        assert differences(outcome(dict, [roomy]), outcome(dict, [tight])) == []
    assert refused == [16, 8]
    for name, found in tight.latest.items():
        assert_close(found.values, roomy.latest[name].values)


def test_out_of_memory_at_any_size():
    with warned("Memory ran out even for the smallest chunk"):
        assert differences(outcome(dict), outcome(dict, [ExplanationMonitor(forward=short_of_memory(0, []))])) == []


@pytest.mark.parametrize("options", [{}, {"detect_anomaly": True, "max_epochs": 1}])
def test_a_model_that_has_diverged(options):
    class Diverge(pl.Callback):
        def on_validation_start(self, trainer, module):
            if not trainer.sanity_checking:
                module.net[3].weight.data.fill_(torch.nan)

    def diverging():
        return {"first": [Diverge()]} | options

    monitor = ExplanationMonitor()
    runs = Runs(monitor)
    with warned("not finite.*diverged.*learning rate"):
        assert differences(outcome(diverging), outcome(diverging, [monitor, runs])) == []
    assert runs.scalars[-1]["xai/saliency/nonfinite_fraction"] == 1
    assert "xai/saliency/entropy" not in runs.scalars[-1]


def test_a_logger_that_raises():
    class Refusing(Logger):
        name, version = "refusing", 0

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            if "xai/seconds" in metrics:
                raise ConnectionError("too many keys")

    with warned("Writing to Refusing failed.*too many keys"):
        assert differences(outcome(dict), outcome(dict, [ExplanationMonitor()], loggers=[Refusing()])) == []


def test_a_full_disk(monkeypatch):
    def write_to_full_disk(self, path, value):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.pipe_file", write_to_full_disk)
    with warned("No space left on device. Free some disk space"):
        assert differences(outcome(dict), outcome(dict, [ExplanationMonitor()])) == []


def everything_about(model):
    parts = {
        name: {key: list(value.items()) if isinstance(value, dict) else value for key, value in vars(part).items()}
        for name, part in model.net.named_modules()
    }
    flags = [torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled(), torch._C._len_torch_function_stack()]
    return (
        repr(parts),
        list(map(id, model.parameters())),
        sorted(vars(model)),
        flags,
        "apply" in vars(CheckpointFunction),
    )


@pytest.mark.parametrize("interrupted_pass", [1, 2, 3])
def test_ctrl_c_leaves_nothing_behind(interrupted_pass):
    model, passes, states = Classifier(), [], []

    def interrupt(*args):
        passes.append(1)
        if len(passes) == interrupted_pass:
            raise KeyboardInterrupt

    class Watching(ExplanationMonitor):
        def on_train_start(self, trainer, module):
            states.append(everything_about(module))
            try:
                super().on_train_start(trainer, module)
            finally:
                states.append(everything_about(module))

    model.net[4].register_forward_hook(interrupt)
    with pytest.raises(SystemExit):
        fit(Watching(), model=model, num_sanity_val_steps=0)
    assert len(passes) == interrupted_pass
    assert states[0] == states[1]


def test_a_monitored_key_is_never_skipped(caplog):
    monitor = ExplanationMonitor(["saliency"], every_n_validations=3)
    runs = Runs(monitor)
    fit(monitor, runs, EarlyStopping("xai/saliency/gini", patience=9), max_epochs=4)
    assert len({run["xai/saliency/gini"] for run in runs.scalars}) == 4
    assert "running at every validation, because xai/saliency/gini is monitored" in caplog.text


@pytest.mark.parametrize("failing", [range(6), range(2, 6)], ids=["from the start", "later"])
def test_failed_runs_neither_crash_monitors_nor_use_up_their_patience(failing):
    key = "xai/broken/gini"

    class Scheduled(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": key}}

    monitor, checkpoint = ExplanationMonitor([Broken(RuntimeError, failing)]), ModelCheckpoint(monitor=key)
    with warned("broken failed", f"monitors {key}, which has no value"):
        done = fit(
            EarlyStopping(key, patience=2),
            monitor,
            checkpoint,
            model=Scheduled(),
            max_epochs=6,
            enable_checkpointing=True,
        )
    assert done.current_epoch == 6
    assert done.optimizers[0].param_groups[0]["lr"] == 0.01
    assert 0 < checkpoint.best_model_score < 1


def test_a_stand_in_does_not_pass_for_divergence_and_nested_names_keep_their_keys():
    stopping = EarlyStopping("xai/broken/gini", divergence_threshold=2)
    with warned("broken failed", "has no value"):
        assert fit(ExplanationMonitor([Broken(KeyError)]), stopping, max_epochs=2).current_epoch == 2
    callbacks = [ExplanationMonitor("saliency"), ExplanationMonitor("saliency", name="xai/extra")]
    assert (
        fit(*callbacks, EarlyStopping("xai/extra/saliency/empty_fraction", patience=1), max_epochs=5).current_epoch == 2
    )


def test_memory_stays_flat_over_200_validations():
    tensors, resident = [], []

    class Gauge(pl.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.global_step in (40, 200):
                gc.collect()
                tensors.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
                resident.append(psutil.Process().memory_info().rss / 2**20)

    data = loader(Images(8, (3, 48, 48)))
    fit(ExplanationMonitor(probe=2), Gauge(), train=loader(Images(200), 1), val=data, val_check_interval=1)
    assert tensors[1] <= tensors[0]
    assert resident[1] - resident[0] < 25
