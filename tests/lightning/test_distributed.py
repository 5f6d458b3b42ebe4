"""Real processes over gloo on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightWarning
from tests.support import distributed
from tests.support.training import Classifier, Runs, fit

pytestmark = pytest.mark.xdist_group("distributed")

TIME_LIMIT = 240
DDP_CASES = ["default", "everything", "small", "stream", "subset", "error", "method", "memory", "collective", "budget"]


def launch(folder, strategy, cases, nodes=1, devices=2):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", distributed.__name__, strategy, str(nodes), str(devices), *cases]
    with (folder / "output.txt").open("w") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output, "start_new_session": True}
        jobs = [subprocess.Popen(command, env=environment | {"NODE_RANK": str(n)}, **options) for n in range(nodes)]
        try:
            assert [job.wait(TIME_LIMIT) for job in jobs] == [0] * nodes, (folder / "output.txt").read_text()[-3000:]
        finally:
            for job in jobs:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
    return folder


def ranks_of(folder, case):
    """What each rank saw, once it is shown that training was untouched and that all have the same scalars."""
    ranks = [torch.load(folder / f"{case}-{rank}.pt", weights_only=False) for rank in range(2)]
    for rank, seen in enumerate(ranks):
        assert seen["state"] == torch.load(folder / f"{case}-plain-{rank}.pt", weights_only=False)["state"]
    ours = [[{key: x for key, x in run.items() if "xai" in key} for run in seen["scalars"]] for seen in ranks]
    assert ours[0] == ours[1]
    assert ranks[1]["warnings"] == []
    return ranks


def assert_maps_equal_those_of_one_process(ranks, monitor, case="default"):
    """Before training, when the weights are the same."""
    seed_everything(0, verbose=False)
    runs = Runs(monitor)
    fit(monitor, runs, val=distributed.validation_loader(case))
    for seen in ranks:
        assert seen["maps"][0].keys() == seen["maps"][-1].keys() == runs.maps[0].keys()
        for name, expected in runs.maps[0].items():
            assert_close(seen["maps"][0][name].index, expected.index)
            assert_close(seen["maps"][0][name].values, expected.values, atol=1e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ddp"), "popen", DDP_CASES)


def test_the_probe_is_split_and_rank_zero_writes(ddp):
    ranks = ranks_of(ddp, "default")
    distributed.EXPLAINED.clear()
    assert_maps_equal_those_of_one_process(ranks, distributed.CASES["default"]()[0])
    per_run_alone = sum(distributed.EXPLAINED) / 2
    assert all(seen["explained"] / 3 < 0.51 * per_run_alone for seen in ranks)
    assert len(list(ddp.glob("default/xai/overview/*.png"))) == 3
    assert ranks[0]["warnings"] == []


@pytest.mark.parametrize("case", ["everything", "small", "stream", "subset"])
def test_maps_equal_those_of_one_process(ddp, case):
    ranks = ranks_of(ddp, case)
    assert_maps_equal_those_of_one_process(ranks, distributed.CASES[case]()[0], case)
    assert ranks[0]["warnings"] == []


def test_ranks_agree_on_what_the_time_budget_skips(ddp):
    assert [seen["maps"][2] is seen["maps"][1] for seen in ranks_of(ddp, "budget")] == [True, True]


def test_an_error_on_one_rank(ddp):
    first, _ = ranks_of(ddp, "error")
    assert [bool(maps) for maps in first["maps"]] == [True, False, True]
    assert sum("a bad sample" in text for text in first["warnings"]) == 1


def test_a_method_that_fails_on_one_rank(ddp):
    first, _ = ranks_of(ddp, "method")
    assert list(first["maps"][-1]) == ["saliency"]
    assert ["a bad kernel" in text for text in first["warnings"]] == [True]


def test_a_shortage_of_memory_on_one_rank(ddp):
    ranks = ranks_of(ddp, "memory")
    assert_maps_equal_those_of_one_process(ranks, ExplanationMonitor())
    assert ["memory ran out" in text for text in ranks[0]["warnings"]] == [True]


def test_a_collective_in_the_model_is_refused_instead_of_hanging(ddp):
    assert "talks to other ranks" in ranks_of(ddp, "collective")[0]["warnings"][0]


@pytest.mark.parametrize(("strategy", "nodes", "devices"), [("spawn", 1, 2), ("popen", 2, 1)], ids=["spawn", "nodes"])
def test_other_launchers(strategy, nodes, devices, tmp_path):
    ranks = ranks_of(launch(tmp_path, strategy, ["default"], nodes, devices), "default")
    assert_maps_equal_those_of_one_process(ranks, ExplanationMonitor())


def test_fsdp2_is_an_opt_in(tmp_path):
    launch(tmp_path, "fsdp2", ["sharded", "not_opted_in"])
    assert_maps_equal_those_of_one_process(ranks_of(tmp_path, "sharded"), ExplanationMonitor())
    first, _ = ranks_of(tmp_path, "not_opted_in")
    assert ["switched off" in text and "`sharded=True`" in text for text in first["warnings"]] == [True]
    assert not any(first["maps"])


@pytest.mark.parametrize("strategy", [FSDPStrategy, DeepSpeedStrategy])
def test_unverified_strategies_switch_the_callback_off(strategy):
    """Neither can start without a GPU, so the callback gets an instance that was never initialised."""
    monitor, trainer = (
        ExplanationMonitor(),
        SimpleNamespace(strategy=object.__new__(strategy), is_global_zero=True, global_step=0),
    )
    with pytest.warns(ProbelightWarning, match=f"switched off. {strategy.__name__} owns the backward pass"):
        monitor.setup(trainer, Classifier(), "fit")
    monitor.on_train_start(trainer, Classifier())
    assert monitor.latest == {}
