"""darts' forecasting models, which build their own module, loaders and Trainer. A batch is a dataclass with slots."""

import numpy as np
from darts import TimeSeries
from darts.models import BlockRNNModel, NBEATSModel, RNNModel, TCNModel
from darts.utils.likelihood_models.torch import GaussianLikelihood, QuantileRegression

from tests.projects.watching import BATCH, QUIET, SAMPLES, assert_trained, watched, whole

PAST, FUTURE = 10, 3
WINDOWS = {"input_chunk_length": PAST, "output_chunk_length": FUTURE}


def check(kind, options, *, task="regression", layer=None, labelled=True):
    """The score is the first parameter of the first component, summed over the forecast."""
    series = TimeSeries.from_values(np.random.default_rng(0).normal(size=(SAMPLES + PAST + FUTURE, 2)).astype("f"))
    with watched() as seen:
        trainer_options = QUIET | {"callbacks": [seen.monitor]}
        model = kind(**options, n_epochs=2, batch_size=BATCH, random_state=0, pl_trainer_kwargs=trainer_options)
        model.fit(series, val_series=series, verbose=False)
    assert_trained(model.trainer)
    module, batch = model.model.eval(), whole(model.trainer.val_dataloaders)

    def scores(past):
        return module(batch.replace(past_target=past).to_module_input()).prediction[:, :, 0, 0]

    labels = batch.future_target[:, :, 0].mean(1) if labelled else None
    seen.assert_explains(batch.past_target, scores, task=task, labels=labels, layer=layer)


def test_nbeats():
    check(NBEATSModel, WINDOWS | {"num_stacks": 2, "num_layers": 2, "layer_widths": 8})


def test_temporal_convolutions():
    """The output of the second block is the forecast itself."""
    check(TCNModel, WINDOWS | {"num_filters": 4}, layer=r"res_blocks\.(0.*|1\.(conv1|dropout1))")


def test_an_rnn_with_a_gaussian_likelihood():
    options = {"input_chunk_length": PAST - 2, "training_length": PAST, "model": "LSTM", "hidden_dim": 8}
    check(RNNModel, options | {"likelihood": GaussianLikelihood()}, layer="rnn")


def test_an_rnn_with_quantiles():
    options = WINDOWS | {"hidden_dim": 8, "likelihood": QuantileRegression([0.1, 0.5, 0.9])}
    check(BlockRNNModel, options, task="unknown", layer="rnn", labelled=False)
