"""torchgeo's own tasks and data modules. The data modules normalise in a hook, after the loader."""

import numpy as np
import pytest
import rasterio
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from rasterio.transform import from_origin
from torchgeo import trainers
from torchgeo.datamodules import GeoDataModule, NonGeoDataModule
from torchgeo.datasets import NonGeoDataset, RasterDataset
from torchgeo.samplers import GridGeoSampler, RandomBatchGeoSampler

from tests.projects.watching import BATCH, SAMPLES, fit, masks, over_region, picked, signed

BANDS, SIDE = 4, 64
RESNET = r"model\.layer4(\.\d)?"
BOTTOM = r"model\.(encoder\.layer4|decoder\.(center|blocks\.0))"
FCN = r"model\.backbone(\.[89])?"  # `model.last` makes the logits


class Patches(NonGeoDataset):
    def __init__(self, split, fields):
        self.fields = fields

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return {name: field[index] for name, field in self.fields.items()}

    def plot(self, sample):
        return Figure(figsize=(1, 1))


def scenes(*frames):
    return 255 * torch.rand(SAMPLES, *frames, BANDS, SIDE, SIDE)


def train(task, options=None, **fields):
    seen = fit(task, datamodule=NonGeoDataModule(Patches, BATCH, fields=fields), **options or {})
    return seen, fields["image"] / 255


@pytest.mark.parametrize("loss", ["ce", "focal"])
def test_classification(loss):
    task = trainers.ClassificationTask("resnet10t", in_channels=BANDS, num_classes=3, loss=loss)
    y = torch.arange(SAMPLES) % 3
    seen, x = train(task, image=scenes(), label=y)
    seen.assert_explains(x, lambda x: picked(task(x), y), task="multiclass", labels=y, layer=RESNET)


def test_binary_classification():
    task = trainers.ClassificationTask("resnet10t", in_channels=BANDS, task="binary", loss="bce")
    y = torch.arange(SAMPLES) % 2
    seen, x = train(task, image=scenes(), label=y)
    seen.assert_explains(x, lambda x: signed(task(x), y), task="binary", labels=y, layer=RESNET)


def test_multilabel_classification():
    task = trainers.ClassificationTask("resnet10t", in_channels=BANDS, task="multilabel", num_labels=4, loss="bce")
    first = torch.arange(SAMPLES) % 4
    seen, x = train(task, image=scenes(), label=(torch.arange(4) >= first[:, None]).long())
    seen.assert_explains(x, lambda x: picked(task(x), first), task="multilabel", labels=first, layer=RESNET)


def test_regression():
    task = trainers.RegressionTask("resnet10t", in_channels=BANDS)
    y = torch.arange(SAMPLES) % 2  # numbers that look like classes
    seen, x = train(task, image=scenes(), label=y)
    seen.assert_explains(x, task, task="regression", labels=y, layer=RESNET)


@pytest.mark.parametrize(("model", "loss"), [("unet", "ce"), ("fcn", "ce"), ("fcn", "jaccard"), ("fcn", "focal")])
def test_segmentation(model, loss):
    task = trainers.SemanticSegmentationTask(model, "resnet18", in_channels=BANDS, num_classes=3, loss=loss)
    mask, y = masks(3, SIDE, SIDE)
    seen, x = train(task, image=scenes(), mask=mask)
    layer = FCN if model == "fcn" else BOTTOM
    seen.assert_explains(x, lambda x: over_region(task(x), mask), task="segmentation", labels=y, layer=layer)


def test_segmentation_whose_step_plots_to_tensorboard():
    """With such a logger, the step undoes the normalisation of its batch and draws a sample."""
    task = trainers.SemanticSegmentationTask("fcn", in_channels=BANDS, num_classes=3)
    mask, y = masks(3, SIDE, SIDE)
    seen, x = train(task, {"logger": TensorBoardLogger("logs")}, image=scenes(), mask=mask)
    seen.assert_explains(x, lambda x: over_region(task(x), mask), task="segmentation", labels=y, layer=FCN)


def test_pixelwise_regression():
    task = trainers.PixelwiseRegressionTask("fcn", in_channels=BANDS)
    height = torch.rand(SAMPLES, SIDE, SIDE)
    seen, x = train(task, image=scenes(), mask=height)
    seen.assert_explains(x, task, task="regression", labels=height.mean((1, 2)), layer=FCN)


def test_change_detection():
    task = trainers.ChangeDetectionTask("fcn", in_channels=BANDS)
    (mask, y), pairs = masks(2, SIDE, SIDE), scenes(2)
    data = NonGeoDataModule(Patches, BATCH, fields={"image": pairs, "mask": mask[:, None]})
    data.aug = lambda batch: batch | {"image": batch["image"] / 255}
    seen = fit(task, datamodule=data)
    x = pairs.flatten(1, 2) / 255
    seen.assert_explains(x, lambda x: over_region(task(x), mask), task="segmentation", labels=y, layer=FCN)


class LandCover(RasterDataset):
    is_image = False


class Rasters(GeoDataModule):
    def setup(self, stage):
        self.dataset = RasterDataset("image.tif") & LandCover("cover.tif")
        self.train_batch_sampler = RandomBatchGeoSampler(self.dataset, SIDE, BATCH, SAMPLES)
        self.val_sampler = GridGeoSampler(self.dataset, SIDE, SIDE)


def write_raster(name, tiles):
    """Lays the tiles side by side."""
    bands = np.concatenate(list(tiles.numpy().astype("uint8")), axis=2)
    count, height, width = bands.shape
    place = from_origin(500_000, 4_000_000, 1, 1)
    with rasterio.open(name, "w", "GTiff", width, height, count, "EPSG:32633", place, "uint8") as file:
        file.write(bands)


def test_a_geo_dataset_with_geo_samplers():
    """It is indexed by places, and its data module deletes fields from the batch."""
    mask, y = masks(3, SIDE, SIDE)
    write_raster("image.tif", scenes())
    write_raster("cover.tif", mask[:, None])
    task = trainers.SemanticSegmentationTask("fcn", in_channels=BANDS, num_classes=3)
    data = Rasters(RasterDataset, BATCH)
    seen = fit(task, datamodule=data)
    x = torch.cat([batch["image"] for batch in data.val_dataloader()]) / 255
    seen.assert_explains(x, lambda x: over_region(task(x), mask), task="segmentation", labels=y, layer=FCN)


def test_simclr_whose_validation_step_is_empty():
    task = trainers.SimCLRTask(
        "resnet10t", in_channels=BANDS, version=1, layers=2, memory_bank_size=0, size=32, lr=0.01
    )
    seen, _ = train(task, image=scenes())
    seen.assert_refuses("embedding|class scores|step")
