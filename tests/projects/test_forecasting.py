"""pytorch-forecasting's own modules, data set and losses. It writes its losses by hand, so they are unknown to us."""

import numpy as np
import pandas as pd
import pytest
from pytorch_forecasting import DeepAR, NBeats, NHiTS, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.metrics import MAE, QuantileLoss

from tests.projects.watching import BATCH, SAMPLES, fit, whole

PAST, FUTURE = 10, 3


def series(**options):
    """A data set with a loader for training, and one of each series' last window for validation."""
    length, noise = 20, np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "shop": np.repeat([f"shop {n}" for n in range(SAMPLES)], length),
            "day": np.tile(np.arange(length), SAMPLES),
            "sales": 10 + noise.normal(size=SAMPLES * length),
            "price": noise.normal(size=SAMPLES * length),
        }
    )
    windows = {"max_encoder_length": PAST, "max_prediction_length": FUTURE, "time_varying_unknown_reals": ["sales"]}
    data = TimeSeriesDataSet(frame[frame.day < length - FUTURE], "day", "sales", ["shop"], **windows, **options)
    last = TimeSeriesDataSet.from_dataset(data, frame, predict=True, stop_randomization=True)
    return data, data.to_dataloader(True, BATCH), last.to_dataloader(False, BATCH)


def check(model, train, validation, layer, labelled=True):
    """The score is the first value of each day, summed over the forecast."""
    seen = fit(model, train, validation, limit_train_batches=2)
    x, (y, _) = whole(validation)

    def scores(past):
        return model(x | {"encoder_cont": past})["prediction"][..., 0]

    seen.assert_explains(x["encoder_cont"], scores, task="unknown", labels=y.mean(1) if labelled else None, layer=layer)


def test_nbeats():
    data, *loaders = series()
    model = NBeats.from_dataset(data, widths=[8, 8], num_blocks=[1, 1], num_block_layers=[2, 2])
    check(model, *loaders, layer=None)


def test_nhits():
    data, *loaders = series()
    check(NHiTS.from_dataset(data, hidden_size=8, loss=MAE()), *loaders, layer=r"model\.blocks\.\d\.pooling_layer")


@pytest.mark.parametrize("loss", [QuantileLoss, MAE])
def test_temporal_fusion_transformer(loss):
    data, *loaders = series(time_varying_known_reals=["price"], static_categoricals=["shop"], add_target_scales=True)
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=8, hidden_continuous_size=4, loss=loss())
    check(model, *loaders, layer="static_enrichment", labelled=loss is MAE)


def test_deepar():
    """Its first two outputs are the data's centre and scale, handed through. Their gradient is zero."""
    data, *loaders = series(time_varying_known_reals=["price"])
    seen = fit(DeepAR.from_dataset(data, hidden_size=8), *loaders, limit_train_batches=2)
    assert ["does not depend on the input" in text and "`target=`" in text for text in seen.warned] == [True]
    assert not seen.monitor.latest["saliency"].values.any()
