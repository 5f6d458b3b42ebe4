"""Each view on a case where the answer is known."""

import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from probelight import ProbelightError, RepresentationMonitor
from probelight.views import ClassImages, Concepts, EmbeddingMap, TopPatches, UnitImages
from probelight.views.linear_probe import PENALTIES, ridge_predictions
from probelight.views.similarity import cka
from tests.monitor.test_faults import warned
from tests.support.architectures import ready
from tests.support.logs import picture, read_tensorboard, read_wandb
from tests.support.training import Classifier, Images, Logged, Model, fit, loader, small_cnn, trainer


def logged(monitor, net, data):
    running = trainer(monitor)
    running.validate(Classifier(net), loader(data, 256), verbose=False)
    return {key.removeprefix("xai/representation/"): float(value) for key, value in running.callback_metrics.items()}


def unbiased_hsic(first, second):
    """Song et al., 2012, equation 5."""
    a, b, n = (first @ first.T).fill_diagonal_(0), (second @ second.T).fill_diagonal_(0), len(first)
    return (a @ b).trace() + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * (a @ b).sum() / (n - 2)


def test_cka_is_debiased():
    first, unrelated = torch.randn(2, 512, 2000).double()
    related = first[:, :50] + unrelated[:, :50] + 3
    expected = unbiased_hsic(first, related) / (unbiased_hsic(first, first) * unbiased_hsic(related, related)).sqrt()
    assert_close(cka(first, related), expected)
    assert abs(cka(first, unrelated)) < 0.01


def test_a_frozen_layer_has_cka_one_and_a_trained_one_less():
    model = Classifier()
    model.net[0].requires_grad_(False)
    metrics = fit(RepresentationMonitor(["net.0", "net.4"]), model=model, val=loader(Images(128))).callback_metrics
    assert metrics["xai/representation/net.0/cka"] == pytest.approx(1, abs=1e-6)
    assert metrics["xai/representation/net.4/cka"] < 0.99


def test_the_linear_probe_is_held_out_and_finds_what_a_layer_holds():
    net = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 298), nn.Linear(298, 2))
    net[0].weight.data, net[1].weight.data = torch.eye(300), torch.eye(300)[2:]  # the second drops the telling columns
    labels, inputs = torch.arange(512) % 2, torch.randn(512, 300)
    inputs[:, :2] += 8 * labels[:, None]
    found = logged(RepresentationMonitor(["net.0", "net.1"], ["linear_probe"]), net, TensorDataset(inputs, labels))
    assert found["net.0/probe_accuracy"] > 0.9
    assert found["net.1/probe_accuracy"] == pytest.approx(0.5, abs=0.08)


def test_planted_dead_units_are_counted():
    net = small_cnn()
    net[3].bias.data[:], net[3].bias.data[[1, 5]] = 0.5, -100
    assert logged(RepresentationMonitor("net.4"), net, Images(64))["net.4/dead_fraction"] == 2 / 8


def test_top_patches_show_what_excites_a_unit(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 4))
    net[0].weight.data = torch.tensor([[1.0, -1, 0], [-1, 1, 0]])[..., None, None]
    data = Images(64, (3, 40, 40))
    data.images *= 0.3
    data.images[7::7, :, 28:37, 2:11] = torch.tensor([1.0, 0, 0])[:, None, None]
    data.images[7::7, 1] += 0.001
    data.images[7::7, 1, 32, 6] = 0  # the middle of the red square is its peak
    logged(RepresentationMonitor("net.0", [TopPatches({"net.0": [0]})]), net, data)
    red = (np.abs(picture(tmp_path, "representation/net.0/top_patches") - [255, 0, 0]) < 3).all(-1)
    assert red.sum() == 8 * 72**2


def test_the_map_of_embeddings_does_not_flip_or_spin():
    net, view = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 2)), EmbeddingMap()
    data = TensorDataset(torch.randn(64, 5) * torch.tensor([5, 4, 1, 1, 1]), torch.arange(64) % 2)
    monitor, points = RepresentationMonitor("net.0", [view]), []
    for _ in range(4):
        nn.init.orthogonal_(net[0].weight)
        logged(monitor, net, data)
        points.append(view.points)
    assert_close(points[1:], [points[0]] * 3, atol=1e-3, rtol=0)


def test_a_planted_concept_is_significant_and_a_random_one_is_not():
    data, net = Images(256), small_cnn()
    net[0].weight.data[:, 0] = net[0].weight.data[:, 0].abs()
    net[3].weight.data.abs_()
    net[8].weight.data[0], net[8].weight.data[1] = 1, -1  # class 0 likes red, and class 1 does not
    examples = {"red": torch.rand(30, 3, 12, 10) + torch.tensor([1.0, 0, 0])[:, None, None]}
    examples |= {f"random {number}": torch.rand(30, 3, 12, 10) for number in range(20)}
    found = logged(RepresentationMonitor(views=[Concepts(examples, "net.2", [0, 1])]), net, data)
    assert [found[f"concepts/red/class_{one}/{key}"] for one in (0, 1) for key in ("tcav", "significant")] == [
        1,
        1,
        0,
        1,
    ]
    assert not any(value for key, value in found.items() if "random" in key and key.endswith("significant"))
    assert 0.3 < np.mean([value for key, value in found.items() if "random" in key and key.endswith("p_value")]) < 0.7


def test_the_class_image_of_a_linear_model_is_its_weight_vector():
    net = nn.Sequential(nn.Flatten(), nn.Linear(360, 6), nn.Linear(6, 4))
    classes, units = ClassImages([2, 0], l2=0.5), UnitImages("net.1", [5])
    logged(RepresentationMonitor(views=[classes, units], chunk_size=1), net, Images(8))
    assert_close(classes.images.flatten(1), (net[2].weight @ net[1].weight)[[2, 0]].detach())
    assert torch.cosine_similarity(units.images.flatten(1), net[1].weight[5:]) > 0.9999


def test_the_proxy_tree_finds_the_networks_rule(tmp_path):
    wine, net = load_wine(), nn.Sequential(nn.Linear(13, 1), nn.Linear(1, 3))
    net[0].weight.data, net[0].bias.data = torch.eye(13)[12:], torch.tensor([-750.0])
    net[1].weight.data, net[1].bias.data = torch.tensor([[1.0], [-1], [0]]), torch.zeros(3) - torch.eye(3)[2]
    data = TensorDataset(torch.tensor(wine.data).float(), torch.tensor(wine.target))
    data.feature_names, data.classes = wine.feature_names, ["<red>", "white", "rosé"]
    assert logged(RepresentationMonitor(also=["proxy_tree"]), net, data)["proxy_tree/fidelity"] > 0.95
    (rules,) = tmp_path.glob("xai/representation/proxy_tree/rules/*.txt")
    assert "|--- proline >  7" in rules.read_text()
    assert "|   |--- class: <red>" in rules.read_text()


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("torchvision resnet18", "net.relu, net.layer2.0, net.layer3, net.avgpool"),
        ("timm vit_tiny_patch16_224", "net.norm_pre, net.blocks.0, net.blocks, net.head_drop"),
    ],
)
def test_default_layers_and_views_of_stock_models(name, layers, tmp_path, caplog):
    net, images = ready(name)
    found = logged(
        RepresentationMonitor(probe=64), net, TensorDataset(torch.randn(64, *images.shape[1:]), torch.arange(64) % 2)
    )
    assert f"watching {layers}." in caplog.text
    assert sum(key.endswith("probe_accuracy") for key in found) == 4
    assert {"embedding", "filters", "feature_maps", "top_patches"} <= {
        file.parent.name for file in tmp_path.rglob("*.png")
    }


def test_embeddings_reach_the_projector_and_a_wandb_table(tmp_path):
    data = Images(64)
    data.classes = ["a\tb", "c\nd", "$e$", "猫"]
    loggers = [TensorBoardLogger(tmp_path), WandbLogger(save_dir=tmp_path, offline=True)]
    fit(RepresentationMonitor(), val=loader(data), logger=loggers)
    wandb.finish()
    lines = sorted(tmp_path.rglob("metadata.tsv"))[-1].read_text().splitlines()
    assert lines[0].split("\t") == ["sample", "label", "prediction", "confidence", "mistaken", "x", "y"]
    assert [line.split("\t")[1] for line in lines[1::16]] == ["a b", "c d", "$e$", "猫"]
    assert len(read_tensorboard(loggers[0].log_dir).Images("xai/representation/embedding")) == 2
    assert [
        row["xai/representation/vectors.nrows"] for row in read_wandb(tmp_path) if "xai/representation/seconds" in row
    ] == [64, 64]


def test_too_few_samples_give_a_message_and_no_number():
    with warned("linear_probe failed.*needs 64 samples", "similarity failed", "dead_units failed"):
        found = logged(RepresentationMonitor(), small_cnn(), Images(20))
    assert found.keys() == {"val_loss", "seconds"}


def test_only_the_sample_is_read_whatever_the_size_of_the_set():
    dataset = Logged(10**9)
    trainer(RepresentationMonitor(), limit_val_batches=1).validate(Classifier(), loader(dataset, 1), verbose=False)
    assert 512 <= len(set(dataset.read)) <= 513


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["net.9x"]}, "Did you mean"),
        ({"also": ["proxy_tree"]}, "proxy_tree does not apply here. It is for table"),
    ],
)
def test_bad_arguments_raise_before_training(options, message):
    with pytest.raises(ProbelightError, match=message):
        fit(RepresentationMonitor(**options), val=loader(Images(64)))


def test_test_samples_are_not_compared_with_validations():
    running = fit(RepresentationMonitor(views=["similarity", "embedding"]), val=loader(Images(64)))
    running.test(running.model, loader(Images(80, seed=4)), verbose=False)
    assert [key for key in running.callback_metrics if key.startswith("xai/")] == ["xai/test/representation/seconds"]


def test_the_embedding_is_what_the_head_reads_however_it_is_pooled():
    net = Model(lambda m, x: m.head(m.body(x).amax((2, 3))), body=small_cnn()[:5], head=nn.Linear(8, 4)).eval()
    data, view = Images(64), EmbeddingMap()
    assert "net.head.input/dead_fraction" in logged(RepresentationMonitor(also=[view]), net, data)
    expected = PCA(2).fit_transform(net.body(data.images).amax((2, 3)).detach().double())
    assert_close(torch.pdist(view.points), torch.pdist(torch.tensor(expected)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [5, 200])
def test_the_ridge_classifier_is_scikit_learns(width):
    classes = torch.arange(160) % 3
    inputs = (torch.randn(160, width) + 0.4 * torch.randn(3, width)[classes]).double() * torch.arange(width)
    reference = make_pipeline(StandardScaler(), RidgeClassifierCV(PENALTIES)).fit(inputs[:80], classes[:80])
    assert ridge_predictions(inputs[:80], classes[:80], 3, inputs[80:]).tolist() == list(reference.predict(inputs[80:]))
