"""MONAI's networks, dictionary transforms, loaders, losses and metrics, put together as its tutorials do."""

import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss, DiceFocalLoss, DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import DenseNet, UNet
from torch.nn import functional as F

from tests.projects.watching import BATCH, SAMPLES, Tutorial, fit, masks, over_region, picked, whole

SIDE = 16
BOTTOM = r"model\.model\.1\.submodule\.1(\.submodule)?"


def unet(classes, dimensions=3):
    return UNet(dimensions, 1, classes, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)


def scans(mask, batch_size=BATCH):
    prepare = T.Compose(
        [
            T.EnsureChannelFirstd(["image", "label"], channel_dim="no_channel"),
            T.ScaleIntensityRanged("image", 0, 200, 0, 1, clip=True),
            T.EnsureTyped(["image", "label"]),
        ]
    )
    cases = [{"image": 200 * torch.rand(one.shape).numpy(), "label": one.float().numpy()} for one in mask]
    return DataLoader(Dataset(cases, prepare), batch_size=batch_size)


def images_of(loader):
    return whole(loader)["image"].as_tensor()


def with_loss(loss):
    return lambda model, batch: loss(model(batch["image"]), batch["label"])


@pytest.mark.parametrize("kind", [DiceLoss, DiceCELoss, DiceFocalLoss])
def test_segmentation_of_volumes(kind):
    (mask, y), net = masks(3, SIDE, SIDE, SIDE), unet(3)
    data = scans(mask)
    seen = fit(Tutorial(net, with_loss(kind(to_onehot_y=True, softmax=True))), data, data)
    x = images_of(data)
    seen.assert_explains(x, lambda x: over_region(net(x), mask), task="segmentation", labels=y, layer=BOTTOM)


def test_segmentation_with_one_channel():
    (mask, y), net = masks(2, 32, 32), unet(1, dimensions=2)
    data = scans(mask)
    seen = fit(Tutorial(net, with_loss(DiceLoss(sigmoid=True))), data, data)
    x = images_of(data)
    seen.assert_explains(x, lambda x: over_region(net(x), mask), task="segmentation", labels=y, layer=BOTTOM)


def scored_by_dice(infer, loss):
    """A validation that takes the batch apart for the metric."""
    metric, prediction, truth = DiceMetric(False), T.AsDiscrete(argmax=True, to_onehot=3), T.AsDiscrete(to_onehot=3)

    def validate(model, batch):
        logits = infer(model, batch["image"])
        value = loss(logits, batch["label"])
        metric([prediction(x) for x in decollate_batch(logits)], [truth(x) for x in decollate_batch(batch["label"])])
        return value

    return validate


def test_validation_of_one_volume_at_a_time_with_a_metric():
    (mask, y), net, loss = masks(3, SIDE, SIDE, SIDE), unet(3), DiceLoss(to_onehot_y=True, softmax=True)
    data = scans(mask, batch_size=1)
    seen = fit(Tutorial(net, with_loss(loss), scored_by_dice(lambda model, x: model(x), loss)), data, data)
    x = images_of(data)
    seen.assert_explains(x, lambda x: over_region(net(x), mask), task="segmentation", labels=y, layer=BOTTOM)


@pytest.mark.parametrize("batch_size", [1, 4, BATCH])
def test_validation_by_sliding_windows(batch_size):
    """With a batch of 4, each call of the network gets as many windows as there are samples."""
    (mask, y), net, loss = masks(3, 24, 24, SIDE), unet(3), DiceLoss(to_onehot_y=True, softmax=True)
    data = scans(mask, batch_size)

    def infer(model, x):
        return sliding_window_inference(x, (SIDE,) * 3, 4, model)

    seen = fit(Tutorial(net, with_loss(loss), scored_by_dice(infer, loss)), data, data)
    x = images_of(data)
    seen.assert_explains(x, lambda x: over_region(infer(net, x), mask), task="segmentation", labels=y, layer=None)


def test_classification():
    net = DenseNet(2, 1, 3, init_features=8, growth_rate=4, block_config=(1, 1))
    y, prepare = torch.arange(SAMPLES) % 3, T.Compose([T.ScaleIntensityd("image"), T.EnsureTyped("image")])
    data = DataLoader(
        Dataset([{"image": torch.randn(1, 32, 32), "label": int(n)} for n in y], prepare), batch_size=BATCH
    )
    seen = fit(Tutorial(net, with_loss(F.cross_entropy)), data, data)
    layer = r"model\.(features.*|class_layers\.relu)"
    seen.assert_explains(images_of(data), lambda x: picked(net(x), y), task="multiclass", labels=y, layer=layer)
