"""GradientSHAP between a layer's activations, against integrals worked out on a model that is cut by hand."""

import pytest
import timm
import torch
from captum.attr import LayerIntegratedGradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightError, explain
from probelight.methods import GradientSHAP
from tests.support.training import Classifier, Images, Model, loader, validate

GENERATOR = torch.Generator().manual_seed(0)
IMAGES, BASELINES = torch.randn(5, 3, 72, 96, generator=GENERATOR).split([3, 2])
CLASSES = torch.tensor([0, 1, 2])


def front():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh())


def back():
    return nn.Sequential(nn.Conv2d(4, 5, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 4))


def integrated(tail, ends, starts, classes=CLASSES, steps=200):
    """The mean over `starts` of the integrated gradients of `tail`, by the midpoint rule."""
    total = torch.zeros_like(ends)
    for start in starts:
        for fraction in (torch.arange(steps) + 0.5) / steps:
            point = (start + fraction * (ends - start)).detach().requires_grad_()
            total += torch.autograd.grad(tail(point)[range(len(ends)), classes].sum(), point)[0] * (ends - start)
    return total.detach() / steps / len(starts)


def shap(model, inputs=IMAGES, samples=200, baselines=BASELINES, layer="auto", **options):
    return explain(model, inputs, GradientSHAP(samples, baselines, layer=layer), target=CLASSES, **options)["shap"]


def assert_spread_from(found, cells):
    expected = F.interpolate(cells[:, None], IMAGES.shape[2:]) * cells[0].numel() / IMAGES[0].numel()
    assert found.values.shape == IMAGES.shape
    assert (found.values - expected).norm() < 0.01 * expected.expand_as(IMAGES).norm()


def test_it_is_captums_layer_integrated_gradients_spread_over_the_pixels():
    model = nn.Sequential(front(), back())
    each = [LayerIntegratedGradients(model, model[0]).attribute(IMAGES, one[None], CLASSES) for one in BASELINES]
    found = shap(model, layer="0")
    assert found.layer == "0"
    assert_spread_from(found, torch.stack(each).mean(0).sum(1).float())


@pytest.mark.parametrize("size", [(72, 96), (75, 67)], ids=["whole cells", "cells that split pixels"])
def test_values_sum_to_the_change_in_the_score(size):
    model, images, baselines = nn.Sequential(front(), back()), *(F.interpolate(x, size) for x in (IMAGES, BASELINES))
    change = (model(images) - model(baselines).mean(0))[range(3), CLASSES]
    found = shap(model, images, baselines=baselines)
    assert found.layer is not None
    assert_close(found.values.sum((1, 2, 3)), change, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_class_tokens_part_is_spread_over_the_whole_image(batch_first):
    def tokens(model, images):
        patches = model.patches(images).flatten(2).mT
        joined = torch.cat([torch.ones_like(patches[:, :1]), patches], 1)
        return model.first(joined if batch_first else joined.transpose(0, 1))

    def tail(model, hidden):
        return model.head(model.last(hidden).select(int(batch_first), 0))

    blocks = {name: nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=batch_first) for name in ("first", "last")}
    model = Model(lambda m, x: tail(m, tokens(m, x)), patches=nn.Conv2d(3, 8, 24, 24), head=nn.Linear(8, 4), **blocks)
    by_sample = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    ends, starts = (by_sample(tokens(model, x)).detach() for x in (IMAGES, BASELINES))
    each = integrated(lambda x: tail(model, by_sample(x)), ends, starts).sum(2)
    assert each[:, 0].abs().mean() > each[:, 1:].abs().mean()
    assert_spread_from(shap(model, layer="first"), each[:, 1:].view(3, 3, 4) + each[:, :1, None] / 12)


def test_an_input_that_joins_before_the_layer_gives_each_sample_its_own_baselines():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.mix, self.back = front(), nn.Tanh(), back()

        def hidden(self, images, gain):
            return self.mix(self.front(images) * gain[..., None, None])

        def forward(self, images, gain):
            return self.back(self.hidden(images, gain))

    model, gains = Conditioned(), torch.tensor([[0.5], [-2.0], [3.0]])
    each = [
        integrated(model.back, model.hidden(image, gain), model.hidden(BASELINES, gain), target)
        for image, gain, target in zip(IMAGES.split(1), gains.split(1), CLASSES, strict=True)
    ]
    assert_spread_from(shap(model, (IMAGES, gains), layer="mix"), torch.cat(each).sum(1))


@pytest.mark.parametrize("between", [lambda x: x, torch.relu_], ids=["plain", "written to in place"])
def test_the_part_before_the_layer_runs_once_for_each_sample_and_baseline(between):
    seen, first = [], nn.Conv2d(3, 3, 1)
    first.register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    parts = {"stem": nn.Sequential(first), "front": front(), "back": back()}
    model = Model(lambda m, x: m.back(m.front(between(m.stem(x)))), **parts)
    counts = []
    for samples, baselines in ((200, BASELINES), (2, BASELINES), (2, BASELINES[:1])):
        seen.clear()
        found = shap(model, samples=samples, baselines=baselines, layer="front")
        counts.append(sum(seen))
        if samples == 200:
            ends, starts = (model.front(between(model.stem(x))) for x in (IMAGES, BASELINES))
            assert_spread_from(found, integrated(model.back, ends, starts).sum(1))
    assert counts[0] == counts[1] == counts[2] + 1


def test_a_module_with_side_effects_is_not_skipped():
    class Noting(nn.Conv2d):
        def forward(self, x):
            self.size = len(x)
            return super().forward(x)

    parts = {"stem": Noting(3, 3, 1), "front": front(), "back": back()}
    model = Model(lambda m, x: m.back(m.front(m.stem(x))).view(m.stem.size, 4), **parts)
    ends, starts = (model.front(model.stem(x)) for x in (IMAGES, BASELINES))
    assert_spread_from(shap(model, layer="front"), integrated(model.back, ends, starts).sum(1))


def test_a_way_around_the_layer_that_has_no_gradient_is_noticed():
    model = Model(lambda m, x: m.back(m.front(x)) * x.detach()[:, 0, 0, :1], front=front(), back=back())
    found = shap(model, samples=4)
    assert found.layer is None
    assert torch.equal(found.values, shap(model, samples=4, layer="input").values)
    with pytest.raises(ProbelightError, match=r'front alone do not give the score.*`layer="input"`'):
        shap(model, layer="front")


def test_a_layer_that_a_skip_connection_gets_around_is_refused():
    with pytest.raises(ProbelightError, match=r"around layer2\.1\.conv1.*'layer2\.0' or 'layer2' or 'input'"):
        shap(timm.create_model("resnet18"), layer="layer2.1.conv1")


def test_a_mistyped_layer_gets_its_near_matches():
    with pytest.raises(ProbelightError, match="Did you mean 'front'"):
        shap(Model(lambda m, x: m.back(m.front(x)), front=front(), back=back()), layer="fornt")


@pytest.mark.parametrize(
    ("name", "side", "layer"),
    [
        ("resnet18", 224, "layer3.0"),
        ("resnet18", 96, "layer2.0"),
        ("resnet18", 64, None),
        ("vit_tiny_patch16_224", 224, "blocks.8"),
    ],
)
def test_the_default_layer(name, side, layer):
    assert explain(timm.create_model(name), torch.rand(1, 3, side, side), GradientSHAP(1))["shap"].layer == layer


def test_a_u_net_is_not_cut_in_its_decoder():
    def u_net(model, x):
        skip = model.first(x)
        return model.head(model.last(skip + F.interpolate(model.deep(skip), scale_factor=2)))

    parts = {"first": nn.Conv2d(3, 4, 1), "deep": nn.Conv2d(4, 4, 2, 2), "last": nn.Conv2d(4, 4, 3, padding=1)}
    assert shap(Model(u_net, head=nn.Conv2d(4, 3, 3, padding=1), **parts), samples=2).layer == "first"


def test_frames_that_are_folded_into_the_batch_keep_their_places():
    def by_frame(model, clips):
        return model.back(model.front(clips.transpose(1, 2).flatten(0, 1))).view(len(clips), 2, 4)[:, 1]

    model = Model(by_frame, front=front(), back=back())
    clips, starts = (torch.stack([x.flip(0), x], 2) for x in (IMAGES, BASELINES))
    found = shap(model, clips, baselines=starts, layer="front")
    assert not found.values[:, :, 0].any()
    assert_spread_from(
        found.apply(lambda x: x[:, :, 1] if x.ndim == 5 else x),
        integrated(model.back, model.front(IMAGES), model.front(BASELINES)).sum(1),
    )


def test_a_callback_compares_with_the_activations_of_its_background_whatever_the_chunks():
    module, data = Classifier(nn.Sequential(front(), back())), Images(4, IMAGES.shape[1:])
    maps = [
        validate(ExplanationMonitor(GradientSHAP(200, layer="net.0"), 3, chunk_size=size), module, loader(data))["shap"]
        for size in (7, None)
    ]
    assert_close(maps[0].values, maps[1].values)
    (outside,) = set(range(4)) - set(maps[0].index.tolist())
    ends, starts = (module.net[0](data.images[rows]) for rows in (maps[0].index, [outside]))
    assert maps[0].layer == "net.0"
    assert_spread_from(maps[0], integrated(module.net[1], ends, starts, maps[0].label).sum(1))
