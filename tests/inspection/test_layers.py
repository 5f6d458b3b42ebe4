"""Finding Grad-CAM's layer in models that are not stock."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightError, explain
from probelight.methods import GradCAM
from tests.support.training import Classifier, Model, fit, gradient, small_cnn

IMAGES = torch.randn(3, 3, 8, 12, generator=torch.Generator().manual_seed(0))


def by_hand(before, after, inputs, on_grid=lambda tensor: tensor):
    activation = before(inputs).detach().requires_grad_()
    gradient = on_grid(torch.autograd.grad(after(activation)[:, 1].sum(), activation)[0])
    cam = (gradient.mean(tuple(range(2, gradient.ndim)), keepdim=True) * on_grid(activation.detach())).sum(1).relu()
    assert cam.max() > 0
    return cam


def gradcam(model, inputs=IMAGES, layer=None):
    return explain(model, inputs, GradCAM(layer), target=1)["gradcam"]


@pytest.mark.parametrize("layer", [None, "act"])
def test_a_module_called_several_times_gives_its_last_map(layer):
    def after(m, x):
        return m.head(m.act(m.hidden(x.mean((2, 3)))))

    def before(m, x):
        return m.act(m.second(m.act(m.first(x))))

    parts = {"first": nn.Conv2d(3, 5, 3, 1, 1), "second": nn.Conv2d(5, 7, 3, 2, 1), "act": nn.ReLU(inplace=True)}
    model = Model(lambda m, x: after(m, before(m, x)), **parts, hidden=nn.Linear(7, 9), head=nn.Linear(9, 2))
    model.head.weight.data.abs_(), model.hidden.weight.data.abs_()
    assert_close(
        gradcam(model, layer=layer).values, by_hand(lambda x: before(model, x), lambda x: after(model, x), IMAGES)
    )


def test_channels_last():
    def before(m, x):
        return m.mix(m.stem(x).permute(0, 2, 3, 1))

    model = Model(
        lambda m, x: m.head(before(m, x).mean((1, 2))),
        stem=nn.Conv2d(3, 4, 2, 2),
        mix=nn.Linear(4, 6),
        head=nn.Linear(6, 2),
    )
    expected = by_hand(
        lambda x: before(model, x), lambda x: model.head(x.mean((1, 2))), IMAGES, lambda x: x.permute(0, 3, 1, 2)
    )
    assert_close(gradcam(model).values, expected)


@pytest.mark.parametrize("leading", [0, 1, 3])
@pytest.mark.parametrize("batch_first", [True, False])
def test_extra_tokens_before_or_after_patches_cut_by_reshaping(leading, batch_first):
    def tokens(m, x):
        patches, extra = m.embed(nn.functional.unfold(x, 4, stride=4).mT), m.extra.expand(len(x), -1, -1)
        joined = torch.cat([extra[:, :leading], patches, extra[:, leading:]], 1)
        return joined if batch_first else joined.transpose(0, 1)

    def attend(m, x):
        return m.head(m.attention(x, x, x)[0].select(1 if batch_first else 0, 0 if leading else -1))

    def on_grid(x):
        return (x if batch_first else x.transpose(0, 1))[:, leading : leading + 6].mT.unflatten(2, (2, 3))

    parts = {"embed": nn.Linear(48, 8), "extra": nn.Parameter(torch.randn(1, 3, 8)), "norm": nn.LayerNorm(8)}
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first)
    model = Model(lambda m, x: attend(m, m.norm(tokens(m, x))), **parts, attention=attention, head=nn.Linear(8, 2))
    expected = by_hand(lambda x: model.norm(tokens(model, x)), lambda x: attend(model, x), IMAGES, on_grid)
    assert_close(gradcam(model).values, expected)


def test_a_new_head_of_zeros_does_not_change_the_layer():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
    found = gradcam(model, torch.randn(2, 3, 32, 32))
    assert found.layer == "encoder.layers.encoder_layer_1.ln_1"
    assert not found.values.any()


def test_a_layer_after_the_last_attention_is_refused():
    model = timm.create_model("vit_tiny_patch16_224", depth=1, img_size=48)
    with pytest.raises(ProbelightError, match="do not reach the score"):
        gradcam(model, torch.randn(2, 3, 48, 48), "blocks.0")


def test_a_model_that_depends_on_its_inputs_order_in_memory():
    model = Model(lambda m, x: m.head(m.conv(x).view(len(x), -1)), conv=nn.Conv2d(3, 2, 3), head=nn.Linear(120, 2))
    assert_close(explain(model, IMAGES, target=1)["saliency"].values, gradient(model, IMAGES, 1))


def test_one_branch_of_several_is_passed_over():
    def run(m, x):
        x = m.stem(x)
        return m.head(torch.cat([m.left(x), m.right(x)], 1).mean((2, 3)))

    model = Model(run, stem=nn.Conv2d(3, 4, 3), left=nn.Conv2d(4, 2, 1), right=nn.Conv2d(4, 2, 1), head=nn.Linear(4, 2))
    assert gradcam(model).layer == "stem"


@pytest.mark.parametrize("freeze", [torch.no_grad(), torch.inference_mode(), lambda f: lambda x: f(x).detach()])
@pytest.mark.parametrize("methods", [["gradcam"], ["gradcam", "saliency", "shap"]])
def test_a_backbone_run_without_gradients(freeze, methods):
    net = small_cnn().requires_grad_(False)
    model = Model(lambda m, x: m.net[5:](freeze(m.net[:5].forward)(x).clone()), net=net)
    expected = explain(net, IMAGES, methods, target=3)
    for name, found in explain(model, IMAGES, methods, target=3).items():
        assert found.heatmap.max() > 0
        assert_close(found.values, expected[name].values)


def test_layers_by_object_and_through_a_compiled_wrapper():
    net = small_cnn()
    compiled = nn.Sequential(torch.compile(net, backend="eager"))
    for layer in (net[2], "0.2", "0._orig_mod.2"):
        assert gradcam(compiled, layer=layer).layer == "0.2"


def test_gradcam_on_an_mlp_is_left_out_by_default_and_refused_by_name(caplog):
    model, monitor = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(360, 4))), ExplanationMonitor()
    fit(monitor, model=model, max_epochs=2)
    assert list(monitor.latest) == ["saliency", "shap"]
    assert caplog.text.count("gradcam is left out") == 1
    with pytest.raises(ProbelightError, match="gradcam cannot explain this model"):
        fit(ExplanationMonitor(["gradcam"]), model=model)
    assert model.trainer.global_step == 0


@pytest.mark.parametrize("classes", [1, 3, 6, 9])
@pytest.mark.parametrize("after", [nn.Identity(), nn.Softmax(1), nn.Upsample(scale_factor=2)], ids=str)
def test_a_fully_convolutional_net_is_explained_before_its_logits(classes, after):
    body = nn.Sequential(nn.Conv2d(3, 6, 3, 1, 1), nn.LeakyReLU(), nn.Conv2d(6, 6, 3, 1, 1), nn.LeakyReLU())
    net = Model(lambda m, x: m.last(m.body(x)), body=body, last=nn.Sequential(nn.Conv2d(6, classes, 1)))
    model = nn.Sequential(net, nn.Identity() if classes == 1 else after)
    found = explain(model, IMAGES, "gradcam", target=lambda output, _: output[:, 0].sum((1, 2)))["gradcam"]
    assert found.layer == "0.body"
    activation = body(IMAGES)
    (slope,) = torch.autograd.grad(model[1](net.last(activation))[:, 0].sum(), activation)
    assert_close(found.values, (slope.mean((2, 3), keepdim=True) * activation).sum(1).relu().detach())


@pytest.mark.parametrize("classes", [21, 2048])
def test_torchvisions_fcn_in_a_wrapper_is_explained_at_its_backbone(classes):
    fcn = torchvision.models.segmentation.fcn_resnet50(weights_backbone=None, num_classes=classes)
    model = Model(lambda m, x: m.net(x)["out"], net=fcn)
    assert gradcam(model, torch.randn(1, 3, 24, 32)).layer == "net.backbone"


def test_a_dense_model_with_nothing_but_logits_gets_no_gradcam():
    assert list(explain(nn.Sequential(nn.Conv2d(3, 4, 1)), IMAGES, target=1)) == ["saliency", "shap"]


def test_where_every_layer_is_one_of_several_branches_the_main_one_is_taken():
    def run(m, x):
        features = m.trunk(x)
        return m.head(torch.cat([m.left(features), m.right(features), x], 1).mean((2, 3)))

    trunk = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    model = Model(run, trunk=trunk, left=nn.Conv2d(4, 2, 1), right=nn.Conv2d(4, 2, 1), head=nn.Linear(7, 2))
    assert gradcam(model).layer == "trunk"
