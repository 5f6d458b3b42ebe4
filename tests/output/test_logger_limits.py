"""What MLflow, W&B and TensorBoard's projector refuse or lose, tried on the real libraries."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from google.protobuf import text_format
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from tensorboard.plugins.projector import ProjectorConfig

from probelight import ExplanationMonitor, RepresentationMonitor
from probelight.core.results.moment import Moment
from probelight.methods import Saliency
from probelight.output.folders import Folder
from probelight.output.loggers.wandb import write_numbers
from probelight.output.record import Record
from tests.monitor.test_faults import warned
from tests.support.logs import pixels, read_wandb, wandb_file, wandb_records
from tests.support.training import Images, fit, loader, validate


@pytest.mark.filterwarnings("error:MLFlow only allows")
def test_mlflow_gets_every_key_and_the_pictures_in_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/store", prefix="fold1")
    methods = [Saliency(name=name) for name in ("cam", "cam++", "猫", "犬" * 49 + "a", "犬" * 49 + "b")]
    monitor = ExplanationMonitor(methods, 2)
    logged = fit(monitor, logger=logger, default_root_dir=tmp_path / "root").callback_metrics
    client, run = logger.experiment, logger.run_id
    metrics = client.get_run(run).data.metrics
    assert sum(key.endswith("/gini") for key in metrics) == len(methods)
    assert metrics["fold1-xai/_u732b/gini"] == pytest.approx(float(logged["xai/猫/gini"]))
    assert [one.step for one in client.get_metric_history(run, "fold1-xai/cam_plus_plus/gini")] == [0, 3]
    first, last = client.list_artifacts(run, "fold1-xai/cam_plus_plus/heatmaps")
    assert ("step=000000" in first.path, "step=000003" in last.path) == (True, True)
    assert Image.open(client.download_artifacts(run, last.path, str(tmp_path))).width > 100
    assert client.list_artifacts(run, "fold1-xai/about")
    assert not list(tmp_path.glob("root/**/*.png"))


def test_wandb_pictures_outlive_our_temporary_files(tmp_path):
    settings = wandb.Settings(allow_media_symlink=True)
    validate(
        ExplanationMonitor(["saliency"], 2), logger=WandbLogger(save_dir=tmp_path, offline=True, settings=settings)
    )
    wandb.finish()
    (row,) = [row for row in read_wandb(tmp_path) if "xai/seconds" in row]
    assert pixels(wandb_file(tmp_path, row["xai/overview.path"])).std() > 30


def test_wandb_is_not_asked_to_hold_alerts_back(tmp_path):
    write_numbers(WandbLogger(save_dir=tmp_path, offline=True), Record(Moment("fit", 0, 0), alerts=[("title", "text")]))
    wandb.finish()
    assert [record.alert.wait_duration for record in wandb_records(tmp_path) if record.HasField("alert")] == [1]


def test_wandb_gets_tables_with_long_names(tmp_path):
    probes = {"p" * 49 + "1": 2, "p" * 49 + "2": 2, "short": 2}
    logger = WandbLogger(save_dir=tmp_path, offline=True, id="i" * 30, prefix="fold1")
    validate(ExplanationMonitor(["saliency"], probes, name="n" * 50), logger=logger)
    wandb.finish()
    (row,) = [row for row in read_wandb(tmp_path) if any("seconds" in key for key in row)]
    tables = [key.removesuffix("._type") for key, value in row.items() if value == "table-file"]
    assert len(tables) == 3
    assert f"fold1-{'n' * 50}/short/samples" in tables


def test_wandb_gets_the_rest_if_no_table_name_fits(tmp_path):
    with warned("tables are left out.*Shorten"):
        validate(ExplanationMonitor(["saliency"], 2), logger=WandbLogger(save_dir=tmp_path, offline=True, id="i" * 115))
    wandb.finish()
    assert any("xai/overview.path" in row for row in read_wandb(tmp_path))


def test_the_projector_keeps_every_embedding(place):
    def train(**options):
        logger = TensorBoardLogger(place, "", "")
        return fit(RepresentationMonitor(views=["embedding"]), val=loader(Images(64), 64), logger=logger, **options)

    train().save_checkpoint("saved.ckpt")
    for _ in range(2):
        resumed = train(max_epochs=2, ckpt_path="saved.ckpt")
    if Path(place).exists():
        resumed.logger.experiment.add_embedding(torch.ones(64, 2), tag="mine")
    logs = Folder(place)
    config = text_format.Parse(logs.read("projector_config.pbtxt"), ProjectorConfig())
    ours = [one for one in config.embeddings if one.tensor_name != "mine:00000"]
    assert [one.tensor_name.removeprefix("xai/representation/vectors") for one in ours] == [
        "/before:00000",
        ":00003",
        "/before:00004",
        ":00007",
        "/before-v1:00004",
        "-v1:00007",
    ]
    for one in ours:
        assert np.loadtxt(io.BytesIO(logs.read(one.tensor_path))).shape[0] == 64
        assert len(logs.read(one.metadata_path).splitlines()) == 65


def test_pictures_reach_a_root_folder_anywhere(place):
    fit(ExplanationMonitor(["saliency"], 2), default_root_dir=place)
    assert Folder(f"{place}/xai/overview").names() == ["epoch=000-step=000000.png", "epoch=000-step=000003.png"]
