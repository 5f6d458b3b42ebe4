"""Steps built at random from preparations, slices, label maps, side losses and orders. None may be silently wrong."""

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support.steps import ROWS, Stepping, assert_explains, batches, mlp, saliency, table

PREPARATIONS = {
    "scale": lambda x: 3 * x + 1,
    "in place": lambda x: x.clone().mul_(0.5).sub_(1),
    "write to a view": lambda x: (y := x.clone(), y[:, :2].neg_())[0],
    "flip": lambda x: x.flip(1),
    "by size": lambda x: x.view(len(x), 2, 3).transpose(1, 2).reshape(x.shape[0], -1),
    "own norm": lambda x: x / x.norm(dim=1, keepdim=True),
    "batch mean": lambda x: x - x.mean(0) / 2,
    "batch's largest": lambda x: x / float(x.abs().max()),
    "NumPy": lambda x: torch.from_numpy(x.numpy() * 2),
}
SLICES = {
    "first": lambda s: s[:, :3],
    "last": lambda s: s[:, -3:],
    "stride": lambda s: s[:, ::2],
    "listed": lambda s: s[:, [4, 0, 2]] / 0.5,
    "halves": lambda s: s.view(s.size(0), 2, 3).mean(1),
    "chunk": lambda s: s.chunk(2, 1)[1] + torch.zeros(len(s), 3),
}
LABEL_MAPS = {
    "same": lambda y: y,
    "reversed": lambda y: 2 - y,
    "table": lambda y: torch.tensor([1, 2, 0])[y],
    "merged": lambda y: (y > 0).long(),
    "in Python": lambda y: torch.tensor([(one + 1) % 3 for one in y.tolist()]),
}
LOSSES = {  # the loss, and the score that it makes of the scores and the labels
    "cross entropy": (F.cross_entropy, lambda s, y: s.gather(1, y[:, None])),
    "nll": (lambda s, y: F.nll_loss(s.log_softmax(1), y), lambda s, y: s.gather(1, y[:, None])),
    "soft": (lambda s, y: F.cross_entropy(s, F.one_hot(y, 3) * 0.7 + 0.1), lambda s, y: s.gather(1, y[:, None])),
    "binary": (
        lambda s, y: F.binary_cross_entropy_with_logits(s[:, 0], (y == 1).float()),
        lambda s, y: s[:, 0] * (2 * (y == 1) - 1),
    ),
    "squared": (lambda s, y: F.mse_loss(s, F.one_hot(y, 3).float()), lambda s, y: s[:, 0]),
}
SIDE_WORK = {
    "accuracy": lambda m, x, s, y: m.log("accuracy", (s.argmax(1) == y).float().mean().item()),
    "penalty": lambda m, x, s, y: F.mse_loss(s, torch.zeros_like(s)),
    "teacher": lambda m, x, s, y: F.cross_entropy(m.teacher(x), y),
    "distillation": lambda m, x, s, y: F.kl_div(s.log_softmax(1), m.teacher(x).softmax(1), reduction="sum"),
    "predictions": lambda m, x, s, y: s.max(1).indices.tolist(),
    "decay": lambda m, x, s, y: sum(weight.square().sum() for weight in m.net.parameters()),
}


def one_of(options):
    return st.sampled_from(sorted(options))


@settings(max_examples=60, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    preparations=st.lists(one_of(PREPARATIONS), max_size=3),
    cut=one_of(SLICES),
    relabel=one_of(LABEL_MAPS),
    loss=one_of(LOSSES),
    order=st.lists(one_of(SIDE_WORK), max_size=3, unique=True).flatmap(lambda side: st.permutations([*side, "loss"])),
    batch_size=st.sampled_from([1, 2, 3, 4, 6, 16, 32]),
)
def test_generated_steps(preparations, cut, relabel, loss, order, batch_size):
    def prepared(x):
        for name in preparations:
            x = PREPARATIONS[name](x)
        return x

    def step(m, batch):
        x, y = prepared(batch[0]), LABEL_MAPS[relabel](batch[1])
        scores = SLICES[cut](m.net(x))
        work = SIDE_WORK | {"loss": lambda m, x, s, y: LOSSES[loss][0](s, y)}
        return {name: work[name](m, x, scores, y) for name in order}["loss"]

    torch.manual_seed(0)
    net, (x, y) = mlp(6, 6), table()
    module = Stepping(step, net=net, teacher=mlp().requires_grad_(False))
    found = saliency(module, batches(x, y, batch_size=batch_size), private=True)
    got, labels = torch.cat([prepared(part) for part in x.split(batch_size)]), LABEL_MAPS[relabel](y)
    assert_close(found.index, torch.tensor(ROWS))
    assert_explains(found, lambda x: LOSSES[loss][1](SLICES[cut](net(x)), labels), got)
