"""lightly's heads, losses, transforms and benchmarking modules."""

import pytest
import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from lightly.utils.benchmarking import BenchmarkModule, FinetuneClassifier, LinearClassifier
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor

from probelight import RepresentationMonitor
from tests.projects.watching import BATCH, SAMPLES, Tutorial, fit, picked, pictures


def backbone():
    blocks = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def photos(transform, count=64):
    return DataLoader(LightlyDataset.from_torch_dataset(FakeData(count, (3, 32, 32), 3), transform), 16)


def contrast(model, batch):
    first, second = batch[0]
    return NTXentLoss()(model(first), model(second))


def validated_by_its_loss():
    views = photos(SimCLRTransform(32))
    return Tutorial(nn.Sequential(backbone(), SimCLRProjectionHead(16, 16, 8)), contrast), views, views


class Benchmark(BenchmarkModule):
    def __init__(self, neighbours):
        super().__init__(neighbours, num_classes=3, knn_k=5)
        self.backbone, self.head = backbone(), SimCLRProjectionHead(16, 16, 8)

    def training_step(self, batch, batch_idx):
        return contrast(lambda x: self.head(self.backbone(x)), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def validated_by_neighbours():
    plain = photos(ToTensor())
    return Benchmark(plain), photos(SimCLRTransform(32)), plain


def test_simclr_explains_the_similarity_of_two_views():
    module, train, _ = validated_by_its_loss()
    first, second = torch.randn(2, SAMPLES, 3, 32, 32)
    seen = fit(module, train, DataLoader([([a, b], 0, "name") for a, b in zip(first, second, strict=True)], BATCH))
    partners = module.model(second).detach()
    seen.assert_explains(
        first, lambda x: F.cosine_similarity(module.model(x), partners), task="similarity", layer=r"model\.0\.\d"
    )


def test_simclr_that_validates_on_single_views_has_no_partner():
    fit(*validated_by_neighbours()).assert_refuses("embedding")


@pytest.mark.parametrize("simclr", [validated_by_its_loss, validated_by_neighbours])
def test_simclr_shows_its_representations(simclr):
    module, *loaders = simclr()
    seen = fit(module, *loaders, monitor=RepresentationMonitor())
    assert seen.warned == []
    assert pictures()
    assert any(
        key.startswith("xai/representation/") and "seconds" not in key for key in module.trainer.callback_metrics
    )


@pytest.mark.parametrize("kind", [LinearClassifier, FinetuneClassifier])
def test_a_classifier_on_the_backbone(kind):
    """The linear one runs the backbone without gradients."""
    module = kind(backbone(), BATCH, feature_dim=16, num_classes=3, topk=(1, 2))
    x, y = torch.randn(SAMPLES, 3, 32, 32), torch.arange(SAMPLES) % 3
    data = DataLoader(StackDataset(x, y), BATCH)
    seen = fit(module, data, data)
    net = nn.Sequential(module.model, module.classification_head)
    seen.assert_explains(x, lambda x: picked(net(x), y), task="multiclass", labels=y, layer=r"model\.[34]")
