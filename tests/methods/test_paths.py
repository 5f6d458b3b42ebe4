import captum.attr
import torch
from hypothesis import given
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import explain
from probelight.methods import IntegratedGradients, SmoothGrad
from tests.methods.test_defaults import Function
from tests.support.networks import networks, separate_relus


def test_integrated_gradients_and_input_x_gradient_match_captum():
    model, images = separate_relus(), torch.randn(3, 3, 10, 12).double().requires_grad_()
    baselines = torch.randn(2, 3, 10, 12).double()
    maps = explain(model, images, [IntegratedGradients(20, baselines), "input_x_gradient"], target=1, chunk_size=7)
    each = [captum.attr.IntegratedGradients(model).attribute(images, one[None], 1, n_steps=20) for one in baselines]
    assert_close(maps["integrated_gradients"].values, sum(each) / 2, atol=1e-7, rtol=1e-5)
    assert_close(maps["input_x_gradient"].values, captum.attr.InputXGradient(model).attribute(images, 1))
    assert_close(maps["input_x_gradient"].heatmap, maps["input_x_gradient"].values.sum(1).abs())


@given(networks(["residual", "concatenate", "batch norm", "gate", "attention"], [torch.tanh, F.gelu, F.softplus]))
def test_integrated_gradients_are_complete_and_ignore_what_has_not_changed(generated):
    model, inputs = generated
    baseline = torch.randn_like(inputs[:1])
    inputs[:, 0] = baseline[:, 0]
    values = explain(model, inputs, IntegratedGradients(64, baseline), target=0)["integrated_gradients"].values
    assert_close(values.sum((1, 2, 3)), (model(inputs) - model(baseline))[:, 0].detach(), atol=1e-6, rtol=1e-4)
    assert not values[:, 0].any()


def test_smoothgrad_converges_to_the_gradient_of_the_smoothed_function():
    x = torch.tensor([[-1.0, 0.5, 3], [0, 1, 2]])
    deviation = 0.2 * torch.tensor([[4.0], [2]])
    found = explain(Function(lambda x: x.sin().sum(1)), x, SmoothGrad(4000, noise=0.2))["smoothgrad"]
    expected = x.cos() * torch.exp(-(deviation**2) / 2)
    assert_close(found.values, expected, atol=0.025, rtol=0)
    assert 0.3 < found.sampling_error.mean() / ((found.values - expected).norm(dim=1) / expected.norm(dim=1)).mean() < 3
