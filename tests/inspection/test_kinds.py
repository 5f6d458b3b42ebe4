"""Each kind of data: its axes, and its picture."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from probelight import ExplanationMonitor, ProbelightWarning, explain
from probelight.output.pictures import lettering
from probelight.output.pictures.charts import switching_curves
from probelight.output.pictures.thinning import Thinned
from tests.support.logs import picture
from tests.support.training import Classifier, Model, fit, gradient, loader, small_cnn, validate


def pooled(convolution):
    return Model(
        lambda m, x: m.head(m.conv(x).flatten(2).mean(2)), conv=convolution, head=nn.Linear(convolution.out_channels, 4)
    )


def recurrent(batch_first):
    def run(m, x):
        return m.head(m.rnn(x)[0][:, -1] if batch_first else m.rnn(x.transpose(0, 1))[0].mean(0))

    return Model(run, rnn=nn.GRU(3, 6, batch_first=batch_first), head=nn.Linear(6, 4))


def wrapped(net, run):
    return Model(lambda m, x: run(m.net, x), net=net)


KINDS = {  # model, one sample's shape, its channel axis, Grad-CAM's grid
    "grey": (lambda: small_cnn(1), (1, 8, 12), 1, (4, 6)),
    "grey without a channel": (lambda: wrapped(small_cnn(1), lambda f, x: f(x[:, None])), (8, 12), None, (4, 6)),
    "many channels": (lambda: small_cnn(13), (13, 8, 12), 1, (4, 6)),
    "channels last": (lambda: wrapped(small_cnn(), lambda f, x: f(x.permute(0, 3, 1, 2))), (8, 12, 3), 3, (4, 6)),
    "volume": (lambda: pooled(nn.Conv3d(1, 5, 2, 2)), (1, 6, 8, 12), 1, (3, 4, 6)),
    "video by frame": (
        lambda: wrapped(small_cnn(), lambda f, x: f(x.flatten(0, 1)).unflatten(0, (-1, 5)).mean(1)),
        (5, 3, 8, 12),
        2,
        (5, 4, 6),
    ),
    "signal": (lambda: pooled(nn.Conv1d(2, 5, 4, 4)), (2, 4000), 1, (1000,)),
    "waveform": (lambda: wrapped(pooled(nn.Conv1d(1, 5, 4, 4)), lambda f, x: f(x[:, None])), (40,), None, (10,)),
    "time first": (lambda: wrapped(pooled(nn.Conv1d(3, 5, 2, 2)), lambda f, x: f(x.mT)), (20, 3), 2, (10,)),
    "rnn": (lambda: recurrent(True), (20, 3), 2, None),
    "rnn, batch second": (lambda: recurrent(False), (20, 3), 2, (20,)),
    "table": (lambda: nn.Linear(9, 4), (9,), None, None),
}


@pytest.mark.parametrize("name", KINDS)
def test_axes_are_found_and_pictures_drawn(name, tmp_path):
    build, shape, channel_axis, grid = KINDS[name]
    model, data = Classifier(build()).eval(), TensorDataset(torch.randn(12, *shape), torch.arange(12) % 4)
    maps = validate(ExplanationMonitor(probe=4), model, loader(data))
    expected = gradient(model, *data[maps["saliency"].index]).abs()
    assert_close(maps["saliency"].heatmap, expected if channel_axis is None else expected.amax(channel_axis))
    assert (maps["gradcam"].values.shape[1:] if "gradcam" in maps else None) == grid
    assert {found.heatmap.shape for found in maps.values()} == {maps["saliency"].heatmap.shape}
    assert picture(tmp_path).std() > 30


def test_an_ambiguous_shape_is_mentioned_and_kind_settles_it(caplog):
    model, inputs = nn.Sequential(nn.Flatten(), nn.Linear(35, 2)), torch.randn(2, 5, 7)
    assert explain(model, inputs)["shap"].heatmap.shape == (2, 7)
    assert "may be an image or a signal" in caplog.text
    assert explain(model, inputs, kind="image")["shap"].heatmap.shape == (2, 5, 7)


def test_a_volume_shows_its_most_attributed_slices(written):
    net = nn.Sequential(nn.Flatten(), nn.Linear(9 * 10 * 10, 4))
    net[1].weight.data.view(4, 9, 100)[:, [1, 4, 8]] *= 50
    validate(ExplanationMonitor(["saliency"], 1), Classifier(net), loader([(torch.rand(1, 9, 10, 10), 0)]))
    assert {text for text in written if text.startswith("slice")} == {"slice 1", "slice 4", "slice 8"}


@pytest.mark.parametrize("time_major", [False, True])
def test_text_is_explained_at_the_embedding_and_shown_without_padding(time_major, written):
    def run(m, ids):
        return m.head(m.words(ids.T).tanh().sum(0) if time_major else m.words(ids).tanh().sum(1))

    vocabulary = ["PAD", "<b>", "a|b", "$x$", '"猫"', "a/b"]
    net = Model(run, words=nn.Embedding(6, 5, padding_idx=0), head=nn.Linear(5, 4))
    data = TensorDataset(torch.tensor([[1, 2, 3, 0, 0], [4, 5, 0, 0, 0]]), torch.tensor([0, 1]))
    found = validate(ExplanationMonitor(tokenizer=vocabulary), Classifier(net), loader(data))["saliency"]
    expected = gradient(lambda x: net.head(x.tanh().sum(1)), net.words(data.tensors[0]).detach(), [0, 1])
    assert_close(found.values, expected)
    assert_close(found.heatmap, expected.abs().amax(2) * (data.tensors[0] != 0))
    assert set(written) & set(vocabulary) == set(vocabulary[1:])


def test_a_table_ranks_named_features_and_follows_them_over_epochs(tmp_path, written):
    wine = load_wine()
    data = TensorDataset(torch.tensor(wine.data, dtype=torch.float32), torch.tensor(wine.target))
    data.feature_names = wine.feature_names
    fit(
        ExplanationMonitor(["shap"]),
        model=Classifier(nn.Linear(13, 3)),
        train=loader(data),
        val=loader(data),
        max_epochs=2,
    )
    assert next(text for text in written if text in wine.feature_names) == "proline"  # by far the largest values
    assert len(list(tmp_path.glob("xai/shap/importance/*.png"))) == 3
    last = written[len(written) - written[::-1].index("start") - 1 :]
    assert last[:4] == ["start", "0", "1", "proline"]
    with pytest.warns(ProbelightWarning, match="2 feature names for 13 columns"):
        validate(ExplanationMonitor(feature_names=["a", "b"]), Classifier(nn.Linear(13, 3)), loader(data))


@pytest.mark.parametrize("count", [1, 12, 13, 1000])
def test_a_thinned_history_is_bounded_and_keeps_both_ends(count):
    history = Thinned(12)
    for number in range(count):
        history.append(number)
    assert (history.items[0], history.items[-1]) == (0, count - 1)
    assert min(count, 7) <= len(history.items) <= 12


def caption(text):
    return np.asarray(lettering.font_for(text).getmask(text)).tobytes()


def legend(text):
    return switching_curves("", "deleted", {text: torch.ones(2)}, torch.zeros(2)).tobytes()


@pytest.mark.parametrize("drawn", [caption, legend])
def test_japanese_is_drawn_with_a_system_font(drawn):
    if lettering.font_for("猫").path == lettering.font_for("cat").path:
        pytest.skip("this system has no Japanese font")
    assert drawn("猫") != drawn("犬")  # missing glyphs would be the same box


def test_a_model_that_packs_sorted_sequences():
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(3, 5, batch_first=True), nn.Linear(5, 2)

        def forward(self, steps, lengths):
            return self.head(self.rnn(pack_padded_sequence(steps, lengths, batch_first=True))[1][0])

    model, steps, lengths = Packing().double(), torch.randn(4, 9, 3).double(), torch.tensor([9, 7, 4, 2])
    maps = explain(model, (steps, lengths), ["saliency", "integrated_gradients"], target=1)
    assert_close(maps["saliency"].values, gradient(lambda x: model(x, lengths), steps, 1))
    assert maps["integrated_gradients"].completeness_error.max() < 1e-6
    with pytest.raises(RuntimeError, match="must be sorted"):
        model(steps, lengths.flip(0))
