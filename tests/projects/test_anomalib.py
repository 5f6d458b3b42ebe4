"""anomalib's modules, Engine and Folder data module. A callback of its own resizes and normalises the batch."""

from pathlib import Path

import numpy as np
import torch
from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Fre, Padim
from PIL import Image
from torch.nn import functional as F

from tests.projects.watching import BATCH, SAMPLES, assert_trained, watched, whole


def folder():
    noise = np.random.default_rng(0)
    for name in ("good", "bad", "held"):
        Path("parts", name).mkdir(parents=True)
        for number in range(SAMPLES if name == "good" else SAMPLES // 2):
            Image.fromarray(noise.integers(256, size=(40, 40, 3), dtype="uint8")).save(f"parts/{name}/{number}.png")
    sizes = {"train_batch_size": BATCH, "eval_batch_size": BATCH, "num_workers": 0}
    return Folder("parts", "good", Path("parts").resolve(), "bad", "held", val_split_mode="same_as_test", **sizes)


def check(kind, options, anomaly):
    """The step has no loss. Its anomaly score is a distance and no logit, so it keeps its sign for good parts too."""
    prepare, data = kind.configure_pre_processor((32, 32)), folder()
    module = kind("resnet18", pre_trained=False, pre_processor=prepare, visualizer=False, **options)
    with watched() as seen:
        engine = Engine(callbacks=[seen.monitor], max_epochs=1, accelerator="cpu", enable_progress_bar=False)
        engine.fit(module, datamodule=data)
    assert_trained(engine.trainer)
    model, x = module.model.eval(), prepare.transform(whole(data.val_dataloader()).image).as_subclass(torch.Tensor)

    def scores(x):  # the model itself cuts the gradient off
        return anomaly(model, model.feature_extractor.feature_extractor(x)[0])

    torch.testing.assert_close(scores(x).flatten(), model(x).pred_score.flatten())
    seen.assert_explains(x, scores, task="unknown", layer=r"model\.feature_extractor.*")


def test_padim():
    def distance(model, features):
        embedding, normal = model.generate_embedding({"layer1": features}), model.gaussian
        return model.anomaly_map_generator(
            embedding=embedding, mean=normal.mean, inv_covariance=normal.inv_covariance, image_size=(32, 32)
        ).amax((2, 3))

    check(Padim, {"layers": ["layer1"], "n_features": 8}, distance)


def test_feature_reconstruction():
    def error(model, features):
        pooled = F.avg_pool2d(features, 2).flatten(1)
        return (model.fre_model(pooled) - pooled).square().sum(1)

    check(Fre, {"layer": "layer1", "input_dim": 64 * 4 * 4, "latent_dim": 8}, error)
