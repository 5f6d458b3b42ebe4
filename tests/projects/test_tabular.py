"""pytorch-tabular's models, which build their own module, data module and Trainer from a data frame."""

import numpy as np
import pandas as pd
import pytest
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig, FTTransformerConfig, GANDALFConfig

from tests.projects.watching import BATCH, SAMPLES, assert_trained, picked, watched, whole

NUMBERS = ["age", "height", "weight", "pulse", "income"]


def numbers_in(table):
    """The last column is the town, at its embedding."""
    assert table.shape[1] == len(NUMBERS) + 1
    assert table[:, -1].any()
    return table[:, :-1, 0]


def train(config, target):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(SAMPLES, 7)), columns=[*NUMBERS, "cost", "stay"])
    frame["town"], frame["ward"] = list("abcd") * (SAMPLES // 4), list("zxy") * (SAMPLES // 3)
    options = {"accelerator": "cpu", "checkpoints": None, "early_stopping": None, "progress_bar": "none"}
    model = TabularModel(
        data_config=DataConfig(target, NUMBERS, ["town"], pin_memory=False),
        model_config=config,
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(batch_size=BATCH, max_epochs=2, load_best=False, **options),
        verbose=False,
    )
    with watched() as seen:
        model.fit(frame, frame, callbacks=[seen.monitor])
    assert_trained(model.trainer)
    module, batch = model.model.eval(), whole(model.datamodule.val_dataloader())
    return seen, batch["continuous"], batch["target"][:, 0], lambda x: module(batch | {"continuous": x})["logits"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (CategoryEmbeddingModelConfig, {"layers": "16-8"}),
        (FTTransformerConfig, {"input_embed_dim": 8, "num_heads": 2, "num_attn_blocks": 1}),
        (GANDALFConfig, {"gflu_stages": 2}),
    ],
    ids=["category embedding", "FT-Transformer", "GANDALF"],
)
def test_classification(kind, options):
    seen, x, y, logits = train(kind(task="classification", **options), ["ward"])
    seen.assert_explains(
        x, lambda x: picked(logits(x), y), task="multiclass", labels=y, layer=None, kind="table", part=numbers_in
    )


@pytest.mark.parametrize("ranges", [None, [(-3.0, 3.0)] * 2], ids=["unbounded", "squashed into a range"])
def test_regression_of_two_columns(ranges):
    config = CategoryEmbeddingModelConfig(task="regression", layers="16-8", target_range=ranges)
    seen, x, y, values = train(config, ["cost", "stay"])
    seen.assert_explains(
        x, lambda x: values(x)[:, 0], task="regression", labels=y, layer=None, kind="table", part=numbers_in
    )
