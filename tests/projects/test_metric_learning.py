"""pytorch-metric-learning's losses and miners."""

import pytest
import torch
from pytorch_metric_learning import distances, losses, miners
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset

from tests.projects.watching import BATCH, SAMPLES, Tutorial, fit, picked


def train(step, **parts):
    x, y = torch.randn(SAMPLES, 1, 16, 16), torch.arange(SAMPLES) % 3
    trunk = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(196, 8))
    model, data = nn.ModuleDict({"trunk": trunk, **parts}), DataLoader(StackDataset(x, y), BATCH)
    return (
        fit(Tutorial(model, lambda model, batch: step(model, model.trunk(batch[0]), batch[1])), data, data),
        x,
        y,
        model,
    )


def test_mined_triplets():
    loss, miner = losses.TripletMarginLoss(), miners.TripletMarginMiner()
    seen, *_ = train(lambda _, vectors, labels: loss(vectors, labels, miner(vectors, labels)))
    seen.assert_refuses("embedding")


@pytest.mark.parametrize(
    "make",
    [
        losses.SupConLoss,
        lambda: losses.ContrastiveLoss(distance=distances.LpDistance(normalize_embeddings=False)),
        lambda: losses.ProxyAnchorLoss(3, 8),
    ],
    ids=["supervised contrast", "plain distances", "proxies"],
)
def test_losses_of_embeddings(make):
    """The last has weights of its own."""
    seen, *_ = train(lambda model, vectors, labels: model.loss(vectors, labels), loss=make())
    seen.assert_refuses("embedding")


def test_arcface():
    """This loss holds a classifier, and gives its logits to a cross-entropy."""
    seen, x, y, model = train(lambda model, vectors, labels: model.loss(vectors, labels), loss=losses.ArcFaceLoss(3, 8))

    def scores(x):
        given = []
        with model.loss.cross_entropy.register_forward_pre_hook(lambda _, arguments: given.extend(arguments)):
            model.loss(model.trunk(x), y)
        return picked(*given)

    seen.assert_explains(x, scores, task="multiclass", labels=y, layer=r"model\.trunk\.[01]")


def test_a_classifier_beside_a_metric_loss():
    metric = losses.TripletMarginLoss()

    def step(model, vectors, labels):
        return metric(vectors, labels) + F.cross_entropy(model.head(vectors), labels)

    seen, x, y, model = train(step, head=nn.Linear(8, 3))
    layer = r"model\.trunk\.[01]"
    seen.assert_explains(x, lambda x: picked(model.head(model.trunk(x)), y), task="multiclass", labels=y, layer=layer)
