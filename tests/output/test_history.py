"""Saved maps, the timeline, and what the dashboards get for reviewing a run."""

import json
import multiprocessing
import os
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG as LAYOUT
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import ExplanationMonitor, Probe, ProbelightError, RepresentationMonitor, ShortcutDetector, load_history
from probelight.output.folders import Folder
from tests.monitor.test_faults import warned
from tests.shortcuts.test_shortcuts import Fixed, mark, scenes
from tests.support.logs import read_tensorboard, read_wandb, wandb_file
from tests.support.training import Classifier, Images, Runs, fit, loader, validate


@pytest.mark.parametrize("place", ["maps", "memory://bucket/maps"])
def test_everything_comes_back_as_it_was(place):
    monitor = ExplanationMonitor(probe={"a": 3, "b": Probe(indices=[1])}, metrics=["deletion"], save_dir=place)
    runs = Runs(monitor)
    fit(monitor, runs, max_epochs=2)
    history = load_history(place)
    assert [(entry.stage, entry.epoch, entry.step) for entry in history] == [
        ("before", 0, 0),
        ("fit", 0, 3),
        ("fit", 1, 7),
    ]
    assert history[-1].metrics["xai/a/shap/drift"] == pytest.approx(runs.scalars[-1]["xai/a/shap/drift"])
    for entry, maps in zip(history, runs.maps, strict=True):
        assert list(entry.attributions) == list(maps)
        for key, expected in maps.items():
            saved = entry.attributions[key]
            plain = ["layer", "input", "is_gradient", "settings"]
            assert [getattr(saved, name) for name in plain] == [getattr(expected, name) for name in plain]
            for field in (field for field in fields(expected) if field.name not in plain):
                assert_close(getattr(saved, field.name), getattr(expected, field.name), atol=0, rtol=0)


def test_keep_bounds_the_folder_and_spares_the_users_files(tmp_path):
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/model.safetensors").write_text("mine")
    fit(ExplanationMonitor(["saliency"], Probe(worst=2), save_dir=tmp_path / "maps", keep=3), max_epochs=6)
    assert [entry.step for entry in load_history("maps")] == [0, 19, 23]
    assert all(entry.attributions and entry.annotated("") for entry in load_history("maps"))
    assert len(os.listdir("maps")) <= 2 + 3 * 4
    assert (tmp_path / "maps/model.safetensors").read_text() == "mine"


def test_a_resumed_run_appends_and_its_timeline_goes_on(written):
    fit(ExplanationMonitor(["saliency"], save_dir="maps"), max_epochs=2).save_checkpoint("saved.ckpt")
    fit(ExplanationMonitor(["saliency"], save_dir="maps"), max_epochs=3, ckpt_path="saved.ckpt")
    assert [entry.step for entry in load_history("maps")] == [0, 3, 7, 8, 11]
    last = written[len(written) - written[::-1].index("start") - 1 :]
    assert last[:5] == ["start", "0", "1", "resume", "2"]


def test_a_different_run_never_overwrites(tmp_path, caplog):
    monitor = ExplanationMonitor(["saliency"], save_dir="maps")
    fit(monitor)
    before = {file: file.read_bytes() for file in tmp_path.glob("maps/*.*")}
    fit(monitor, max_epochs=2)
    assert {file: file.read_bytes() for file in tmp_path.glob("maps/*.*")} == before
    assert len(load_history("maps/run-2")) == 3
    assert "these go to maps/run-2" in caplog.text


def test_a_validation_before_the_training_belongs_to_it():
    monitor = ExplanationMonitor(["saliency"], save_dir="maps")
    validate(monitor)
    fit(monitor)
    assert [entry.stage for entry in load_history("maps")] == ["validate", "before", "fit"]


def die_in_write(name):
    write = Folder.write

    def dying(self, path, content):
        if path == name:
            self.filesystem.pipe_file = lambda path, content: (Path(path).write_bytes(content[:50]), os._exit(9))
        write(self, path, content)

    Folder.write = dying
    fit(ExplanationMonitor(["shap"], 2, save_dir="maps"), max_epochs=3, logger=TensorBoardLogger("logs"))


@pytest.mark.parametrize("ending", ["pending", "maps.safetensors", "values.safetensors", "json"])
def test_a_process_killed_in_mid_write_loses_only_that_entry(ending):
    process = multiprocessing.get_context("fork").Process(target=die_in_write, args=[f"000002.{ending}"])
    process.start()
    process.join(60)
    assert process.exitcode == 9
    assert [entry.attributions["shap"].values.shape[0] for entry in load_history("maps")] == [2, 2]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("000001.json", lambda content: content[:40], "is damaged"),
        ("000001.json", lambda content: content.replace(b'"format": 1', b'"format": 2'), "newer.*Upgrade"),
        ("000001.json", lambda content: b'{"format": 1}', "lacks 'stage'"),
        ("000001.values.safetensors", lambda content: content[:-1] + b"?", "checksum"),
        ("000001.maps.safetensors", lambda content: b"", "checksum"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_only_when_it_is_read(name, change, message, tmp_path):
    fit(ExplanationMonitor(["saliency"], save_dir="maps"))
    (tmp_path / "maps" / name).write_bytes(change((tmp_path / "maps" / name).read_bytes()))
    history = load_history("maps")
    assert history[0].attributions["saliency"].heatmap.max() > 0
    with pytest.raises(ProbelightError, match=f"maps/{name}.*{message}"):
        history[1].attributions  # noqa: B018


def test_a_folder_that_is_no_history():
    with pytest.raises(ProbelightError, match="nowhere holds no history"):
        load_history("nowhere")
    assert Folder("nowhere").names() == []


def test_the_timeline_is_bounded_and_keeps_first_and_latest(tmp_path, written):
    logger = TensorBoardLogger(tmp_path)
    fit(
        ExplanationMonitor(["saliency"], 2),
        train=loader(Images(4)),
        val=loader(Images(4)),
        max_epochs=45,
        logger=logger,
    )
    sizes = [(event.width, event.height) for event in read_tensorboard(logger.log_dir).Images("xai/saliency/timeline")]
    assert max(sizes) == sizes[9]
    last = written[len(written) - written[::-1].index("start") - 1 :]
    assert last[:7] == ["start", "7", "15", "23", "31", "39", "44"]


def test_the_worst_samples_are_followed_apart_from_the_fixed_ones():
    model, data = Classifier(), Images(100)
    monitor = ExplanationMonitor(["saliency"], {"fixed": 4, "worst": Probe(worst=3)})
    logged = fit(monitor, model=model, val=loader(data)).callback_metrics
    losses = F.cross_entropy(model.eval()(data.images), data.answers, reduction="none")
    assert_close(monitor.latest["worst/saliency"].index, losses.topk(3).indices)
    assert ("xai/fixed/saliency/drift" in logged, "xai/worst/saliency/drift" in logged) == (True, False)


def test_the_card_the_table_and_the_number_of_keys(tmp_path):
    data, monitor = Images(), ExplanationMonitor()
    data.classes = ["<b>cat</b>", "a|b", "__x__", "猫"]
    loggers = [TensorBoardLogger(tmp_path), WandbLogger(save_dir=tmp_path, offline=True)]
    fit(monitor, val=loader(data), logger=loggers, max_epochs=2)
    wandb.finish()
    events, rows = read_tensorboard(loggers[0].log_dir), [row for row in read_wandb(tmp_path) if "xai/seconds" in row]
    (card,) = events.Tensors("xai/about/text_summary")
    shown = markdown_to_safe_html(card.tensor_proto.string_val[0].decode())
    assert all(text in shown for text in ("gradcam uses layer net.4", "&lt;b&gt;cat", "a|b", "__x__", "猫"))
    assert "&lt;b&gt;cat" in wandb_file(tmp_path, rows[0]["xai/about.path"]).decode()
    table = json.loads(wandb_file(tmp_path, rows[-1]["xai/samples.path"]))
    columns = dict(zip(table["columns"], zip(*table["data"], strict=True), strict=True))
    assert list(columns["label"]) == [data.classes[label] for label in monitor.latest["shap"].label]
    assert_close(torch.tensor(columns["shap completeness_error"]), monitor.latest["shap"].completeness_error)
    assert {"prediction", "confidence", "input", "gradcam map"} <= columns.keys()
    tags = [tag for kind in ("scalars", "images", "histograms", "tensors") for tag in events.Tags()[kind]]
    assert sum(tag.startswith("xai/") for tag in tags) <= 41
    assert {tag for tag in tags if not tag.startswith("xai/")} <= {
        "val_loss",
        "epoch",
        "hp_metric",
        "train_loss",
        LAYOUT,
    }


def test_private_writes_aggregate_numbers_only(tmp_path):
    monitor, data = ExplanationMonitor(save_dir="maps", private=True), loader(scenes(), 100)
    callbacks = [
        monitor,
        ShortcutDetector(private=True),
        RepresentationMonitor(views=["dead_units", "embedding"], private=True),
    ]
    logger = TensorBoardLogger(tmp_path)
    with warned("a possible shortcut was found"):
        fit(*callbacks[:2], model=Fixed(mark), train=data, val=data, logger=logger)
    validate(monitor, val=loader(Images(64)))
    fit(callbacks[2], val=loader(Images(64)), logger=logger)
    tags = read_tensorboard(logger.log_dir).Tags()
    assert {"xai/saliency/gini", "xai/shortcut/score", "xai/representation/seconds"} <= set(tags["scalars"])
    assert tags["images"] == tags["histograms"] == []
    assert tags["tensors"] == [LAYOUT]
    assert {file.suffix for file in tmp_path.rglob("*.*") if "tfevents" not in file.name} == {".json", ".yaml"}
    assert load_history("maps")[1].attributions == {} != load_history("maps")[1].metrics
