import captum.attr
import pytest
import torch
from torch.testing import assert_close

from probelight import ProbelightError, explain
from probelight.methods import Captum, FunctionMethod
from tests.support.networks import separate_relus
from tests.support.training import gradient

IMAGES, CLASSES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).double(), torch.tensor([2, 0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (captum.attr.IntegratedGradients, {"n_steps": 7, "baselines": torch.ones(1, 3, 8, 8).double()}),
        (captum.attr.FeatureAblation, {"perturbations_per_eval": 16}),
        (captum.attr.DeepLift, {}),
    ],
)
def test_a_captum_class(kind, options):
    model = separate_relus()
    (found,) = explain(model, IMAGES, Captum(kind, **options), target=CLASSES).values()
    assert_close(found.values, kind(model).attribute(IMAGES, target=CLASSES, **options).detach().double())


def test_a_captum_layer_class_finds_its_layer():
    model = separate_relus()
    found = explain(model, IMAGES, [captum.attr.LayerConductance], target=CLASSES)["captum_layer_conductance"]
    assert found.layer == "4"
    assert_close(
        found.values, captum.attr.LayerConductance(model, model[4]).attribute(IMAGES, target=CLASSES).sum(1).detach()
    )


def test_a_plain_function_even_one_that_calls_backward():
    def squared(score, inputs):
        score(inputs).sum().backward()
        return inputs.grad**2

    model = separate_relus()
    assert_close(
        explain(model, IMAGES, [squared], target=CLASSES)["squared"].values, gradient(model, IMAGES, CLASSES) ** 2
    )
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("result", "message"), [(None, "must return a tensor"), (torch.ones(1), "shaped like the input")]
)
def test_a_wrong_result_is_named(result, message):
    with pytest.raises(ProbelightError, match=message):
        explain(separate_relus(), IMAGES, FunctionMethod(lambda score, inputs: result))
