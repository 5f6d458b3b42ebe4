"""DeepLIFT, LRP and the guided methods."""

import captum.attr
import pytest
import timm
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from zennit import rules as zennit_rules
from zennit.attribution import Gradient
from zennit.canonizers import SequentialMergeBatchNorm
from zennit.composites import LayerMapComposite

from probelight import ProbelightError, explain
from probelight.methods import LRP, DeepLIFT, DeepSHAP
from tests.methods.test_defaults import flops
from tests.support.architectures import ready
from tests.support.networks import PLAIN_BLOCKS, RELUS, networks, separate_relus
from tests.support.photos import normalised, photo_crops
from tests.support.training import Model, small_cnn

IMAGES = torch.randn(3, 3, 10, 12, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
RULE_METHODS = ["deeplift", "lrp", "guided_backprop", "deconvnet"]


def values_of(model, method, inputs=IMAGES, **options):
    (found,) = explain(model, inputs, method, target=1, **options).values()
    return found.values


def without_max_pool():
    """Through a max pool, Captum's DeepLIFT values do not sum up."""
    model = separate_relus()
    model[2], model[4] = nn.AvgPool2d(2), nn.Tanh()
    return model


def test_deeplift_and_deep_shap_match_captum():
    model, baselines = without_max_pool(), torch.randn(4, 3, 10, 12).double()
    expected = captum.attr.DeepLift(model).attribute(IMAGES, baselines[:1], 1).detach()
    assert_close(values_of(model, DeepLIFT(baselines[:1])), expected)
    expected = captum.attr.DeepLiftShap(model).attribute(IMAGES, baselines, 1).detach()
    assert_close(values_of(model, DeepSHAP(baselines), chunk_size=7), expected)


def test_a_maximum_credits_the_winner_that_explains_its_change():
    model, baseline = nn.Sequential(nn.MaxPool1d(3), nn.Flatten()), torch.tensor([[[2.0, 0, 1]]])
    values = explain(model, torch.tensor([[[0.0, 5, 1]], [[0, 1.5, 1]]]), DeepLIFT(baseline), kind="signal")[
        "deeplift"
    ].values
    assert values.tolist() == [[[0, 3, 0]], [[-0.5, 0, 0]]]


@settings(max_examples=150)
@given(networks(), st.booleans())
def test_deeplift_is_complete(generated, zeros):
    model, inputs = generated
    baseline = torch.randn_like(inputs[:1]) * (not zeros)
    values = values_of(model, DeepLIFT(baseline), inputs)
    assert_close(values.sum((1, 2, 3)), (model(inputs) - model(baseline))[:, 1].detach(), atol=1e-9, rtol=1e-7)


@given(networks())
def test_near_its_baseline_deeplift_is_the_gradient(generated):
    model, inputs = generated
    step = 1e-7 * torch.randn_like(inputs[:1])
    expected = values_of(model, "saliency", inputs[:1])
    assert_close(values_of(model, DeepLIFT(inputs[:1] - step), inputs[:1]) / step, expected, atol=1e-5, rtol=1e-3)


class Shifted(nn.Sequential):
    def forward(self, x, shift):
        return super().forward(x + shift)


@pytest.mark.parametrize("copies", [1, 2])
def test_deeplift_keeps_each_samples_class_and_other_input_across_chunks(copies):
    model = Shifted(*without_max_pool())
    shifts, baseline, classes = IMAGES.flip(0) / 2, IMAGES[:1].flip(3), torch.tensor([1, 0, 2])
    method = DeepLIFT(baseline.expand(copies, -1, -1, -1))
    found = explain(model, (IMAGES, shifts), method, input=0, target=classes, chunk_size=2)["deeplift"]
    assert_close(found.values, captum.attr.DeepLift(model).attribute(IMAGES, baseline, classes, shifts).detach())


def test_deeplift_gives_a_products_shapley_values():
    model, x, baseline = Model(lambda m, x: x[:, :2] * x[:, 2:]), torch.randn(3, 4), torch.randn(1, 4)
    expected = (x - baseline) * (x + baseline).roll(2, 1) / 2 * torch.tensor([0, 1, 0, 1])
    assert_close(values_of(model, DeepLIFT(baseline), x), expected)


@pytest.mark.parametrize(
    "name",
    ["torchvision resnet18", "timm vit_tiny_patch16_224"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in [f"torchvision {x}" for x in ("vgg11_bn", "densenet121", "mobilenet_v2", "mobilenet_v3_small")]
        + [f"torchvision {x}" for x in ("efficientnet_b0", "vit_b_32", "convnext_tiny", "swin_t")]
        + ["transformers ViT"]
    ],
)
def test_deeplift_is_complete_on_stock_models(name):
    model, images = ready(name)
    assert explain(model, images, "deeplift")["deeplift"].completeness_error.max() < 1e-3


@pytest.mark.slow
def test_deeplift_is_complete_on_pretrained_models():
    resnet, photos = timm.create_model("resnet18.a1_in1k", pretrained=True), normalised(photo_crops(4)[0])
    assert explain(resnet, photos, "deeplift")["deeplift"].completeness_error.max() < 1e-3
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = hf.AutoTokenizer.from_pretrained(name)(["a fine film", "dull"], padding=True, return_tensors="pt")
    bert = hf.AutoModelForSequenceClassification.from_pretrained(name)
    assert explain(bert, texts, "deeplift")["deeplift"].completeness_error.max() < 1e-3


ZENNIT = {
    "epsilon": (zennit_rules.Epsilon, zennit_rules.Epsilon),
    "zplus": (zennit_rules.ZPlus, zennit_rules.ZPlus),
    "gamma": (zennit_rules.Gamma, zennit_rules.Gamma),
    "composite": (zennit_rules.Gamma, zennit_rules.Epsilon),
}


@pytest.mark.parametrize("rule", ZENNIT)
@pytest.mark.parametrize("batch_norm", [False, True])
def test_lrp_matches_zennit(rule, batch_norm):
    model = separate_relus()
    if batch_norm:
        model.insert(1, nn.BatchNorm2d(6).double().eval())
        model[1].weight.data.normal_(), model[1].running_mean.normal_()
    layer_map = [(nn.Conv2d, ZENNIT[rule][0]()), (nn.Linear, ZENNIT[rule][1]()), (nn.ReLU, zennit_rules.Pass())]
    composite = LayerMapComposite(
        [*layer_map, (nn.AdaptiveAvgPool2d, zennit_rules.Norm(1e-12))], [SequentialMergeBatchNorm()]
    )
    with Gradient(model, composite) as attributor:
        _, expected = attributor(IMAGES.clone().requires_grad_(), lambda output: output * torch.tensor([0, 1, 0]))
    assert_close(values_of(model, LRP(rule)), expected, atol=1e-6 * float(expected.abs().max()), rtol=1e-4)


@settings(max_examples=80)
@given(
    networks(PLAIN_BLOCKS, [*RELUS, F.gelu, F.silu, torch.tanh], bias=False),
    st.sampled_from(["epsilon", "gamma", "composite"]),
)
def test_lrp_conserves_relevance_without_biases(generated, rule):
    model, inputs = generated
    assert_close(values_of(model, LRP(rule, epsilon=0), inputs).sum((1, 2, 3)), model(inputs)[:, 1].detach())


@pytest.mark.parametrize("rule", ZENNIT)
def test_lrp_conserves_relevance_in_a_resnet_without_biases(rule):
    model, images = ready("torchvision resnet18")
    for part in model.modules():
        for name in ("bias", "running_mean"):
            if getattr(part, name, None) is not None:
                getattr(part, name).data.zero_()
    assert explain(model.double(), images.double(), LRP(rule))["lrp"].completeness_error.max() < 1e-3


def test_guided_methods_match_captum():
    model, images = separate_relus(), IMAGES.clone().requires_grad_()
    assert_close(values_of(model, "guided_backprop"), captum.attr.GuidedBackprop(model).attribute(images, 1))
    assert_close(values_of(model, "deconvnet"), captum.attr.Deconvolution(model).attribute(images, 1))
    expected = captum.attr.GuidedGradCam(model, model[4]).attribute(images, 1, interpolate_mode="bilinear")
    assert expected.abs().max() > 0
    assert_close(values_of(model, "guided_gradcam"), expected)


@pytest.mark.parametrize("method", RULE_METHODS)
@pytest.mark.parametrize("relu", [*RELUS, lambda x: checkpoint(F.relu, x, use_reentrant=False)])
def test_how_a_relu_is_written_makes_no_difference(method, relu):
    def run(m, x):
        for layer in m.net:
            x = relu(x) if isinstance(layer, nn.ReLU) else layer(x)
        return x

    model = separate_relus()
    assert_close(values_of(Model(run, net=model), method), values_of(model, method))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("operation", "named"),
    [
        (torch.sin, "Sin"),
        (lambda x: x.cumprod(1), "Cumprod"),
        (Swish.apply, "Swish"),
        (lambda x: x * (x > 0).double(), "`gt`"),
    ],
)
def test_an_operation_without_a_rule_is_named(operation, named, caplog):
    model = Model(lambda m, x: m.net[1:](operation(m.net[0](x))), net=separate_relus())
    for method in ("deeplift", "lrp"):
        with pytest.raises(ProbelightError, match=f"{method} cannot explain.*no rule for: .*{named}"):
            values_of(model, method)
    values_of(model, "guided_backprop")
    assert named in caplog.text


@pytest.mark.parametrize("method", RULE_METHODS)
def test_torchscript_is_refused(method):
    with pytest.raises(ProbelightError, match="TorchScript"):
        values_of(torch.jit.script(separate_relus()), method)


@pytest.mark.parametrize(
    ("method", "forwards"), [("guided_backprop", 2), ("deconvnet", 2), ("lrp", 4), ("deeplift", 2.1)]
)
def test_no_pass_is_made_twice(method, forwards):
    model, images = small_cnn().eval(), torch.randn(64, 3, 12, 10)
    assert flops(lambda: explain(model, images, method, chunk_size=8)) < (forwards + 0.1) * flops(lambda: model(images))


@pytest.mark.parametrize("methods", [["lrp", "deconvnet"], ["deeplift"], ["deeplift", "deep_shap"]])
def test_a_pass_under_rules_finds_the_same_predictions(methods):
    model, images = small_cnn().eval(), 10 * torch.randn(9, 3, 12, 10)
    confidence, prediction = model(images).detach().softmax(1).max(1)
    for found in explain(model, images, methods, chunk_size=4).values():
        assert_close((found.prediction, found.target, found.confidence), (prediction, prediction, confidence))


@pytest.mark.parametrize("rule", ["composite", "zplus"])
def test_lrp_on_a_model_with_its_own_autocast(rule):
    net, images = small_cnn().eval(), IMAGES.float()
    halved = Model(torch.autocast("cpu", torch.bfloat16)(lambda m, x: m.net(x)), net=net)
    expected = values_of(net, LRP(rule), images)
    assert (values_of(halved, LRP(rule), images) - expected).norm() < 0.1 * expected.norm()
