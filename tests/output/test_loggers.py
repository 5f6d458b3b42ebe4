"""Real event files, a real offline W&B run and real folders, read back."""

import csv

import numpy as np
import pytest
import wandb
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from probelight import ExplanationMonitor
from probelight.metrics import functional
from tests.support.logs import picture, pixels, read_tensorboard, read_wandb, wandb_file
from tests.support.photos import photo_crops
from tests.support.training import Runs, fit, loader, validate

PICTURES = ["xai/overview", "xai/gradcam/heatmaps", "xai/saliency/heatmaps", "xai/shap/heatmaps"]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """One run with three loggers. Accumulation keeps the step apart from the count of batches."""
    folder, monitor = tmp_path_factory.mktemp("logs"), ExplanationMonitor()
    loggers = [CSVLogger(folder, "csv"), TensorBoardLogger(folder, "tb"), WandbLogger(save_dir=folder, offline=True)]
    runs = Runs(monitor)
    fit(monitor, runs, logger=loggers, max_epochs=2, accumulate_grad_batches=2, log_every_n_steps=1)
    wandb.finish()
    wandb.teardown()
    return folder, runs, read_tensorboard(loggers[1].log_dir)


def test_tensorboard_has_everything_on_the_users_axis(logged):
    _, runs, events = logged
    steps = [0] + [event.step for event in events.Scalars("val_loss")]
    assert steps == [0, 1, 3]
    expected = [float(functional.gini(maps["shap"].heatmap).mean()) for maps in runs.maps]
    assert [event.value for event in events.Scalars("xai/shap/gini")] == pytest.approx(expected)
    assert [event.step for event in events.Scalars("xai/seconds")] == steps
    for key in PICTURES:
        assert [event.step for event in events.Images(key)] == steps
    histogram, values = events.Histograms("xai/shap/histogram")[-1].histogram_value, runs.maps[-1]["shap"].values
    assert (histogram.num, sum(histogram.bucket)) == (values.numel(), values.numel())
    assert (histogram.min, histogram.max) == pytest.approx((float(values.min()), float(values.max())))


def test_wandb_has_the_same_and_its_own_step_is_undisturbed(logged):
    folder, _, events = logged
    rows = read_wandb(folder)
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert [row["trainer/global_step"] for row in rows if "train_loss" in row] == [0, 1, 2, 3]
    ours = [row for row in rows if "xai/seconds" in row]
    assert [row["trainer/global_step"] for row in ours] == [0, 1, 3]
    assert [row["xai/shap/gini"] for row in ours] == pytest.approx([e.value for e in events.Scalars("xai/shap/gini")])
    assert sum(ours[-1]["xai/shap/histogram.values"]) == 16 * 360
    for key in PICTURES:
        assert ours[-1][f"{key}.caption"] == "Epoch 1, step 3"
        picture = pixels(wandb_file(folder, ours[-1][f"{key}.path"]))
        assert picture.std() > 30
        assert np.array_equal(picture, pixels(events.Images(key)[-1].encoded_image_string))


def test_csv_gets_the_numbers_and_its_folder_the_pictures(logged):
    folder, runs, events = logged
    with (folder / "csv/version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["xai/shap/gini"]]
    assert [row["step"] for row in rows] == ["0", "1", "3"]
    assert float(rows[-1]["xai/shap/gini"]) == pytest.approx(runs.scalars[-1]["xai/shap/gini"])
    for key in PICTURES:
        file = folder / "csv/version_0" / key / "epoch=001-step=000003.png"
        assert file.read_bytes() == events.Images(key)[-1].encoded_image_string


def test_without_a_logger_pictures_go_to_the_root_folder_and_overwrite_nothing(tmp_path):
    for _ in range(2):
        fit(ExplanationMonitor(["saliency"]), default_root_dir=tmp_path / "run")
    assert len(list(tmp_path.glob("run/xai/saliency/heatmaps/*.png"))) == 4


def test_a_loggers_prefix_applies_to_pictures_too(tmp_path):
    logger = TensorBoardLogger(tmp_path, prefix="fold1")
    fit(ExplanationMonitor(["saliency"]), logger=logger)
    assert "fold1-xai/overview" in read_tensorboard(logger.log_dir).Tags()["images"]


def test_photos_reach_dashboards_as_jpeg_and_folders_as_png(tmp_path):
    images, labels = photo_crops(4, 96)
    loggers = [TensorBoardLogger(tmp_path, "tb"), CSVLogger(tmp_path, "csv")]
    validate(ExplanationMonitor(["gradcam"]), val=loader(list(zip(images, labels % 4, strict=True))), logger=loggers)
    (event,) = read_tensorboard(loggers[0].log_dir).Images("xai/overview")
    exact = picture(tmp_path / "csv/version_0")
    assert event.encoded_image_string.startswith(b"\xff\xd8")
    assert np.abs(pixels(event.encoded_image_string) - exact).mean() < 2
