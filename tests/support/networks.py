"""Generated networks, written in the many ways that people write them."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

RELUS = [F.relu, torch.relu_, lambda x: x.relu(), nn.ReLU(inplace=True), lambda x: x.clamp(min=0)]
ACTIVATIONS = [
    *RELUS,
    *(F.gelu, F.mish, F.softplus, F.softsign, F.logsigmoid, F.selu, torch.tanh, torch.sigmoid),
    *(nn.SiLU(inplace=True), nn.Hardswish(inplace=True), nn.Hardsigmoid(), nn.ReLU6(), nn.ELU(), nn.LeakyReLU(0.1)),
    lambda x: F.prelu(x, x.new_tensor([0.25])),
]
POOLS = [
    nn.MaxPool2d(3, 1, 1),
    lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    nn.AdaptiveMaxPool2d(3),
    lambda x: F.avg_pool2d(x, 3, 1, 1),
    lambda x: F.lp_pool2d(F.pad(x, (1, 1, 1, 1)), 2, 3, 1),
]
WIDTH = 4


class Block(nn.Module):
    def __init__(self, kind, activation, pool, bias):
        super().__init__()
        self.kind, self.activation, self.pool = kind, activation, pool
        self.conv, self.other = (nn.Conv2d(WIDTH, WIDTH, size, padding="same", bias=bias) for size in (3, 1))
        self.batch_norm, self.layer_norm = nn.BatchNorm2d(WIDTH), nn.LayerNorm(WIDTH)
        self.batch_norm.weight.data.normal_()
        self.batch_norm.running_var.uniform_(0.5, 2)
        if bias:
            self.batch_norm.running_mean.normal_()

    def forward(self, x):
        branch = self.activation(self.conv(x))
        match self.kind:
            case "residual":
                out = self.other(branch)
                out += x
                return self.activation(out)
            case "concatenate":
                return self.other(torch.cat([branch[:, :2], x[:, 2:]], 1))
            case "pool":
                return self.pool(branch)
            case "batch norm":
                return self.activation(self.batch_norm(self.other(self.batch_norm(branch))))
            case "gate":
                return branch * self.other(branch.mean((2, 3), keepdim=True)).sigmoid()
            case "layer norm":
                return self.layer_norm(branch.movedim(1, -1)).movedim(-1, 1)
            case "group norm":
                return F.group_norm(branch, 2) / (1 + x.square())
            case "softmax":
                return torch.maximum(branch.softmax(1), x)
            case "attention":
                tokens = branch.flatten(2).mT
                return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True).mT.reshape(x.shape)


PLAIN_BLOCKS = ["residual", "concatenate", "pool", "batch norm"]
ALL_BLOCKS = [*PLAIN_BLOCKS, "gate", "layer norm", "group norm", "softmax", "attention"]


@st.composite
def networks(draw, blocks=ALL_BLOCKS, activations=ACTIVATIONS, bias=True):
    """A float64 network with two classes, and three samples for it."""
    torch.manual_seed(draw(st.integers(0, 10_000)))
    choices = st.tuples(st.sampled_from(blocks), st.sampled_from(activations), st.sampled_from(POOLS))
    body = [Block(*choice, bias) for choice in draw(st.lists(choices, min_size=1, max_size=4))]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 2, bias=bias)]
    net = nn.Sequential(nn.Conv2d(2, WIDTH, 3, padding=1, bias=bias), *body, *head)
    return net.double().eval(), torch.randn(3, 2, 6, 5, dtype=torch.float64)


def separate_relus(bias=True):
    """In the one style that the reference libraries handle."""
    layers = [nn.Conv2d(3, 6, 3, padding=1, bias=bias), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(6, 8, 3, bias=bias)]
    layers += [nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 7, bias=bias), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(7, 3, bias=bias)).double().eval()
