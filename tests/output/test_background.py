"""Pictures and writing leave the training thread, and nothing is lost on the way."""

import copy
import os
import pickle
import threading
import time

import lightning.pytorch as pl
import pytest
import torch
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

from probelight import ExplanationMonitor, load_history
from probelight.monitor import reporter
from probelight.output.background import in_background, pause_for_forks
from probelight.output.history.writing import HistoryWriter
from tests.monitor.test_faults import warned
from tests.support.identity import all_callbacks, differences, outcome
from tests.support.logs import read_tensorboard, read_wandb
from tests.support.scenarios import SCENARIOS
from tests.support.training import fit


@pytest.fixture
def gate(monkeypatch):
    """Holds all drawing back until it is set."""
    opened, draw = threading.Event(), reporter.add_media

    def held(*args):
        assert opened.wait(60)
        draw(*args)

    monkeypatch.setattr(reporter, "add_media", held)
    yield opened
    opened.set()


def at(hook, action):
    return type("At", (pl.Callback,), {hook: lambda self, trainer, *_: trainer.sanity_checking or action(trainer)})()


def picture_steps(logger):
    events = read_tensorboard(logger.log_dir)
    return [event.step for event in events.Images("xai/overview")] if events.Tags()["images"] else []


def test_scalars_and_maps_are_there_before_any_picture_is(gate):
    monitor, logger, seen = ExplanationMonitor(), TensorBoardLogger("logs"), []

    def look(trainer):
        logger.experiment.flush()
        logged = [event.step for event in read_tensorboard(logger.log_dir).Scalars("xai/shap/gini")]
        seen.append((logged, "xai/shap/drift" in trainer.callback_metrics, len(monitor.latest), picture_steps(logger)))
        gate.set()

    fit(monitor, at("on_validation_end", look), logger=logger)
    assert seen == [([0, 3], True, 3, [])]
    assert picture_steps(logger) == [0, 3]


@pytest.mark.parametrize(("error", "raised"), [(RuntimeError, RuntimeError), (KeyboardInterrupt, SystemExit)])
def test_nothing_is_lost_when_training_is_cut_short(error, raised, gate):
    def fail(trainer):
        threading.Timer(0.3, gate.set).start()
        raise error

    logger = TensorBoardLogger("logs")
    with pytest.raises(raised):
        fit(ExplanationMonitor(save_dir="maps"), at("on_validation_end", fail), logger=logger, max_epochs=3)
    assert picture_steps(logger) == [entry.step for entry in load_history("maps")] == [0, 3]


def test_training_waits_once_a_few_runs_are_waiting(gate):
    reached = []

    def note(trainer):
        reached.append(gate.is_set())
        if len(reached) == reporter.MOST_WAITING:
            threading.Timer(1.5, gate.set).start()

    logger = TensorBoardLogger("logs")
    fit(ExplanationMonitor("saliency", 2), at("on_validation_end", note), logger=logger, max_epochs=7)
    assert reached == [False] * reporter.MOST_WAITING + [True] * (7 - reporter.MOST_WAITING)
    assert picture_steps(logger) == [0, *range(3, 28, 4)]


def test_a_fault_in_the_last_drawing_still_warns(monkeypatch):
    monkeypatch.setattr(reporter, "add_media", lambda record, *_: 1 / (record.moment.stage == "before"))
    with warned("Drawing failed.*ZeroDivisionError"):
        fit(ExplanationMonitor("saliency"))


def test_loggers_that_are_not_thread_safe_are_called_from_the_training_thread_alone(monkeypatch, tmp_path, gate):
    threads = set()
    for kind in (CSVLogger, WandbLogger):

        def spy(self, *args, original=kind.log_metrics, **kwargs):
            threads.add(threading.current_thread())
            original(self, *args, **kwargs)

        monkeypatch.setattr(kind, "log_metrics", spy)

    def own_row(trainer):
        if trainer.global_step == 6:
            gate.set()
        time.sleep(0.2 * gate.is_set())
        trainer.loggers[1].experiment.log({"own": trainer.global_step})

    loggers = [CSVLogger("logs"), WandbLogger(save_dir=tmp_path, offline=True)]
    fit(
        ExplanationMonitor("saliency", 2),
        at("on_train_batch_start", own_row),
        logger=loggers,
        max_epochs=3,
        log_every_n_steps=2,
    )
    wandb.finish()
    assert threads == {threading.main_thread()}
    rows = read_wandb(tmp_path)
    assert [row["trainer/global_step"] for row in rows if "xai/overview.path" in row] == [0, 3, 7, 11]
    # W&B gives a row without a step the last one that was logged, so ours must not leave an older one behind.
    steps = [row["trainer/global_step"] for row in rows if "own" in row and "trainer/global_step" in row]
    assert len(steps) > 8
    assert steps == sorted(steps)


def test_a_checkpoint_knows_the_entry_of_its_own_validation(monkeypatch):
    save = HistoryWriter.save
    monkeypatch.setattr(HistoryWriter, "save", lambda *args: time.sleep(0.2) or save(*args))
    checkpoints = ModelCheckpoint("saved", "last")
    fit(ExplanationMonitor("saliency", save_dir="maps"), checkpoints, enable_checkpointing=True)
    assert torch.load("saved/last.ckpt")["callbacks"]["ExplanationMonitor[xai]"]["history_entries"] == [0, 1]


def test_the_callback_can_be_copied_while_it_draws(gate):
    monitor = ExplanationMonitor("saliency")

    def clone(trainer):
        assert pickle.loads(pickle.dumps(monitor._monitor.reporter)).is_idle
        assert copy.deepcopy(monitor).latest.keys() == {"saliency"}
        gate.set()

    fit(monitor, at("on_validation_end", clone))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_until_the_job_holds_no_lock_but_not_for_its_end():
    lock, inside, forked = threading.Lock(), threading.Event(), threading.Event()

    def job():
        with lock:
            inside.set()
            time.sleep(0.3)
        pause_for_forks()
        return forked.wait(5)

    future = in_background(job)
    inside.wait()
    if (child := os.fork()) == 0:
        os._exit(int(lock.locked() or in_background(lambda: 7).result(5) != 7))
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
    assert future.result()


@pytest.mark.parametrize("name", ["random_model", "persistent_workers", "bf16_true"])
def test_training_is_bit_identical_beside_the_drawing(name):
    assert differences(outcome(SCENARIOS[name]), outcome(SCENARIOS[name], all_callbacks())) == []


def test_the_fast_checksum_is_tensorboards_own():
    fit(ExplanationMonitor("saliency", 1), logger=TensorBoardLogger("logs"))
    data = bytes(range(256)) * 3
    assert pywrap_tensorflow.crc32c.__module__.startswith("probelight")
    assert pywrap_tensorflow.crc32c(data) == pywrap_tensorflow.crc_finalize(pywrap_tensorflow.crc_update(0, data))


def test_a_thread_that_cannot_start_does_not_hold_later_ones_up(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError):
            in_background(int)
    assert in_background(lambda: 7).result(5) == 7


def test_editing_latest_changes_nothing_that_is_saved(monkeypatch):
    save, monitor = HistoryWriter.save, ExplanationMonitor("saliency", save_dir="maps")
    monkeypatch.setattr(HistoryWriter, "save", lambda *args: time.sleep(0.2) or save(*args))
    fit(monitor, at("on_validation_end", lambda _: monitor.latest["saliency"].heatmap.fill_(7)))
    assert (
        monitor.latest["saliency"].heatmap.min() == 7 > load_history("maps")[1].attributions["saliency"].heatmap.max()
    )
