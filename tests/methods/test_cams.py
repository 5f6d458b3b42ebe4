import pytest
import pytorch_grad_cam as reference
import torch
from hypothesis import given
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import ProbelightError, explain
from probelight.methods import AblationCAM, EigenCAM, GradCAM, HiResCAM, LayerCAM, ScoreCAM
from probelight.methods.registry import BY_NAME
from tests.methods.test_defaults import flops
from tests.support.networks import RELUS, networks, separate_relus
from tests.support.training import Model, small_cnn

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
        def get_cam_weights(self, inputs, layer, targets, activations, gradients):
            if kind is not reference.GradCAMPlusPlus:
                return super().get_cam_weights(inputs, layer, targets, activations, gradients)
            # This rescaling leaves the paper's weights as they are, and makes the library's epsilon negligible.
            return super().get_cam_weights(inputs, layer, targets, activations / 1e6, gradients * 1e6) / 1e6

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


def ablationcam_by_definition(model, layer):
    seen, dropped = [], []

    def ablate(_, __, output):
        seen.append(output.clone())
        return output.index_fill(1, torch.tensor(dropped, dtype=torch.long), 0)

    with layer.register_forward_hook(ablate), torch.no_grad():
        whole, total = model(IMAGES.double())[:, 1], 0
        for channel in range(seen[0].shape[1]):
            dropped[:] = [channel]
            total += ((whole - model(IMAGES.double())[:, 1]) / whole.abs())[:, None, None] * seen[0][:, channel]
    return total.relu()


def skip_edited_in_place(m, x):
    skip = m.stem(x)
    skip += m.layer(skip)
    return m.head(skip)


def skip_through_a_list(m, x):
    return m.head(m.layer(m.stem(x)) + m.stem.kept.pop())


def activation_whose_result_is_dropped(m, x):
    x = m.stem(x)
    m.relu(x)
    return m.head(m.layer(x) + x)


def stem_shared_with_another_input(m, x):
    return m.head(m.layer(m.stem(x) - m.stem(IMAGES[:1].double())))


def stem_run_in_parts(m, x):
    return m.head(m.layer(torch.cat([m.stem(part) for part in x.split(4)])))


@pytest.mark.parametrize(
    "run",
    [
        skip_edited_in_place,
        skip_through_a_list,
        activation_whose_result_is_dropped,
        stem_shared_with_another_input,
        stem_run_in_parts,
    ],
)
def test_ablationcam_is_right_however_earlier_layers_reach_later_ones(run):
    head = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 2))
    stem = nn.Sequential(nn.Conv2d(3, 7, 3), nn.SiLU())
    model = Model(run, stem=stem, relu=nn.ReLU(inplace=True), layer=nn.Conv2d(7, 7, 1), head=head).double()
    stem.kept = []
    stem[0].register_forward_hook(lambda _, __, output: stem.kept.append(output))
    expected = ablationcam_by_definition(model, model.layer)
    stem.kept.clear()
    assert expected.max() > 0
    for chunk_size in (2, 6, 64):
        found = explain(model, IMAGES.double(), AblationCAM("layer"), target=1, chunk_size=chunk_size)
        assert_close(found["ablationcam"].values, expected)


def test_ablationcam_runs_the_layers_before_its_own_only_a_few_times():
    gate = Model(lambda m, x: x * m.excite(x).sigmoid(), excite=nn.Conv2d(64, 64, 1))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2), nn.Softmax(1)]
    model = nn.Sequential(nn.Conv2d(3, 64, 3), gate, nn.Conv2d(64, 64, 3), *head).double()
    method, found = AblationCAM("2"), {}
    cost = flops(lambda: found.update(explain(model, IMAGES.double(), method, target=1, chunk_size=3)))
    assert cost < 5 * flops(lambda: model(IMAGES.double()))
    assert_close(found["ablationcam"].values, ablationcam_by_definition(model[:-1], model[2]))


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


def test_gradcampp_keeps_its_shape_when_gradients_are_small():
    """For small gradients the paper's alpha tends to one half."""
    model, images = separate_relus(), IMAGES.double()
    activation = model[:5](images)
    (gradient,) = torch.autograd.grad(model[5:](activation)[:, 1].sum(), activation)
    expected = (gradient.relu().sum((2, 3), keepdim=True) / 2 * activation).sum(1).detach()
    for scale in (1e-6, 1e-12):
        found = explain(model, images, BY_NAME["gradcampp"]("4"), target=lambda y, _, scale=scale: scale * y[:, 1])
        assert_close(found["gradcampp"].values / scale, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", [*ONE_PASS[2:], "scorecam", "ablationcam"])
def test_no_map_depends_on_the_units_of_its_layer(name):
    def scaled(scale):
        layer = Model(lambda _, x: x * scale)
        model = Model(lambda m, x: m.net[5:](m.layer(m.net[:5](x)) / scale), net=net, layer=layer)
        values = explain(model, IMAGES.double(), BY_NAME[name]("layer"), target=1)[name].values
        return values / values.max()

    net = small_cnn().double().eval()
    net[8].weight.data.abs_()
    assert_close(scaled(2.0**-40), scaled(1))
    assert_close(scaled(2.0**20), scaled(1))


FOLDS = {  # from (batch, tiles, ...) to one batch, and back
    "by sample": (lambda x: x.flatten(0, 1), lambda y: y.unflatten(0, (-1, 4))),
    "by tile": (lambda x: x.transpose(0, 1).flatten(0, 1), lambda y: y.unflatten(0, (4, -1)).transpose(0, 1)),
    "by concatenation": (lambda x: torch.cat(x.unbind(1)), lambda y: torch.stack(y.chunk(4), 1)),
}
TILE_WEIGHTS = torch.tensor([1.0, -2, 0, 0.5], dtype=torch.float64)


def tiled(fold):
    there, back = FOLDS[fold]
    net, tiles = small_cnn().double().eval(), torch.randn(3, 4, 3, 8, 10).double()
    return Model(lambda m, x: (back(m.net(there(x))) * TILE_WEIGHTS[:, None]).sum(1), net=net), tiles


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("name", [*ONE_PASS[2:], "ablationcam", "guided_gradcam"])
def test_each_tile_in_the_batch_gets_the_map_that_it_would_get_alone(name, fold):
    model, tiles = tiled(fold)
    found = explain(model, tiles, BY_NAME[name]("net.4"), target=1, chunk_size=7)[name]
    assert found.heatmap.max() > 0
    for tile, weight in enumerate(TILE_WEIGHTS):
        alone = Model(lambda m, x, weight=weight: weight * m.net(x), net=model.net)
        expected = explain(alone, tiles[:, tile], BY_NAME[name]("net.4"), target=1)[name].heatmap
        if name == "ablationcam":  # its weights are relative to the whole score
            expected = expected * (alone(tiles[:, tile]) / model(tiles))[:, 1, None, None].abs().detach()
        assert_close(found.heatmap[:, tile], expected)


@torch.no_grad()
def test_scorecam_masks_each_tile_with_its_own_channels():
    model, tiles = tiled("by sample")
    activation = model.net[:5](tiles.flatten(0, 1))
    masks = F.interpolate(activation, (8, 10), mode="bilinear", align_corners=True)
    masks = masks - masks.amin((2, 3), keepdim=True)
    masks = (masks / masks.amax((2, 3), keepdim=True)).nan_to_num(0).unflatten(0, (3, 4))
    scores = torch.zeros(masks.shape[:3]).double()
    for tile in range(4):
        for channel in range(masks.shape[2]):
            masked = torch.zeros_like(tiles)
            masked[:, tile] = tiles[:, tile] * masks[:, tile, channel, None]
            scores[:, tile, channel] = model(masked)[:, 1]
    weights = scores.flatten(1).softmax(1).view(12, -1, 1, 1)
    with torch.enable_grad():
        found = explain(model, tiles, ScoreCAM("net.4"), target=1, chunk_size=7)["scorecam"]
    assert_close(found.values.flatten(0, 1), (weights * activation).sum(1).relu())
