"""What a real TensorBoard server, with either of its loaders, makes of our events."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from probelight import ExplanationMonitor, RepresentationMonitor
from probelight.metrics.summary import BY_NAME
from probelight.output.descriptions import DESCRIPTIONS, OF_USERS, description_of
from tests.support.logs import read_tensorboard
from tests.support.training import Images, fit, loader


@contextmanager
def tensorboard(folder, fast):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, f"--load_fast={fast}"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+/", line)))

            def get(path):
                for _ in range(300):  # until the events are loaded
                    answer = json.load(build_opener(ProxyHandler({})).open(f"{address}data/plugin/{path}"))
                    if any(answer.values()):
                        return answer
                    time.sleep(0.1)
                raise TimeoutError(path)

            yield get
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["true", "false"])
def test_every_panel_has_its_description_and_the_layout_starts_with_faithfulness(fast):
    logger = TensorBoardLogger("logs")
    fit(ExplanationMonitor(metrics="per_class:gini"), RepresentationMonitor(), val=loader(Images(64)), logger=logger)
    with tensorboard(logger.log_dir, fast) as get:
        (category,) = get("custom_scalars/layout")["category"]
        panels = {plugin: get(f"{plugin}/tags")["."] for plugin in ("scalars", "images", "histograms")}
    for plugin, tags in panels.items():
        ours = {tag: found["description"] for tag, found in tags.items() if tag.startswith("xai/")}
        assert ours, plugin
        for tag, shown in ours.items():
            assert shown == f"<p>{description_of(tag)}</p>"
            assert OF_USERS not in shown
    (pattern,) = category["chart"][0]["multiline"]["tag"]
    first = {tag for tag in panels["scalars"] if re.match(pattern, tag)}
    assert first == {f"xai/{method}/faithfulness" for method in ("gradcam", "saliency", "shap")}


def test_each_statistic_has_a_description():
    assert BY_NAME.keys() <= DESCRIPTIONS.keys()


def test_the_users_own_layout_is_not_displaced():
    logger = TensorBoardLogger("logs")
    logger.experiment.add_custom_scalars_multilinechart(["val_loss"], title="mine")
    fit(ExplanationMonitor("saliency"), logger=logger)
    (layout,) = read_tensorboard(logger.log_dir).Tensors("custom_scalars__config__")
    assert b"mine" in layout.tensor_proto.string_val[0]


def test_a_subclass_that_overrides_log_metrics_gets_our_scalars():
    class Renaming(TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics({f"own/{key}": value for key, value in metrics.items()}, step)

    fit(ExplanationMonitor("saliency"), logger=(logger := Renaming("logs")))
    assert "own/xai/saliency/gini" in read_tensorboard(logger.log_dir).Tags()["scalars"]
