"""What lies around the model: files, threads, signal handlers, and Lightning's private names."""

import copy
import inspect
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import ExplanationMonitor, ProbelightWarning, explain
from probelight.lightning import internals
from tests.support.identity import differences, outcome
from tests.support.steps import Stepping, batches, mlp, saliency, table
from tests.support.training import Model, trainer


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize("where", ["step", "forward", "compiled step"])
def test_what_the_step_writes_to_a_file_is_written_once(where, sanity):
    def note(x, place):
        if where.endswith(place):
            with Path("rows.txt").open("a") as file:
                file.write("row\n" * len(x))
        return x

    def step(m, batch):
        return F.cross_entropy(m.net(note(batch[0], "step")), batch[1])

    module, data = Stepping(step, net=Model(lambda m, x: m.body(note(x, "forward")), body=mlp())), batches(*table())
    monitor = ExplanationMonitor(["saliency"])
    module = torch.compile(module, backend="eager") if where.startswith("compiled") else module
    trainer(monitor, num_sanity_val_steps=sanity).fit(module, data, data)
    assert Path("rows.txt").read_text().count("row") == 64 + 16 * sanity
    assert monitor.latest["saliency"].values.any()


DRAWS = {
    "python": (random.seed, lambda: random.random()),
    "numpy": (np.random.seed, lambda: np.random.rand()),
    "torch": (torch.manual_seed, lambda: float(torch.rand(()))),
    "torch in place": (torch.manual_seed, lambda: float(torch.empty(()).uniform_())),
}


@pytest.mark.parametrize("name", DRAWS)
def test_another_thread_goes_on_with_the_users_draws(name):
    """It stands for one that prefetches batches, while the model draws too."""
    (seed, draw), model, drawn = DRAWS[name], mlp(), []
    inputs = table()[0]
    seed(5)
    with ThreadPoolExecutor(1) as thread:
        model.register_forward_hook(lambda *_: (draw(), drawn.append(thread.submit(draw).result()))[1])
        explain(model, inputs)
    drawn.append(draw())
    seed(5)
    assert len(drawn) > 3
    assert drawn == [draw() for _ in drawn]


def test_no_signal_handler_sees_our_state_and_what_it_sets_stays_set():
    def signalling(output, batch):
        signal.raise_signal(signal.SIGUSR2)
        return output[:, 0]

    def requeue(*_):
        module.preempted = True
        saved.append((copy.deepcopy(module.state_dict()), [weight.requires_grad for weight in module.parameters()]))

    module, saved = Stepping(net=mlp(), preempted=False), []
    before = signal.signal(signal.SIGUSR2, requeue)
    try:
        saliency(module, batches(*table()), target=signalling, metrics=["randomization"])
        assert signal.getsignal(signal.SIGUSR2) is requeue
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert module.preempted
    for weights, flags in saved:
        assert_close(weights, module.state_dict(), atol=0, rtol=0)
        assert all(flags)


def torchs_state():
    places = [torch, torch.Tensor, torch.nn.Module, torch.utils.checkpoint.CheckpointFunction, random, np.random]
    places += [torch.autograd.graph.saved_tensors_hooks, torch.nn.Linear, inspect.getmodule(open)]
    functions = [{name: x for name, x in vars(place).items() if callable(x)} for place in places]
    return functions, torch.backends.mha.get_fastpath_enabled(), torch._C._len_torch_function_stack()


def test_explain_from_two_threads_leaves_torch_as_it_was():
    def work(begun, wait_for):
        def target(output, batch):
            begun.set()
            wait_for.wait(0.1)
            return output[:, 0]

        return explain(net, inputs, ["saliency"], target=target)["saliency"].values

    net, inputs, (first, second, never) = mlp(), table()[0], (threading.Event() for _ in range(3))
    expected, before = work(never, never), torchs_state()
    with ThreadPoolExecutor(2) as threads:
        one = threads.submit(work, first, second)
        first.wait()
        other = threads.submit(work, second, threading.Event())
    assert torchs_state() == before
    assert_close([one.result(), other.result()], [expected] * 2)


def test_a_step_that_raises_while_it_is_watched_leaves_torch_as_it_was():
    saliency(Stepping(net=mlp()), batches(*table()))
    module, before = Stepping(lambda m, batch: m.net(batch[0])[99], net=mlp()), torchs_state()
    with pytest.raises(IndexError):
        saliency(module, batches(*table()))
    assert torchs_state() == before
    assert "validation_step" not in vars(module)


@pytest.mark.parametrize(
    "name", ["is_last_batch", "loaders", "unwrapped_sampler", "before_batch_transfer", "without_loggers", "key_prefix"]
)
def test_a_lightning_that_has_changed_its_private_names_does_not_end_the_run(name, monkeypatch, tmp_path):
    def changed(*args):
        raise AttributeError("no such name")

    plain = outcome(dict)
    monkeypatch.setattr(internals, name, changed)
    with pytest.warns(ProbelightWarning, match="training goes on.*no such name"):
        watched = outcome(dict, [ExplanationMonitor(["saliency"])], loggers=[TensorBoardLogger(tmp_path)])
    assert differences(plain, watched) == []
