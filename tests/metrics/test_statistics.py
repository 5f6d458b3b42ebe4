import math

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import metrics
from probelight.metrics import functional

grids = st.lists(st.integers(3, 7), min_size=1, max_size=3)


def random_maps(grid, seed):
    return torch.rand(2, *grid, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) ** 3


@given(grids, st.integers(0, 1000))
def test_values_match_their_definitions(grid, seed):
    maps, other = random_maps(grid, seed), random_maps(grid, seed + 1)
    a, b = maps[0].flatten().numpy(), other[0].flatten().numpy()
    assert functional.entropy(maps)[0] == pytest.approx(scipy.stats.entropy(a) / math.log(a.size))
    assert functional.gini(maps)[0] == pytest.approx(np.abs(a[:, None] - a).mean() / (2 * a.mean()))
    assert functional.magnitude(maps)[0] == pytest.approx(a.mean())
    assert functional.agreement(maps, other)[0] == pytest.approx(scipy.stats.pearsonr(a, b).statistic)
    assert functional.drift(maps, 7 * other)[0] == pytest.approx(1 - np.minimum(a / a.sum(), b / b.sum()).sum())


@given(grids, st.integers(0, 1000))
def test_padding_changes_nothing(grid, seed):
    maps, other = random_maps(grid, seed), random_maps(grid, seed + 1)
    padded, padded_other, mask = (F.pad(x, [0, 9] * len(grid)) for x in (maps, other, torch.ones_like(maps).bool()))
    for statistic in (functional.entropy, functional.gini, functional.border_mass, functional.magnitude):
        assert_close(statistic(padded, mask), statistic(maps))
    assert_close(functional.agreement(padded, padded_other, mask), functional.agreement(maps, other))


def test_border_mass():
    maps = torch.zeros(3, 20, 30)
    maps[0], maps[1, 10, 2], maps[2, 2, 3] = 1, 1, 1
    assert_close(functional.border_mass(maps), torch.tensor([0.36, 1, 0]))


def test_empty_and_broken_maps_are_counted_and_left_out():
    maps = torch.rand(5, 6, 6)
    maps[0], maps[1, 2, 2], maps[2, 0, 0] = 0, torch.nan, torch.inf
    assert metrics.EmptyFraction()(maps) == pytest.approx(0.2)
    assert metrics.NonFiniteFraction()(maps) == pytest.approx(0.4)
    for statistic in (metrics.Entropy, metrics.Gini, metrics.BorderMass, metrics.Magnitude):
        assert_close(statistic()(maps), statistic()(maps[3:]))
    other = torch.rand(5, 6, 6)
    for statistic in (metrics.Drift, metrics.Agreement):
        assert_close(statistic()(maps, other), statistic()(maps[3:], other[3:]))


def test_batches_add_up():
    maps, entropy = torch.rand(5, 6, 6), metrics.Entropy()
    entropy.update(maps[:1])
    entropy.update(maps[1:])
    assert_close(entropy.compute(), functional.entropy(maps).mean())
