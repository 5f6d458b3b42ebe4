import pytest
import pytorch_grad_cam as reference
import torch
from hypothesis import given
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn
from torch.testing import assert_close

from probelight import ProbelightError, explain
from probelight.methods import AblationCAM, EigenCAM, GradCAM, HiResCAM, LayerCAM
from probelight.methods.registry import BY_NAME
from tests.methods.test_defaults import flops
from tests.support.networks import RELUS, networks, separate_relus
from tests.support.training import small_cnn

IMAGES = torch.randn(3, 3, 14, 18, generator=torch.Generator().manual_seed(1))
ONE_PASS = [
    "saliency",
    "input_x_gradient",
    "cam",
    "gradcam",
    "gradcampp",
    "xgradcam",
    "hirescam",
    "layercam",
    "eigencam",
]


def raw_reference(kind, model, layer):
    """The library's map before its ReLU, resizing and scaling."""
    raw = []

    class Spy(kind):
        def get_cam_image(self, *args, **kwargs):
            raw.append(super().get_cam_image(*args, **kwargs))
            return raw[-1]

    with Spy(model, [layer]) as cam:
        cam(IMAGES, [ClassifierOutputTarget(1)] * len(IMAGES))
    return torch.tensor(raw[0]).float()


@pytest.mark.parametrize(
    "name", ["GradCAM", "GradCAMPlusPlus", "XGradCAM", "HiResCAM", "LayerCAM", "ScoreCAM", "AblationCAM"]
)
def test_matches_pytorch_grad_cam(name):
    model = separate_relus().float()
    model[-1].weight.data.abs_()
    model[-1].bias.data.fill_(1)
    kind = next(kind for kind in BY_NAME.values() if kind.__name__ == name)
    (found,) = explain(model, IMAGES, kind("4"), target=1, chunk_size=7).values()
    expected = raw_reference(getattr(reference, name), model, model[4]).relu()
    assert expected.max() > 0
    assert_close(found.values, expected, rtol=1e-3, atol=1e-4 * float(expected.max()))


@pytest.mark.parametrize("channels", [8, 64])
def test_eigencam_matches_up_to_a_sign_that_follows_the_activation(channels):
    model = nn.Sequential(
        nn.Conv2d(3, channels, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 2)
    )
    expected, total = raw_reference(reference.EigenCAM, model, model[1]), model[:2](IMAGES).sum(1)
    sign = (expected * total).sum((1, 2), keepdim=True).sign().detach()
    assert_close(explain(model, IMAGES, EigenCAM())["eigencam"].values, (expected * sign).relu(), atol=1e-3, rtol=1e-3)


def test_cam_uses_the_classifiers_weights_and_refuses_other_heads():
    model = small_cnn().eval()
    expected = torch.einsum("c,bchw->bhw", model[8].weight[2], model[:5](IMAGES)).relu().detach()
    assert_close(explain(model, IMAGES, "cam", target=2)["cam"].values, expected)
    with pytest.raises(ProbelightError, match=r"finds Relu, weights that differ by position.*gradcam"):
        explain(separate_relus().float(), IMAGES, "cam")


def test_a_negative_score_does_not_turn_ablationcam_over():
    model, maps = small_cnn(), []
    for bias in (10, -10):
        model[8].bias.data.fill_(bias)
        found = explain(model, IMAGES, AblationCAM(), target=2)["ablationcam"].values
        maps.append(found / found.max())
    assert_close(maps[0], maps[1], atol=0.02, rtol=0)


@given(networks(["residual", "concatenate", "batch norm"], RELUS))
def test_under_average_pooling_the_cams_coincide(generated):
    model, inputs = generated
    maps = explain(model, inputs, ["cam", "gradcam", "hirescam"])
    assert_close(maps["gradcam"].values, maps["hirescam"].values)
    assert_close(maps["gradcam"].values * 30, maps["cam"].values)


def test_all_one_pass_methods_and_several_layers_cost_one_pass():
    model, images = small_cnn().eval(), torch.randn(64, 3, 12, 10)
    layers = [GradCAM("0", name="first"), LayerCAM("1", name="second"), HiResCAM("2", name="third")]
    passes = []
    model.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    together = explain(model, images, ONE_PASS + layers)
    assert passes == [2, 64]
    assert flops(lambda: explain(model, images, ONE_PASS[:-1] + layers)) < 2.1 * flops(lambda: model(images))
    for method in layers:
        assert_close(together[method.name].values, explain(model, images, method)[method.name].values)
