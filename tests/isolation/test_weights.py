"""However a forward pass writes to its weights, they are as before once the maps are made."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from probelight import explain
from probelight.isolation.context import isolated
from probelight.isolation.weights import SMALL

WRITES = {
    "method": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.clamp_(max=0),
    "operator": lambda weight: weight.data.__isub__(1),
    "bit operator": lambda weight: weight.data.view(torch.int32).__ixor__(1),
    "item": lambda weight: weight.data.__setitem__(0, 5.0),
    "view": lambda weight: weight.data.T[1].zero_(),
    "twice": lambda weight: weight.data.add_(1).mul_(3),
    "out": lambda weight: F.normalize(weight.data, out=weight.data),
    "several outs": lambda weight: torch.aminmax(torch.ones(2, 4), dim=0, out=(weight.data[0], weight.data[1])),
    "inplace": lambda weight: F.relu(weight.data, inplace=True),
    "init": nn.init.uniform_,
    "foreach": lambda weight: torch._foreach_add_([weight.data], 1),
    "aten": lambda weight: torch.ops.aten.add_.Scalar(weight.data, 1),
    "numpy": lambda weight: weight.detach().numpy().fill(1),
    "asarray": lambda weight: np.asarray(weight.data).fill(1),
    "max_norm": lambda weight: F.embedding(torch.tensor([0]), weight, max_norm=0.01),
    "running mean": lambda weight: F.batch_norm(torch.ones(2, 4), weight.data[0], weight.data[1], training=True),
    "assignment": lambda weight: setattr(weight, "data", weight.data + 1),
}


@pytest.fixture(autouse=True, params=[0, SMALL], ids=["watched", "saved at once"])
def small(request, monkeypatch):
    monkeypatch.setattr("probelight.isolation.weights.SMALL", request.param)


def linear():
    layer = nn.Linear(4, 2).requires_grad_(False)
    layer.weight.copy_(torch.arange(-4.0, 4).view(2, 4))
    return layer


@pytest.mark.parametrize("registered", [True, False], ids=["registered", "in a list"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_seen_by_the_pass_and_then_undone(write, registered):
    model, layer, plain = nn.Module(), linear(), linear()
    model.layers = nn.ModuleList([layer]) if registered else [layer]
    torch.manual_seed(0)
    write(plain.weight)
    assert not torch.equal(plain.weight, linear().weight)
    address = layer.weight.data_ptr()
    with isolated(model):
        torch.manual_seed(0)
        write(layer.weight)
        assert torch.equal(layer.weight, plain.weight)
    assert torch.equal(layer.weight, linear().weight)
    assert layer.weight.data_ptr() == address


def test_a_write_is_undone_after_ctrl_c():
    layer = linear()
    with pytest.raises(KeyboardInterrupt), isolated(layer):  # noqa: PT012
        layer.weight.zero_()
        raise KeyboardInterrupt
    assert torch.equal(layer.weight, linear().weight)


def test_a_write_in_inference_mode_is_undone():
    layer = linear()
    with isolated(layer), torch.inference_mode():
        layer.weight.zero_()
    assert torch.equal(layer.weight, linear().weight)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_weights_in_a_read_only_file_are_not_written_back(tmp_path):
    np.save(tmp_path / "vectors.npy", np.eye(3, dtype=np.float32))
    layer = nn.Embedding.from_pretrained(torch.from_numpy(np.load(tmp_path / "vectors.npy", mmap_mode="r")))
    with isolated(layer):
        assert layer.weight.numpy().sum() == 3
    assert torch.equal(layer.weight, torch.eye(3))


def test_a_masked_layer_is_explained_with_its_mask():
    class Masked(nn.Linear):
        def forward(self, inputs):
            self.weight.data *= torch.eye(2, 4)
            return super().forward(inputs)

    model = Masked(4, 2)
    before = model.weight.detach().clone()
    found = explain(model, torch.rand(2, 4), "saliency", target=torch.tensor([0, 1]))["saliency"]
    assert_close(found.values, before * torch.eye(2, 4))
    assert torch.equal(model.weight, before)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls.add_(1)
        self.weight.data.mul_(0.5)
        return inputs @ self.weight


def test_what_torchscript_writes_is_undone():
    model = nn.Sequential(torch.jit.script(Drifting()))
    with isolated(model):
        model(torch.ones(2, 4))
        assert model[0].calls == 1
    assert model[0].calls == 0
    assert torch.equal(model[0].weight, torch.ones(4, 2))


def test_large_weights_that_are_only_read_are_not_copied(monkeypatch):
    copied = []
    monkeypatch.setattr("probelight.isolation.weights._put_back", lambda _, saved: copied.append(saved.nbytes))
    model = nn.Sequential(linear(), nn.ReLU(inplace=True))
    model.large = nn.Parameter(torch.zeros(SMALL))
    model.sparse = nn.Parameter(torch.eye(2).to_sparse())
    with isolated(model):
        model.requires_grad_(False)(torch.ones(2, 4))
        model.sparse.mul(2).neg_()
        model[0].bias.add_(1).add_(1)
    assert copied == [model[0].bias.nbytes]


def test_new_data_for_a_parameter_subclass_and_a_write_to_a_sparse_weight_are_undone():
    class Tagged(nn.Parameter):
        pass

    model = nn.Module()
    model.tagged, model.sparse = Tagged(torch.ones(2)), nn.Parameter(torch.eye(2).to_sparse())
    with isolated(model):
        model.tagged.data = torch.zeros(2)
        model.sparse.mul_(3)
    assert_close((model.tagged.data, model.sparse.data.to_dense()), (torch.ones(2), torch.eye(2)))
