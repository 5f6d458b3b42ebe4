"""A run without a Trainer."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from probelight.core.batch import Batch
from probelight.core.config import Config
from probelight.data.samples import Samples
from probelight.monitor.analyses.explanations import Explanations
from probelight.monitor.analyses.representations import Representations
from probelight.monitor.run import Run
from tests.support.training import Images, gradient, small_cnn


def results_of(analysis, model):
    samples = Samples(Batch.of(Images(64)[:]), 64, None)
    return Run(model, samples, Config(forward=lambda net, batch: net(batch[0]))).results(analysis)


def test_a_run_takes_a_model_samples_and_a_config():
    model = small_cnn()
    results = results_of(Explanations(["saliency"]), model)
    expected = gradient(model.eval(), *Images(64)[:])
    assert_close(results.attributions["saliency"].values, expected)
    assert results.scalars["saliency/empty_fraction"] == 0


@pytest.mark.parametrize("analysis", [Explanations, Representations])
def test_results_hold_no_part_of_the_model(analysis):
    class Checking(pickle.Pickler):
        def persistent_id(self, thing):
            assert not isinstance(thing, nn.Module | nn.Parameter)
            assert not getattr(thing, "requires_grad", False) or not isinstance(thing, torch.Tensor)

    results = results_of(analysis(), small_cnn())
    assert results.attributions or results.panels
    with open("results.pickle", "wb") as file:
        Checking(file).dump(results)
