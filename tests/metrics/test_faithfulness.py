"""Insertion less deletion, against masks that are made by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from probelight import ExplanationMonitor, Probe, explain
from probelight.metrics import Faithfulness
from tests.support.training import Classifier, Images, Model, loader, small_cnn, trainer, validate


def test_on_images_it_compares_the_top_cells_with_the_bottom_ones_over_a_blurred_copy():
    images, cells = torch.randn(3, 3, 28, 28) * 3, torch.rand(3, 14, 14)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 4))
    blurred = F.interpolate(F.avg_pool2d(images, 7), 28, mode="bilinear")
    target, total = model(images).argmax(1), 0
    for count in (49, 98, 147):
        for sign in (1, -1):
            lowest = (sign * cells).flatten(1).topk(count).values[:, -1, None, None]
            shown = F.interpolate((sign * cells >= lowest).float()[:, None], 28).bool()
            total += sign * model(images.where(shown, blurred)).softmax(1)[range(3), target].mean().item() / 4
    found = Faithfulness(steps=4)(F.interpolate(cells[:, None], 28)[:, 0], model, images)
    assert abs(total) > 0.01
    assert found.item() == pytest.approx(total, abs=1e-5)


@pytest.mark.parametrize("columns", [2, 5, 7])
@pytest.mark.parametrize("outputs", [1, 3], ids=["regression", "classes"])
def test_the_reversed_order_scores_the_opposite_so_a_random_one_scores_zero(columns, outputs):
    model, rows, maps = nn.Linear(columns, outputs), torch.randn(9, columns), torch.rand(9, columns)
    forward, backward = (Faithfulness()(x, model, rows).item() for x in (maps, 1 - maps))
    assert forward != 0
    assert forward == pytest.approx(-backward, abs=1e-6)


@pytest.mark.parametrize("weight", [1, -1])
def test_a_regression_is_judged_by_how_close_it_stays_whichever_way_it_moves(weight):
    model, rows = Model(lambda _, x: weight * x[:, :1]), torch.rand(4, 3) + 1
    assert Faithfulness()(explain(model, rows, "saliency")["saliency"], model, rows).item() == pytest.approx(2 / 3)


def test_padding_changes_nothing():
    model = Model(lambda m, x: m.head(m.words(x).sum(1)), words=nn.Embedding(9, 4, 0), head=nn.Linear(4, 2))
    ids = torch.tensor([[3, 1, 4, 5, 8, 2]])
    texts = (ids, F.pad(ids, (0, 7)), F.pad(ids, (7, 0)))
    found = [Faithfulness()(explain(model, x, "input_x_gradient")["input_x_gradient"], model, x).item() for x in texts]
    assert found[0] > 0
    assert found == pytest.approx([found[0]] * 3, abs=1e-6)


def test_the_overview_says_which_map_to_believe(written):
    def elsewhere(score, inputs):
        return torch.ones_like(inputs).triu()

    data = Images(16, (3, 14, 14))
    data.images[:, :, -1, 0], data.answers[:] = 9, 0
    model = Classifier(Model(lambda m, x: F.pad(m.same(x)[:, :1, -1, 0], (0, 3)), same=nn.Identity()))
    model.unused = nn.Linear(1, 1)
    running = trainer(
        ExplanationMonitor(["saliency", elsewhere], Probe(indices=range(8)), forward=lambda m, b: m(b[0]))
    )
    running.validate(model, loader(data), verbose=False)
    good, bad = (float(running.callback_metrics[f"xai/{name}/faithfulness"]) for name in ("saliency", "elsewhere"))
    assert good > 0.2
    assert bad <= 0
    first = written.index(f"faithfulness {good:.2f}")
    assert written[first - 1 : first + 2] == ["saliency", f"faithfulness {good:.2f}", "elsewhere"]
    assert written[first + 3] == "no better than chance"


def test_it_can_be_switched_off():
    assert "faithfulness" in validate(ExplanationMonitor("saliency"), Classifier(small_cnn()))["saliency"].measures
    assert not validate(ExplanationMonitor("saliency", faithfulness=False))["saliency"].measures
