"""A layer has a grid only where its axes follow the input's positions, whatever their sizes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from probelight import ProbelightError, explain
from probelight.methods import GradCAM
from tests.support.training import Model

SIZE = 8  # of the time axis and of every hidden axis, so that sizes tell nothing


def in_a_loop(m, x):
    state, states = x.new_zeros(len(x), SIZE), []
    for step in range(SIZE):
        state = torch.tanh(m.mix(state) + x[:, step])
        states.append(state)
    return torch.stack(states, 1)


def decoded(m, x):
    state, states = m.gru(x)[0][:, -1], []
    for _ in range(SIZE):
        state = m.mix(state).tanh()
        states.append(state)
    return torch.stack(states, 1)


def packed(m, x):
    steps = pack_padded_sequence(x, [SIZE] * len(x), batch_first=True)
    return pad_packed_sequence(m.lstm(steps)[0], batch_first=True)[0]


def causal(m, x):
    x = x.mT
    for _ in range(3):
        x = F.conv1d(x, m.kernel, padding=6, dilation=3)[..., :-6].tanh()
    return x


def forecast(m, x):
    past, state = m.lstm(x)
    return torch.cat([past, m.lstm(m.queries.expand_as(x), state)[0]], 1)[:, SIZE:]


def filled(m, x):
    result = x.new_zeros(x.shape)
    for step in range(SIZE):
        result[:, step] = m.mix(x[:, step])
    return result


def filled_last(m, x):
    result = x.new_zeros(x.shape)
    for step in range(SIZE):
        result[..., step] = m.mix(x[:, step])
    return result


# From embedded steps (batch, time, hidden) to a layer's output, and the dimension in it that is time.
FOLLOWING = {
    "steps": (lambda m, x: x, 1),
    "transposed": (lambda m, x: x.mT, 2),
    "transposed by einsum": (lambda m, x: torch.einsum("bth,gh->bgt", x, m.mix.weight), 2),
    "convolved and turned back": (lambda m, x: F.conv1d(x.mT, m.kernel, padding=1).mT, 1),
    "causal convolutions": (causal, 2),
    "steps folded into the batch": (lambda m, x: m.mix(x.flatten(0, 1)).view(x.shape), 1),
    "hidden units interpolated": (lambda m, x: F.interpolate(x[..., :4], SIZE, mode="linear"), 1),
    "hidden units pooled": (lambda m, x: F.avg_pool1d(x, 3, 1, 1), 1),
    "normalised over time": (lambda m, x: F.group_norm(x.mT, 1), 2),
    "lstm": (lambda m, x: m.lstm(x)[0], 1),
    "gru": (lambda m, x: m.gru(x)[0].mT, 2),
    "packed": (packed, 1),
    "packed, then transposed": (lambda m, x: packed(m, x).mT, 2),
    "filled in place, time last": (filled_last, 2),
    "a loop": (in_a_loop, 1),
    "filled in place": (filled, 1),
    "backwards and back": (lambda m, x: m.gru(x.flip(1))[0].flip(1), 1),
    "self-attention": (lambda m, x: m.attention(x, x, x)[0], 1),
    "fused self-attention": (lambda m, x: m.attention(x, x, x, need_weights=False)[0], 1),
    "mixed over time, with a residual": (lambda m, x: x + m.mix(x.mT).mT, 1),
}
NOT_FOLLOWING = {
    "a summary interpolated": lambda m, x: F.interpolate(x.mean(1)[:, None, :4], SIZE, mode="linear").expand_as(x),
    "a summary convolved": lambda m, x: F.conv1d(x.amax(1)[:, None], m.kernel[:, :1], padding=1),
    "a summary repeated": lambda m, x: m.gru(x[:, -1:].repeat(1, SIZE, 1))[0],
    "mixed over time": lambda m, x: m.mix(x.mT).mT,
    "time as channels": lambda m, x: F.conv1d(x, m.kernel, padding=1),
    "a Gram matrix": lambda m, x: x.mT @ x,
    "learned queries": lambda m, x: m.attention(m.queries.expand_as(x), x, x)[0],
    "fused learned queries": lambda m, x: m.attention(m.queries.expand_as(x), x, x, need_weights=False)[0],
    "a decoder's steps": decoded,
    "a forecast's steps": forecast,
    "the last steps only": lambda m, x: x[:, -4:],
    "the last chunk only": lambda m, x: x.chunk(2, 1)[1],
    "the last packed step, repeated": lambda m, x: packed(m, x)[:, -1:].expand_as(x),
    "backwards": lambda m, x: x.flip(1),
    "frequencies": lambda m, x: torch.fft.fft(x, dim=1).abs(),
}


def read(m, activation):
    """The second score is the opposite of the first, so that one of the two maps gets through the ReLU."""
    score = F.linear(activation.tanh().flatten(1), m.head.weight[:1, : activation[0].numel()])
    return torch.cat([score, -score], 1)


def sequence_model(body):
    return Model(
        lambda m, x: read(m, m.layer(body(m, m.embed(x)))),
        embed=nn.Linear(3, SIZE),
        mix=nn.Linear(SIZE, SIZE),
        kernel=nn.Parameter(0.3 * torch.randn(SIZE, SIZE, 3)),
        queries=nn.Parameter(torch.randn(1, SIZE, SIZE)),
        lstm=nn.LSTM(SIZE, SIZE, batch_first=True),
        gru=nn.GRU(SIZE, SIZE, batch_first=True),
        attention=nn.MultiheadAttention(SIZE, 2, batch_first=True),
        layer=nn.Tanh(),
        head=nn.Linear(SIZE * SIZE, 2),
    )


@pytest.mark.parametrize("name", FOLLOWING)
def test_the_map_lies_along_time(name):
    body, time = FOLLOWING[name]
    model, x = sequence_model(body), torch.randn(5, SIZE, 3)
    activation = model.layer(body(model, model.embed(x)))
    for target in (0, 1):
        (gradient,) = torch.autograd.grad(read(model, activation)[:, target].sum(), activation)
        expected = (gradient.mean(time, keepdim=True) * activation).sum(3 - time).detach()
        assert expected.abs().min() > 0
        assert_close(explain(model, x, GradCAM("layer"), target=target)["gradcam"].values, expected.relu())


@pytest.mark.parametrize("name", NOT_FOLLOWING)
def test_other_axes_of_the_same_size_give_no_map(name):
    model, x = sequence_model(NOT_FOLLOWING[name]), torch.randn(3, SIZE, 3)
    with pytest.raises(ProbelightError, match="no grid that follows the input's positions"):
        explain(model, x, GradCAM("layer"))
    assert all(found.layer in (None, "embed", "lstm", "gru") for found in explain(model, x).values())


def test_convolutions_after_a_dense_bottleneck_are_passed_over():
    encoder = [nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 64), nn.Unflatten(1, (4, 4, 4))]
    model = nn.Sequential(*encoder, nn.Conv2d(4, 4, 3, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    assert explain(model, torch.randn(2, 3, 8, 8), "gradcam")["gradcam"].layer == "1"


def test_a_transposed_image_gets_no_transposed_map():
    model = Model(lambda m, x: m.conv(x.mT).mean((2, 3)), conv=nn.Conv2d(3, 4, 3))
    assert list(explain(model, torch.randn(2, 3, 8, 8))) == ["saliency", "shap"]
