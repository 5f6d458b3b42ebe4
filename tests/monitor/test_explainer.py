"""A kept `Explainer` gives what `explain` does, and works the model out no more often than it must."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from probelight import Explainer, ProbelightError, explain
from probelight.inspection import explained
from probelight.metrics import Deletion
from tests.support.training import Model, gradient, small_cnn

IMAGES = torch.rand(5, 3, 12, 10, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], explained.trace
    monkeypatch.setattr(explained, "trace", lambda *args: made.append(1) or trace(*args))
    return made


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, maps in found.items():
        assert maps.layer == expected[name].layer
        assert_close(maps.values, expected[name].values)


def test_one_trace_serves_other_samples_classes_and_weights(traces):
    model = small_cnn().eval()
    explainer = Explainer(model, "saliency")
    for images, classes in ((IMAGES, 1), (IMAGES[:1], [3]), (IMAGES[2:], torch.tensor([0, 2, 1]))):
        model[0].weight.data.normal_()
        assert_close(explainer(images, target=classes)["saliency"].values, gradient(model, images, classes))
    assert len(traces) == 1


def branching():
    def run(model, x):
        logits = (model.second if model.late else model.first)(x)
        return logits.softmax(1) if model.options.soft else logits

    return Model(run, first=small_cnn(), second=small_cnn(), late=False, options=SimpleNamespace(soft=False))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.first.insert(5, nn.Conv2d(8, 8, 3)),
        lambda model: model.first.__setitem__(8, nn.Linear(8, 1)),
        lambda model: setattr(model, "late", True),
        lambda model: model.first.append(nn.Softmax(1)),
        lambda model: model.register_forward_hook(lambda *args: args[2].softmax(1)),
        lambda model: setattr(model.options, "soft", True),
        lambda model: setattr(model.first[3], "stride", (1, 2)),
    ],
    ids=["a new layer", "a new head", "a flag", "a softmax", "a hook", "a configuration", "a stride"],
)
def test_a_changed_model_is_worked_out_again(change):
    explainer = Explainer(model := branching())
    explainer(IMAGES)
    change(model)
    assert_same(explainer(IMAGES), explain(model, IMAGES))


def test_so_is_another_size_type_or_target():
    explainer = Explainer(model := small_cnn())
    explainer(IMAGES)
    assert_same(explainer(IMAGES[..., :7]), explain(model, IMAGES[..., :7]))
    assert_same(explainer(IMAGES, target=2), explain(model, IMAGES, target=2))
    assert_same(explainer(IMAGES), explain(model, IMAGES))
    model.double()
    assert_same(explainer(IMAGES.double()), explain(model, IMAGES.double()))


def test_so_is_a_way_through_the_model_that_the_data_chooses():
    model = Model(lambda m, x: (m.first if x.mean() > 0 else m.second)(x), first=small_cnn(), second=small_cnn())
    explainer = Explainer(model, "gradcam")
    assert [explainer(x)["gradcam"].layer for x in (IMAGES, -IMAGES)] == ["first.4", "second.4"]


@pytest.mark.parametrize(("target", "message"), [(4, "class 4 is out of range"), ([0, 1], "each of the 5 samples")])
def test_a_wrong_class_is_refused_at_a_later_call_too(target, message):
    explainer = Explainer(small_cnn(), "saliency")
    explainer(IMAGES, target=0)
    with pytest.raises(ProbelightError, match=message):
        explainer(IMAGES, target=target)
    assert explainer(IMAGES, target=1)["saliency"].target.tolist() == [1] * 5


def test_labels_are_judged_batch_by_batch():
    model, options = small_cnn(outputs=1), {"forward": lambda model, batch: model(batch[0])}
    explainer = Explainer(model, "saliency", **options)
    binary, counts = torch.tensor([0.0, 1, 0, 1, 1]), torch.tensor([0.0, 2, 3, 1, 0])
    assert explainer((IMAGES, binary))["saliency"].target.tolist() == binary.tolist()
    assert_same(explainer((IMAGES, counts)), explain(model, (IMAGES, counts), "saliency", **options))


def test_a_statistic_keeps_its_plan_from_batch_to_batch_too(traces):
    model, kept = small_cnn(), Deletion(steps=2)
    batches = [(IMAGES[:2], 1), (IMAGES[2:], [0, 3, 2])]
    maps = [explain(model, images, "saliency", target=classes)["saliency"] for images, classes in batches]
    expected = [Deletion(steps=2)(own, model, images) for own, (images, _) in zip(maps, batches, strict=True)]
    traces.clear()
    assert_close([kept(own, model, images) for own, (images, _) in zip(maps, batches, strict=True)], expected)
    assert len(traces) == 1
