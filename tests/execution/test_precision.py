"""Which passes may round, and which must not."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from probelight import ExplanationMonitor, explain
from probelight.methods import GradientSHAP
from probelight.metrics import functional
from tests.support.training import Classifier, loader, small_cnn, trainer, validate


def deep_cnn():
    blocks = [layer for _ in range(12) for layer in (nn.Conv2d(8, 8, 1), nn.Tanh())]
    for convolution in blocks[::2]:
        nn.init.orthogonal_(convolution.weight)
    return nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


@pytest.mark.parametrize(
    ("build", "method", "rounds"),
    [
        (deep_cnn, "shap", True),
        (deep_cnn, GradientSHAP(layer="net.8"), True),
        (deep_cnn, GradientSHAP(256), False),
        (deep_cnn, "saliency", False),
        (deep_cnn, "integrated_gradients", False),
        (small_cnn, "shap", False),
    ],
)
def test_only_noisy_methods_on_deep_models_follow_bfloat16(build, method, rounds):
    model = Classifier(build())
    (full,), (mixed,) = (
        validate(ExplanationMonitor(method, 4), model, precision=kind).values() for kind in ("32-true", "bf16-mixed")
    )
    if rounds:
        change = (mixed.values - full.values).norm() / full.values.norm()
        assert 1e-4 < change < 0.05
    else:
        assert_close(mixed.values, full.values)


@pytest.mark.parametrize("newer_flag", [False, True])
@pytest.mark.parametrize(
    ("build", "method", "last_pass"),
    [
        (deep_cnn, "saliency", False),
        (deep_cnn, "deeplift", False),
        (deep_cnn, "lrp", False),
        (deep_cnn, "shap", True),
        (small_cnn, "shap", False),
    ],
)
def test_tf32_is_off_for_single_gradients_and_put_back(build, method, last_pass, newer_flag):
    cudnn, model, seen = torch.backends.cudnn, build(), []

    def note(_, __, output):
        if output.requires_grad:
            output.register_hook(lambda _: seen.append(cudnn.conv.fp32_precision == "tf32"))

    model[0].register_forward_hook(note)
    try:
        if newer_flag:
            cudnn.rnn.fp32_precision = "ieee"
        explain(model, torch.rand(2, 3, 8, 8), method)
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("tf32", "ieee" if newer_flag else "tf32")
    finally:
        cudnn.allow_tf32 = True
    assert seen[-1] == last_pass


def test_statistics_keep_float32_where_the_model_needs_autocast():
    model = Classifier()
    model.net[0].bfloat16()
    running = trainer(monitor := ExplanationMonitor("saliency"), precision="bf16-mixed")
    running.validate(model, loader(), verbose=False)
    assert_close(
        running.callback_metrics["xai/saliency/gini"], functional.gini(monitor.latest["saliency"].heatmap).mean()
    )
