import math
from itertools import permutations

import captum.attr
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.testing import assert_close

from probelight import ProbelightError, ProbelightWarning, explain
from probelight.methods import LIME, KernelSHAP, Occlusion
from probelight.methods.coalitions import design as coalitions
from tests.methods.test_defaults import Function
from tests.support.networks import networks, separate_relus
from tests.support.photos import photo_crops
from tests.support.training import Model


def by_definition(model, x, baselines):
    """The mean gain of each player over all orders."""
    values, players = torch.zeros_like(x), x.shape[1]
    for order in permutations(range(players)):
        mixed = baselines.expand(len(x), -1, -1).clone()
        for player in order:
            before = model(mixed)[..., 0].mean(1)
            mixed[..., player] = x[:, player, None]
            values[:, player] += (model(mixed)[..., 0].mean(1) - before).detach()
    return values / math.factorial(players)


def mlp(features):
    return nn.Sequential(nn.Linear(features, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)).double()


@pytest.mark.parametrize("players", [1, 2, 3, 4, 5, 6])
def test_kernel_shap_is_exact_when_the_budget_covers_all_coalitions(players):
    model, x, baselines = mlp(players), 3 * torch.randn(3, players).double(), torch.randn(2, players).double()
    found = explain(model, x, KernelSHAP(max(2**players - 2, 2), baselines=baselines), target=0, chunk_size=7)
    assert_close(found["kernel_shap"].values, by_definition(model, x, baselines))


def test_kernel_shap_converges():
    model, x = mlp(14), 3 * torch.randn(8, 14).double()
    exact, *sampled = (explain(model, x, KernelSHAP(n), target=0)["kernel_shap"].values for n in (10**9, 128, 2048))
    errors = [(values - exact).norm() / exact.norm() for values in sampled]
    assert errors[1] < errors[0] / 3 < 0.1


def test_chosen_coalitions_beat_drawn_ones(monkeypatch):
    model, x = mlp(14), 3 * torch.randn(16, 14).double()

    def values(samples):
        coalitions.design.cache_clear()
        return explain(model, x, KernelSHAP(samples), target=0)["kernel_shap"].values

    exact, chosen = values(10**9), values(256)
    monkeypatch.setattr(coalitions, "MOST_CHOSEN_PAIRS", 0)
    drawn = values(256)
    coalitions.design.cache_clear()
    assert (chosen - exact).norm() < 0.8 * (drawn - exact).norm()


@pytest.mark.parametrize(("players", "samples"), [(3, 4), (5, 28), (12, 24), (12, 2048), (12, 3000), (300, 700)])
def test_kernel_shap_is_exact_for_pairwise_interactions_at_any_sufficient_budget(players, samples):
    x, pairs = torch.randn(2, players).double(), torch.randn(players, players).double()
    pairs += pairs.T.clone()
    found = explain(Function(lambda x: x.sum(1) + ((x @ pairs) * x).sum(1)), x, KernelSHAP(samples))
    assert_close(found["kernel_shap"].values, x + (x @ pairs) * x)


@given(networks(), st.integers(12, 60))
def test_kernel_shap_sums_to_the_change_and_spreads_it_evenly(generated, samples):
    model, inputs = generated
    rows = torch.tensor([7, 7, 3, 0, 12, 5])[:, None]
    values = explain(model, inputs, KernelSHAP(samples, rows), target=0)["kernel_shap"].values
    assert_close(values.sum((1, 2, 3)), (model(inputs) - model(0 * inputs))[:, 0].detach())
    assert_close(values[:, :, :2], values[:, :1, :1, :1].expand(-1, 2, 2, 5))


def test_lime_is_a_weighted_linear_fit_and_reports_how_good():
    model, x, seen = mlp(6), 3 * torch.randn(1, 6).double(), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    found = explain(model, x, LIME(200), target=0)["lime"]
    masks, scores = (seen[-1] != 0).double(), model(seen[-1])[:, 0].detach()
    distance = 1 - torch.cosine_similarity(masks, torch.ones(1, 6))
    weights = torch.exp(-(distance**2) / 0.25**2).sqrt()
    fitted = LinearRegression().fit(masks, scores, weights)
    assert_close(found.values[0], torch.tensor(fitted.coef_))
    assert found.r_squared == pytest.approx(fitted.score(masks, scores, weights))
    assert found.r_squared < 0.99


@pytest.mark.parametrize("method", ["lime", "kernel_shap", "occlusion"])
def test_a_linear_model_gets_its_terms_even_without_a_gradient(method):
    weights, x = torch.randn(20), torch.randn(3, 20)
    model = Function(lambda x: torch.from_numpy(x.detach().numpy() @ weights.numpy()))
    assert_close(explain(model, x, method)[method].values, x * weights, atol=1e-4, rtol=1e-4)


def test_occlusion_matches_captum():
    model, images = separate_relus(), torch.randn(2, 3, 14, 14).double()
    expected = captum.attr.Occlusion(model).attribute(images, (3, 2, 2), (3, 2, 2), target=1)
    assert_close(
        explain(model, images, Occlusion(), target=1)["occlusion"].values * 12, expected.double(), atol=1e-6, rtol=1e-4
    )


def test_superpixels_are_those_of_slic():
    from skimage.segmentation import slic

    images = photo_crops(2, 48)[0].double()
    values = explain(separate_relus(), images, Occlusion("superpixels"))["occlusion"].values
    for image, own in zip(images, values, strict=True):
        segments = torch.tensor(slic(image.float().numpy(), 49, channel_axis=0))
        assert len(own.unique()) == len(segments.unique()) > 5
        assert all(len(own[:, segments == number].unique()) == 1 for number in segments.unique())


def test_tokens_are_the_groups_and_padding_is_none():
    model = Model(lambda m, ids: m.words(ids).sum((1, 2))[:, None], words=nn.Embedding(9, 4, padding_idx=0))
    ids = torch.tensor([[3, 4, 5, 0, 0], [6, 7, 8, 1, 2]])
    found = explain(model, ids, KernelSHAP(30, baselines=torch.full((1, 5), 2)))["kernel_shap"]
    expected = (model.words(ids) - model.words.weight[2]).sum(2).detach() * (ids != 0)
    assert_close(found.signed_heatmap, expected)


def test_absurd_costs_are_refused_at_once():
    with pytest.raises(ProbelightError, match="50,000 groups are past the limit of 4,096"):
        KernelSHAP(2**50_000, torch.arange(50_000))
    with pytest.raises(ProbelightError, match="For 40 groups the limit is 838,860 passes"):
        KernelSHAP(2**40, torch.arange(40))
    with pytest.raises(ProbelightError, match="limit is"):
        explain(mlp(40), torch.zeros(1, 40).double(), KernelSHAP(2**40))


def test_too_few_masks_and_misshapen_groups_are_pointed_out():
    with pytest.warns(ProbelightWarning, match="8 masks for 20 groups"):
        explain(mlp(20), torch.randn(1, 20).double(), KernelSHAP(8))
    with pytest.raises(ProbelightError, match=r"broadcast to one sample, of shape \(20,\)"):
        explain(mlp(20), torch.randn(1, 20).double(), LIME(groups=torch.arange(7)))
