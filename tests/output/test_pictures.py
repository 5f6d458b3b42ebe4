"""What a person sees, checked in the pixels."""

import matplotlib
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import Compose, Normalize

from probelight import ExplanationMonitor, Probe, explain, load_history
from probelight.output.pictures.colours import MISTAKE
from probelight.output.pictures.tiles.images import IMAGE_WEIGHT, TILE
from tests.support.logs import picture
from tests.support.photos import MEAN, STD
from tests.support.training import Classifier, Images, loader, module_with, validate

OLIVE = (102, 153, 51)


def places(image, colour):
    return np.argwhere((np.abs(image - np.asarray(colour)) <= 2).all(-1))


class Olive(Images):
    def __init__(self, side=28):
        super().__init__(4, (3, side, side))
        self.images[:] = torch.tensor(OLIVE)[:, None, None] / 255
        self.transform = Compose([Normalize(MEAN, STD)])

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.answers[index]


@pytest.mark.parametrize("side", [28, 1024])
def test_a_normalize_in_the_data_set_is_undone_at_any_size(side, tmp_path):
    validate(ExplanationMonitor(["saliency"], 1), val=loader(torch.utils.data.Subset(Olive(side), [0])))
    assert len(places(picture(tmp_path), OLIVE)) == TILE**2


def test_the_users_mean_and_deviation_are_undone(tmp_path):
    probe = Probe(batch=Olive()[0][0][None])
    validate(ExplanationMonitor(["saliency"], probe, mean=MEAN, std=STD))
    assert len(places(picture(tmp_path), OLIVE)) == TILE**2


def test_otherwise_the_input_is_rescaled(tmp_path):
    image = torch.tensor([-1.0, 4, -6])[None, :, None, None].expand(1, 3, 8, 8)
    validate(ExplanationMonitor(["saliency"], Probe(batch=image)))
    assert len(places(picture(tmp_path), (128, 255, 0))) == TILE**2


def corner_model():
    """Class 0 rises with the top right of an 8 x 8 image, and falls with its bottom left."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 4, bias=False))
    weights = nn.init.zeros_(net[1].weight).detach().view(4, 3, 8, 8)
    weights[0, :, :2, 6:], weights[0, :, 6:, :2] = 1, -1
    return Classifier(net)


def overlaid(scale, position):
    return np.asarray(matplotlib.colormaps[scale](position)[:3]) * 255 * (1 - IMAGE_WEIGHT) + 127 * IMAGE_WEIGHT


def test_maps_are_the_right_way_round_and_on_their_scales(tmp_path):
    probe = Probe(batch=(torch.ones(1, 3, 8, 8), torch.tensor([0])))
    validate(ExplanationMonitor(["saliency", "shap"], probe), corner_model(), loader(Images(shape=(3, 8, 8))))
    assert len(places(picture(tmp_path, "saliency/heatmaps"), overlaid("inferno", 1.0))) == 2 * (TILE // 4) ** 2
    shap = picture(tmp_path, "shap/heatmaps")[-TILE - 10 : -10, 10 : 10 + TILE]
    assert np.abs(shap[TILE // 2, TILE // 2] - overlaid("RdBu_r", 0.5)).max() < 3
    assert shap[5, -5, 0] > shap[5, -5, 2] + 25  # for: red
    assert shap[-5, 5, 2] > shap[-5, 5, 0] + 25  # against: blue


def test_captions_mark_mistakes_and_empty_maps(tmp_path, written):
    images = torch.zeros(2, 3, 8, 8)
    images[:, :, :2, 6:] = 0.25  # the logits are (3, 0, 0, 0), whose softmax starts with 0.87
    dataset = Images(shape=(3, 8, 8))
    dataset.classes = ["cat", "dog", "owl", "elk"]
    probe = Probe(batch=(images, torch.tensor([0, 2])))
    validate(ExplanationMonitor(["saliency"], probe), corner_model(), loader(dataset))
    assert {"#0: cat", "→ cat (87%)", "#1: owl", "✗ cat (87%)"} <= set(written)
    assert written.count("empty map") == 1
    assert TILE * 25 < len(places(picture(tmp_path, "saliency/heatmaps"), MISTAKE)) < TILE * 50


def test_a_large_probe_gives_a_picture_of_bounded_size(tmp_path):
    found = validate(ExplanationMonitor(["saliency"], 300, target=0), val=loader(Images(400)))["saliency"]
    assert len(found.values) == 300
    assert max(picture(tmp_path).shape) < 2600


def test_a_mistake_shows_the_predicted_classs_map_beside_the_labels(tmp_path, written):
    model, images = corner_model(), torch.zeros(2, 3, 8, 8)
    model.net[1].weight.data.view(4, 3, 8, 8)[2, :, :4, :4], images[:, :, :2, 6:] = 1, 1  # class 0 is predicted
    monitor = ExplanationMonitor("saliency", Probe(batch=(images, torch.tensor([0, 2]))), save_dir="maps")
    found = validate(monitor, model, loader(Images(shape=(3, 8, 8))))
    assert list(found) == ["saliency"]
    assert found["saliency"].target.tolist() == [0, 2]
    assert written.count("for the prediction") == 1
    of_label, of_prediction = (picture(tmp_path)[-TILE - 10 : -10, left : left + TILE] for left in (180, 350))
    assert of_label[5, 5].sum() > 350 > of_label[-5, 5].sum()
    assert of_prediction[-5, 5].sum() > 350 > of_prediction[5, 5].sum()
    saved = load_history("maps")[0].of_predictions("")["saliency"]
    assert_close(saved.heatmap[1], explain(model, images, "saliency", target=0)["saliency"].heatmap[1])


def test_a_tables_numbers_are_labelled(written):
    net = nn.Linear(2, 1)
    net.weight.data = torch.tensor([[3.0, -0.5]])
    model = module_with(lambda self, batch: nn.functional.mse_loss(self.net(batch[0]), batch[1]), net=net)
    rows = [(torch.tensor([7.0, 12.0]), torch.ones(1))] * 2
    validate(ExplanationMonitor("input_x_gradient", 1, feature_names=["age", "dose"]), model, loader(rows))
    assert written[:9] == ["feature", "value", "attribution", "age", "7", "+21", "dose", "12", "-6"]
