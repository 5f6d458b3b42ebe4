"""Grad-CAM, saliency and SHAP against independent references, and what they cost."""

import captum.attr
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from probelight import explain
from probelight.methods import GradCAM, GradientSHAP, IntegratedGradients
from tests.support.photos import ESPRESSO, TABBY, normalised, photo_crops
from tests.support.training import small_cnn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)[:, None]


def test_gradcam_and_saliency_match_captum_on_pretrained_resnet18():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).double()
    images, classes = normalised(photo_crops(2)[0]).double(), torch.tensor([TABBY, ESPRESSO])
    maps = explain(model, images, ["gradcam", "saliency"], target=classes)

    model.eval()
    images.requires_grad_()
    cam = captum.attr.LayerGradCam(model, model.layer4).attribute(images, classes, relu_attributions=True)
    saliency = captum.attr.Saliency(model).attribute(images, classes, abs=False)
    assert maps["gradcam"].layer == "layer4"
    assert cam.max() > 0.01
    assert_close(maps["gradcam"].values, cam[:, 0], rtol=1e-8, atol=1e-10)
    assert_close(maps["saliency"].values, saliency, rtol=1e-8, atol=1e-10)
    assert_close(maps["saliency"].heatmap, saliency.abs().amax(1))


def test_gradcam_sees_a_layer_as_it_was_before_an_in_place_relu():
    model, images = small_cnn().double().eval(), torch.randn(3, 3, 12, 10).double()
    maps = explain(model, images, GradCAM("1"), target=2)["gradcam"]
    model[2].inplace = False
    expected = captum.attr.LayerGradCam(model, model[1]).attribute(images, 2, relu_attributions=True)
    assert_close(maps.values, expected[:, 0])


@pytest.mark.parametrize("samples", [5, 7, 32])
def test_shap_is_exact_on_a_linear_model(samples):
    model, x, baselines = nn.Linear(6, 3).double(), torch.randn(4, 6).double(), torch.randn(5, 6).double()
    maps = explain(model, x, GradientSHAP(samples, baselines), target=1)["shap"]
    assert_close(maps.values, model.weight[1].detach() * (x - baselines.mean(0)))
    assert maps.completeness_error.max() < 1e-12


def test_shap_converges_to_the_shapley_values_of_a_product():
    model = Function(lambda x: x[:, 0] * x[:, 1] + x[:, 2].sin())
    x, baselines = torch.randn(8, 1, 3).double(), torch.randn(4, 3).double()
    change, middle = x - baselines, (x + baselines) / 2
    exact = torch.stack(
        [change[..., 0] * middle[..., 1], change[..., 1] * middle[..., 0], x[..., 2].sin() - baselines[:, 2].sin()], -1
    ).mean(1)
    errors = [
        float((explain(model, x[:, 0], GradientSHAP(samples, baselines))["shap"].values - exact).norm() / exact.norm())
        for samples in (16, 128, 1024)
    ]
    assert errors[0] > 5 * errors[1] > 25 * errors[2]
    assert errors[2] < 3e-3


@pytest.mark.parametrize("samples", [16, 64])
def test_shap_estimates_its_own_error_within_a_factor_of_two(samples):
    model, (images, _) = small_cnn(), photo_crops(12, size=16)
    images = normalised(images)
    converged = explain(model, images[:4], GradientSHAP(4096, images[4:]), target=0)["shap"].values.flatten(1)
    maps = explain(model, images[:4], GradientSHAP(samples, images[4:]), target=0)["shap"]
    true_error = (maps.values.flatten(1) - converged).norm(dim=1) / converged.norm(dim=1)
    assert 0.5 < maps.sampling_error.mean() / true_error.mean() < 2


@pytest.mark.parametrize(("samples", "count"), [(1, 1), (3, 1), (4, 4), (6, 4), (11, 4), (2, 5)])
@pytest.mark.parametrize("order", [1, -1])
def test_shap_is_unbiased_over_seeds_for_any_budget_and_order(samples, count, order):
    """For a sum of functions of one column each, a column's value is the change in its function."""
    model, x = Function(lambda x: (2 * x).sin().sum(1)), torch.tensor([[2.0, -1], [0.5, 3]]).double()
    baselines = torch.tensor([[-3.0, 1], [-1, -2], [0, 4], [1, 0], [4, 2]][:count][::order]).double()
    exact = (2 * x).sin() - (2 * baselines).sin().mean(0)
    runs = torch.stack([explain(model, x, GradientSHAP(samples, baselines), seed=s)["shap"].values for s in range(300)])
    standard_error = runs.std(0) / len(runs) ** 0.5
    assert (standard_error > 0).all()
    assert ((runs.mean(0) - exact).abs() < 4 * standard_error).all()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize(("samples", "count"), [(32, 1), (256, 1), (32, 16), (24, 16), (128, 16), (8, 16)])
def test_shaps_error_estimate_is_honest_over_seeds(samples, count, activation):
    model = nn.Sequential(nn.Linear(20, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 2))
    x, baselines = 3 * torch.randn(4, 20), 3 * torch.randn(count, 20)
    exact = explain(model, x, IntegratedGradients(2048 // count, baselines), target=0)["integrated_gradients"].values
    runs = [explain(model, x, GradientSHAP(samples, baselines), target=0, seed=seed)["shap"] for seed in range(16)]
    true = torch.stack([(run.values - exact).norm(dim=1) / exact.norm(dim=1) for run in runs])
    # Two draws on a path cannot tell a smooth change from noise, and the estimate then assumes noise.
    most = 4 if count < samples <= 2 * count else 2
    assert 0.5 < torch.stack([run.sampling_error for run in runs]).mean() / true.mean() < most


def test_completeness_error_is_the_relative_gap_to_the_change_in_score():
    model, images, baselines = small_cnn().double().eval(), torch.randn(3, 3, 8, 8).double(), torch.randn(2, 3, 8, 8)
    maps = explain(model, images, GradientSHAP(4, baselines), target=[0, 1, 2])["shap"]
    change = (model(images) - model(baselines.double()).mean(0)).diagonal().detach()
    assert_close(maps.completeness_error, (maps.values.sum((1, 2, 3)) / change - 1).abs())


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_saliency_and_gradcam_share_one_pass_without_weight_gradients():
    model, images = small_cnn(), torch.randn(64, 3, 12, 10)
    forward = flops(lambda: model(images))
    # A backward pass to the input costs one forward pass, and weight gradients would cost another.
    assert flops(lambda: explain(model, images, ["saliency", "gradcam"])) < 2.1 * forward
    assert flops(lambda: explain(model, images, ["gradcam"])) < 1.1 * forward
    assert all(weight.grad is None for weight in model.parameters())


def test_shaps_error_does_not_depend_on_the_chunks():
    model, images, baselines = small_cnn().double(), torch.randn(3, 3, 8, 8).double(), torch.randn(3, 3, 8, 8)
    whole, *cut = (explain(model, images, GradientSHAP(14, baselines), chunk_size=n)["shap"] for n in (64, 1, 7))
    for found in cut:
        assert_close((found.values, found.sampling_error), (whole.values, whole.sampling_error))


def test_shap_streams_in_chunks():
    model, sizes = small_cnn(), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    explain(model, torch.randn(3, 3, 8, 8), GradientSHAP(50), chunk_size=8)
    assert max(sizes) <= 8
    assert 150 <= sum(sizes) <= 150 + 3 + 2 + 1  # with the samples themselves, the trace and the baseline
