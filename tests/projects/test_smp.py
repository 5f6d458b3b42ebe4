"""segmentation-models-pytorch's networks, losses and metrics."""

import pytest
import segmentation_models_pytorch as smp
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset

from tests.projects.watching import BATCH, SAMPLES, Tutorial, fit, masks, over_region

SIDE = 64
ENCODER = r"model\.encoder\.layer4(\.\d)?"
BOTTOM = r"model\.(encoder\.layer2|decoder\.(center|blocks\.0))"  # of a U-Net of depth 3


def test_binary_dice_after_normalising_in_the_step():
    net, loss = smp.FPN("resnet18", encoder_weights=None, classes=1), smp.losses.DiceLoss("binary")
    (mask, y), image = masks(2, SIDE, SIDE), torch.randint(256, (SAMPLES, 3, SIDE, SIDE), dtype=torch.uint8)
    mean, std = torch.tensor([120.0, 110, 100]).view(3, 1, 1), 60

    def step(model, batch):
        assert batch["mask"].max() <= 1
        logits = model((batch["image"] - mean) / std)
        value = loss(logits, batch["mask"])
        smp.metrics.get_stats((logits.sigmoid() > 0.5).long(), batch["mask"].long(), mode="binary")
        return value

    data = DataLoader(StackDataset(image=image, mask=mask[:, None].float()), BATCH)
    seen = fit(Tutorial(net, step), data, data)
    x = (image - mean) / std
    seen.assert_explains(x, lambda x: over_region(net(x), mask), task="segmentation", labels=y, layer=ENCODER)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DiceLoss", {"mode": "multiclass"}),
        ("DiceLoss", {"mode": "binary"}),
        ("JaccardLoss", {"mode": "multiclass"}),
        ("FocalLoss", {"mode": "binary"}),
        ("LovaszLoss", {"mode": "multiclass"}),
        ("SoftCrossEntropyLoss", {"smooth_factor": 0.1}),
    ],
    ids=str,
)
def test_losses(name, options):
    classes, loss = 1 if options.get("mode") == "binary" else 3, getattr(smp.losses, name)(**options)
    net = smp.Unet("resnet18", 3, None, decoder_channels=(16, 8, 8), classes=classes)
    (mask, y), x = masks(max(classes, 2), 32, 32), torch.randn(SAMPLES, 3, 32, 32)
    data = DataLoader(StackDataset(x, mask), BATCH)
    seen = fit(Tutorial(net, lambda model, batch: loss(model(batch[0]), batch[1])), data, data)
    seen.assert_explains(x, lambda x: over_region(net(x), mask), task="segmentation", labels=y, layer=BOTTOM)


def test_an_auxiliary_classifier_beside_dice():
    """Either head may be explained, and the one with the known loss is."""
    net = smp.Unet("resnet18", 3, None, decoder_channels=(16, 8, 8), classes=3, aux_params={"classes": 4})
    (mask, _), x, y = masks(3, 32, 32), torch.randn(SAMPLES, 3, 32, 32), torch.arange(SAMPLES) % 4
    dice = smp.losses.DiceLoss("multiclass")

    def step(model, batch):
        pixels, scene = model(batch[0])
        return dice(pixels, batch[1]) + F.cross_entropy(scene, batch[2])

    data = DataLoader(StackDataset(x, mask, y), BATCH)
    seen = fit(Tutorial(net, step), data, data)
    seen.assert_explains(x, lambda x: net(x)[1].gather(1, y[:, None]), task="multiclass", labels=y, layer=BOTTOM)
