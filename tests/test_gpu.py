"""What only a CUDA device can show. Bit-identity on one is in test_training_untouched.py."""

import copy
import gc
import warnings

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from probelight import Explainer, ExplanationMonitor, ProbelightWarning, explain
from probelight.methods import GradientSHAP
from tests.support.identity import all_callbacks, assert_maps_were_made, differences, outcome
from tests.support.training import Classifier, Images, fit, gradient, loader, small_cnn, validate

pytestmark = pytest.mark.gpu

CUDA = {"accelerator": "cuda", "devices": 1}


def test_16_mixed_has_no_underflow():
    model = Classifier()
    for layer in (0, 3):
        model.net[layer].weight.data *= 1e-3
    found = validate(ExplanationMonitor(["saliency"]), model, precision="16-mixed", **CUDA)["saliency"]
    expected = gradient(model.eval(), *Images()[found.index])
    assert expected.abs().max() < 1e-7
    assert (found.values - expected).norm() < 0.02 * expected.norm()


def test_cudnn_rnn_in_eval_mode():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.LSTM(3, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 2)

        def forward(self, series):
            return self.head(self.rnn(series)[0][:, -1])

    model, series = Recurrent().eval(), torch.randn(4, 10, 3)
    expected = gradient(model, series, 1)
    assert_close(
        explain(model.cuda(), series, "saliency", target=1)["saliency"].values.cpu(), expected, atol=1e-4, rtol=1e-2
    )
    assert torch.backends.cudnn.enabled


def test_real_out_of_memory_is_survived():
    def greedy(module, batch):
        """An eighth of the free memory for each sample."""
        torch.empty(len(batch[0]), free // 8, dtype=torch.uint8, device="cuda")
        return module(batch[0])

    free, model = torch.cuda.mem_get_info()[0], Classifier()
    with pytest.warns(ProbelightWarning, match="memory ran out"):
        found = validate(ExplanationMonitor([GradientSHAP(8)], forward=greedy), model, **CUDA)["shap"]
    expected = validate(ExplanationMonitor([GradientSHAP(8)]), model, **CUDA)["shap"]
    assert_close(found.values, expected.values, atol=1e-4, rtol=1e-2)


def test_deterministic_with_a_frozen_backbone_whose_backward_is_not():
    def frozen():
        backbone = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(3)).requires_grad_(False)
        return {"model": Classifier(nn.Sequential(backbone, nn.Flatten(), nn.Linear(54, 4))), "deterministic": True}

    monitor = ExplanationMonitor()
    assert differences(outcome(frozen, **CUDA), outcome(frozen, [monitor], **CUDA)) == []
    assert_maps_were_made(monitor)
    assert not torch.is_deterministic_algorithms_warn_only_enabled()


def test_inductor():
    def compiled():
        return {"model": Classifier(torch.compile(small_cnn())), "val": loader(), "deterministic": "warn"}

    callbacks = all_callbacks()
    assert differences(outcome(compiled, **CUDA), outcome(compiled, callbacks, **CUDA)) == []
    assert_maps_were_made(callbacks[0])


def test_saliency_is_not_rounded_to_tf32():
    model, images = timm.create_model("resnet18").eval(), torch.rand(2, 3, 96, 96)
    expected = gradient(copy.deepcopy(model).double(), images.double(), 1)
    found = explain(model.cuda(), images, "saliency", target=1)["saliency"].values.cpu()
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("method", ["gradcam", "saliency", "shap", "occlusion", "kernel_shap", "lime"])
def test_a_kept_explainer_waits_at_most_once(method):
    explainer, images = Explainer(small_cnn().cuda(), method), torch.rand(4, 3, 72, 72, device="cuda")
    classes = torch.arange(4, device="cuda")
    explainer(images, target=classes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            explainer(images, target=classes)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 1


def test_the_peak_memory_is_trainings_own():
    data, peaks = loader(Images(128, (3, 224, 224)), 64), []
    for callbacks in ([], [ExplanationMonitor(on_error="raise")]):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        fit(*callbacks, model=Classifier(timm.create_model("resnet18")), train=data, val=data, max_epochs=2, **CUDA)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= 1.02 * peaks[0]
