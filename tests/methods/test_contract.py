"""What holds for every method."""

import pytest
import torch
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightWarning, explain
from probelight.methods.registry import BY_NAME, build_methods
from tests.monitor.test_faults import everything_about
from tests.support.methods import ATTENTION, every_method
from tests.support.scenarios import small_transformer
from tests.support.training import Classifier, small_cnn, validate

METHODS = {method.name: method for method in build_methods(every_method(without=[]))}
IMAGES = torch.randn(5, 3, 12, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def model_for(name):
    return (small_transformer() if name in ATTENTION else small_cnn()).double()


def test_every_method_of_the_design_is_covered():
    assert len(BY_NAME) == 26
    assert METHODS.keys() == {*BY_NAME, "noisy_backward", "captum_gradient_shap"}


@pytest.mark.parametrize("name", METHODS)
def test_neither_chunk_size_nor_batch_mates_matter_and_nothing_is_left_behind(name):
    model, method = Classifier(model_for(name)), METHODS[name]
    before, weights = everything_about(model), [weight.clone() for weight in model.state_dict().values()]
    whole = explain(model, IMAGES, method)[name]
    assert whole.heatmap.shape == (5, 12, 10)
    assert whole.heatmap.min() >= 0 < whole.heatmap.max()
    assert not whole.values.requires_grad
    for chunk_size in (1, 3, 11):
        assert_close(explain(model, IMAGES, method, chunk_size=chunk_size)[name].values, whole.values)
    assert_close(explain(model, IMAGES[[3, 1]], method)[name].values, whole.values[[3, 1]])
    assert everything_about(model) == before
    assert all(map(torch.equal, model.state_dict().values(), weights))
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("name", METHODS)
def test_a_diverged_model_gives_maps_that_are_counted_not_an_error(name):
    model = model_for(name).float()
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    with pytest.warns(ProbelightWarning, match="not finite"):
        found = validate(ExplanationMonitor(METHODS[name], 2, on_error="raise"), Classifier(model))[name]
    assert not found.heatmap.isfinite().any()
