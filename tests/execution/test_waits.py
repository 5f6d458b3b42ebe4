"""The host waits for the device only at the end.

The meta device stands for a GPU: it has no values, so any attempt to read one fails. A copy to it that would block on a
GPU is noted.
"""

import traceback
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from probelight.core import rows
from probelight.core.config import Config
from probelight.core.messages import Messages
from probelight.execution.assumptions import Assumptions
from probelight.execution.chunks import Chunker
from probelight.inspection.call import call_for
from probelight.isolation.context import isolated
from probelight.methods import Attention, GradientSHAP
from probelight.methods.registry import BY_NAME, build_methods
from probelight.metrics.summary import Summary
from probelight.monitor.method_plan import MethodPlan
from tests.support.training import Model, small_cnn

ATTENTION = [name for name in BY_NAME if name.startswith(Attention.default_name)]


class BlockingCopies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sources = [
            x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim
        ]
        if sources and isinstance(result, torch.Tensor) and result.is_meta:
            stack = [frame for frame in traceback.extract_stack() if "/probelight/" in frame.filename]
            if all(frame.name != rows.sent.__name__ for frame in stack):
                self.places.append(stack[-3:])
        return result


def transformer():
    def run(model, images):
        return model.head(model.block(model.patches(images).flatten(2).mT)[:, 0])

    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return Model(run, patches=nn.Conv2d(3, 8, 4, 4), block=block, head=nn.Linear(8, 4))


def blocking_copies(model, method, metrics=()):
    images, summary = torch.rand(3, 3, 12, 8), Summary(metrics)
    with isolated(model):
        planned = MethodPlan(call_for(model, images, None), build_methods(method), Config(), Messages(), False)
    planned.statistics = summary.on_model
    model.to("meta").eval().requires_grad_(False)
    with patch("torch.is_autocast_enabled", lambda *_: False), BlockingCopies() as copies:  # it knows no meta device
        call = call_for(model, images, None)
        (maps,) = planned.run(call, range(3), call, Chunker(), Assumptions(careful=False)).attributions.values()
        values = summary.per_sample(maps, {"previous": [maps], "others": [maps]}, on_device=True)
    assert values["drift"].is_meta
    assert maps.measures["faithfulness"].is_meta
    return copies.places


@pytest.mark.parametrize("method", [*BY_NAME, GradientSHAP(layer="2")])
def test_no_method_waits(method):
    assert blocking_copies(transformer() if method in ATTENTION else small_cnn(), method) == []


@pytest.mark.parametrize(
    "name", ["deletion", "insertion", "average_drop", "infidelity", "sensitivity", "randomization"]
)
def test_no_statistic_waits(name):
    assert blocking_copies(small_cnn(), "saliency", name) == []


def test_a_wait_would_be_seen():
    assert blocking_copies(Model(lambda m, x: m.net(x * torch.ones(1).to(x.device)), net=small_cnn()), "saliency")
    with pytest.raises(RuntimeError, match="cannot be called on meta"):
        blocking_copies(Model(lambda m, x: m.net(x * x.max().item()), net=small_cnn()), "saliency")
