"""Our pass gives the real step's scores, or nothing is drawn."""

import copy
from contextlib import contextmanager

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, TensorDataset

from probelight import ExplanationMonitor, Probe, ProbelightWarning
from tests.support.steps import ROWS, Stepping, assert_explains, batches, logit, mlp, saliency, table
from tests.support.training import Model, Runs, trainer


def cards(folder):
    return [" ".join(file.read_text().split()) for file in sorted(folder.glob("xai/about/*.txt"))]


class Preparing(DataLoader):
    def __iter__(self):
        return ([3 * x + 1, y] for x, y in super().__iter__())


class Wrapping:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return ([3 * x + 1, y] for x, y in self.loader)


class Editing(pl.Callback):
    def on_validation_batch_start(self, trainer, module, batch, *_):
        batch[0].mul_(3).add_(1)


class InHook(Stepping):
    def on_validation_batch_start(self, batch, *_):
        batch[0] = 3 * batch[0] + 1


class InHookByNumPy(Stepping):
    def on_validation_batch_start(self, batch, *_):
        batch[0] = torch.from_numpy(3 * batch[0].numpy() + 1)


PLACES = {
    "loader": lambda net, data: (Stepping(net=net), Preparing(data, 16)),
    "wrapper": lambda net, data: (Stepping(net=net), Wrapping(DataLoader(data, 16))),
    "hook": lambda net, data: (InHook(net=net), DataLoader(data, 16)),
    "hook by NumPy": lambda net, data: (InHookByNumPy(net=net), DataLoader(data, 16)),
    "callback": lambda net, data: (Stepping(net=net), DataLoader(data, 16), Editing()),
}


@pytest.mark.parametrize("probe", [Probe(indices=ROWS), 6], ids=["indices", "count"])
@pytest.mark.parametrize("place", PLACES)
def test_a_preparation_counts_wherever_it_is_made(place, probe, tmp_path):
    net, (x, y) = mlp(), table()
    assert_explains(saliency(*PLACES[place](net, TensorDataset(x, y)), probe=probe), logit(net, y), 3 * x + 1)
    assert "passed: on real samples" in cards(tmp_path)[0]


def test_shuffled_batches_that_a_callback_edits_are_taken_as_they_come():
    net, (x, y) = mlp(), table()
    found = saliency(Stepping(net=net), batches(x, y, shuffle=True), Editing(), probe=32)
    inputs = (3 * x + 1).requires_grad_()
    (expected,) = torch.autograd.grad(logit(net, y)(inputs).sum(), inputs)
    assert found.index is None
    assert torch.cdist(found.values.double(), expected.double()).amin(1).max() < 1e-5
    with pytest.warns(ProbelightWarning, match="cannot be told among the real ones.*without shuffling"):
        assert saliency(Stepping(net=net), batches(x, y, shuffle=True), Editing()) is None


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize(
    "prepare", [lambda x: x - x.mean(), lambda x: x / x.abs().max().item(), lambda x: x / x.abs().max()]
)
def test_a_preparation_that_depends_on_the_batch_is_taken_from_the_real_steps(prepare, batch_size, caplog):
    net, (x, y) = mlp(), table()
    module = Stepping(lambda m, b: F.cross_entropy(m.net(prepare(b[0])), b[1]), net=net)
    found = saliency(module, batches(x, y, batch_size=batch_size))
    assert_explains(found, logit(net, y), torch.cat([prepare(part) for part in x.split(batch_size)]))
    assert "what the model really got" in caplog.text


@pytest.mark.parametrize("own_batch", [False, True])
def test_a_step_that_tokenizes(own_batch):
    def encode(texts):
        return torch.tensor([[ord(letter) % 20 for letter in text] for text in texts])

    net = Model(lambda m, ids: m.head(m.words(ids).tanh().mean(1)), words=nn.Embedding(20, 4), head=nn.Linear(4, 3))
    texts, y = [f"text {number**3:05d}" for number in range(32)], table()[1]
    module = Stepping(lambda m, b: F.cross_entropy(m.net(encode(b[0])), b[1]), net=net)
    probe = Probe(batch=([texts[row] for row in ROWS], y[ROWS])) if own_batch else Probe(indices=ROWS)
    found = saliency(module, DataLoader(list(zip(texts, y, strict=True)), 16), probe=probe)
    vectors = net.words(encode(texts)).detach().requires_grad_()
    (expected,) = torch.autograd.grad(logit(lambda x: net.head(x.tanh().mean(1)), y)(vectors).sum(), vectors)
    assert_close(found.values, expected[ROWS])


@contextmanager
def copied_in(net, other):
    before = copy.deepcopy(net.state_dict())
    net.load_state_dict(other.state_dict())
    yield
    net.load_state_dict(before)


@contextmanager
def assigned(net, other):
    def swap():
        for own, new in zip(net.parameters(), other.parameters(), strict=True):
            own.data, new.data = new.data, own.data

    swap()
    yield
    swap()


@pytest.mark.parametrize("swapped", [copied_in, assigned, None], ids=["copied", "assigned", "functional"])
def test_the_weights_that_the_step_swaps_in_are_explained_and_left_as_they_were(swapped):
    def step(m, batch):
        calls.append(1)
        if swapped is None:
            return F.cross_entropy(torch.func.functional_call(m.net, other.state_dict(), batch[0]), batch[1])
        with swapped(m.net, other):
            scores = m.net(batch[0])
        return F.cross_entropy(scores, batch[1])

    net, other, (x, y), calls = mlp(), mlp(), table(), []
    before = copy.deepcopy(net.state_dict())
    assert_explains(saliency(Stepping(step, net=net), batches(x, y)), logit(other, y), x)
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert len(calls) == 2


def test_both_ways_from_one_field_into_the_model_count():
    def both(net, x):
        return net(x - x[:, -1:]) + net(x.flip(1)) + x[:, -1:]

    net, (x, y) = mlp(), table()
    found = saliency(Stepping(lambda m, b: F.cross_entropy(both(m.net, b[0]), b[1]), net=net), batches(x, y))
    assert_explains(found, logit(lambda x: both(net, x), y), x)


def test_a_step_that_loops_over_its_samples_is_run_on_the_probe(caplog):
    def step(m, batch):
        return F.cross_entropy(torch.stack([m.net(row) for row in batch[0]]), batch[1])

    net, (x, y) = mlp(), table()
    assert_explains(saliency(Stepping(step, net=net), batches(x, y)), logit(net, y), x)
    assert "cannot be replayed on other samples" in caplog.text


@pytest.mark.parametrize(
    "scores",
    [lambda m, x: m.net(x) - m.net(x).mean(0), lambda m, x: m.norm(m.net(x))],
    ids=["centred in the step", "batch statistics"],
)
def test_scores_that_depend_on_the_rest_of_the_batch_are_refused(scores, tmp_path):
    norm = nn.BatchNorm1d(3, track_running_stats=False)
    module = Stepping(lambda m, b: F.cross_entropy(scores(m, b[0]), b[1]), net=mlp(), norm=norm)
    with pytest.warns(ProbelightWarning, match="does not give the scores of the real.*rest of its batch.*`forward=`"):
        assert saliency(module, batches(*table())) is None
    assert not list(tmp_path.rglob("*.png"))


def test_the_check_is_made_at_every_run():
    class Switching(Stepping):
        def on_validation_batch_start(self, *_):
            self.net.scale = 1 + 2 * (self.current_epoch == 1)

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.net.scale = 1

    net, monitor = Model(lambda m, x: m.body(m.scale * x), body=mlp(), scale=1), ExplanationMonitor(["saliency"])
    runs, data = Runs(monitor), batches(*table())
    with pytest.warns(ProbelightWarning, match="state that the step sets and takes back"):
        trainer(monitor, runs, max_epochs=3).fit(Switching(net=net), data, data)
    assert [bool(maps) for maps in runs.maps] == [True, True, False, True]


def test_the_card_says_when_there_was_no_real_step(tmp_path):
    data = batches(*table())
    trainer(ExplanationMonitor(["saliency"]), num_sanity_val_steps=0).fit(Stepping(net=mlp()), data, data)
    assert ["no real step to check against" in card for card in cards(tmp_path)] == [True, False]
    assert "passed: on real samples, our pass gave the scores that `validation_step` computed." in cards(tmp_path)[1]


def test_a_random_model_passes_within_its_randomness(tmp_path):
    net, (x, y) = Model(lambda m, x: m.body(x) + torch.randn(len(x), 3), body=mlp()), table()
    assert_explains(saliency(Stepping(net=net), batches(x, y)), logit(net.body, y), x)
    assert "within the model's own randomness" in cards(tmp_path)[0]


def test_a_tensor_subclass_in_the_batch():
    class Tagged(torch.Tensor):
        """As MONAI's do, it stays a subclass through every operation."""

    def step(m, batch):
        return F.cross_entropy(m.net(2 * batch[0].as_subclass(torch.Tensor)), batch[1])

    class Tagging(Stepping):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [part.as_subclass(Tagged) for part in batch]

    net, (x, y) = mlp(), table()
    assert_explains(saliency(Tagging(step, net=net), batches(x, y)), logit(net, y), 2 * x)


def test_a_data_set_that_is_indexed_by_tuples():
    class Windows(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, window):
            return x[window[0] + window[1]], y[window[0] + window[1]]

    net, (x, y) = mlp(), table()
    data = DataLoader(Windows(), 16, sampler=[(8 * row, column) for row in range(4) for column in range(8)])
    found = saliency(Stepping(net=net), data, probe=32)
    inputs = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(logit(net, y)(inputs).sum(), inputs)
    assert_close(found.values, expected[np.argsort(y, kind="stable")])


@pytest.mark.parametrize("where", ["module", "in place", "function in the step"])
def test_compiled_code_neither_compiles_again_nor_runs_eagerly_in_the_real_step(where, tmp_path):
    def backend(graph, _):
        counts["compiled"] += 1

        def run(*inputs):
            counts["ran"] += 1
            return graph(*inputs)

        return run

    seen, (x, y) = [], table()
    for callbacks in ([], [monitor := ExplanationMonitor(["saliency"], Probe(indices=ROWS))]):
        torch.compiler.reset()
        torch.manual_seed(0)
        net, counts = mlp(), {"compiled": 0, "ran": 0}
        loss = torch.compile(F.cross_entropy, backend=backend) if where.startswith("function") else F.cross_entropy
        module = Stepping(lambda m, b, loss=loss: loss(m.net(2 * b[0]), 2 - b[1]), net=net)
        module = torch.compile(module, backend=backend) if where == "module" else module
        if where == "in place":
            module.net = Model(lambda m, x: m.body(x), body=net)
            module.net.compile(backend=backend)
        trainer(*callbacks, max_epochs=2).fit(module, batches(x, y), batches(x, y))
        seen.append(counts)
    assert seen[0] == seen[1]
    assert seen[0]["ran"] > 0
    assert_explains(monitor.latest["saliency"], logit(net, 2 - y), 2 * x)
    assert all("passed: on real samples" in card for card in cards(tmp_path))


def test_a_hidden_step_is_held_against_what_it_logged():
    module = torch.compile(InHookByNumPy(net=mlp()), backend="eager")
    with pytest.warns(ProbelightWarning, match="gives another val_loss in isolation.*`forward=`"):
        assert saliency(module, batches(*table())) is None


def test_watching_leaves_the_fused_attention_kernel_on():
    def step(m, batch):
        fused.append(torch.overrides.has_torch_function((batch[0],)))
        return F.cross_entropy(m.head(m.encoder.forward(batch[0]).mean(1)), batch[1])

    encoder, fused, inside = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), [], []
    encoder.self_attn.merge_masks = lambda *_: (inside.append(1), (None, None))[1]  # only the fused path asks for it
    saliency(Stepping(step, encoder=encoder, head=nn.Linear(6, 3)), batches(torch.randn(48, 4, 6), table(48)[1]))
    assert fused == [True, False, True]  # the first step and the last were watched
    assert len(inside) == 3


def series_of(lengths):
    steps = torch.randn(len(lengths), 12, 6)
    return steps * (torch.arange(12) < lengths[:, None])[..., None]


@pytest.mark.parametrize("longest", [torch.max, lambda lengths: max(lengths.tolist())], ids=["tensor", "number"])
def test_a_step_that_trims_the_padding_cuts_nothing_off_the_probe(longest):
    net, lengths, y = Model(lambda m, x: m.body(x.sum(1)), body=mlp()), 4 + torch.arange(32) // 4, table()[1]
    x = series_of(lengths)
    module = Stepping(lambda m, b: F.cross_entropy(m.net(b[0][:, : longest(b[1])]), b[2]), net=net)
    found = saliency(module, batches(x, lengths, y, batch_size=4))
    assert_explains(found, logit(net, y), x[:, :11])


def test_a_step_that_packs_its_sequences():
    def scores(m, x, lengths):
        return m.head(m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0])

    lengths, y = torch.randint(2, 12, (32,)), table()[1]
    module, x = Stepping(rnn=nn.GRU(6, 5), head=nn.Linear(5, 3)), series_of(lengths)
    module.step = lambda m, b: F.cross_entropy(scores(m, b[0], b[1]), b[2])
    assert_explains(saliency(module, batches(x, lengths, y)), logit(lambda x: scores(module, x, lengths), y), x)


def test_a_step_that_sorts_its_samples_gives_no_false_index():
    def step(m, batch):
        order = batch[2].argsort(descending=True, stable=True)
        return F.cross_entropy(m.net(batch[0][order]), batch[1][order])

    module, data = Stepping(step, net=mlp()), batches(*table(), torch.arange(32).flip(0))  # already in order
    assert saliency(module, data, probe=8).index is None
    with pytest.warns(ProbelightWarning, match="sorts its samples"):
        assert saliency(module, data) is None


def test_a_branch_that_the_first_batch_does_not_take():
    def step(m, batch):
        return F.cross_entropy(m.net(batch[0].nan_to_num() if batch[0].isnan().any() else batch[0]), batch[1])

    net, (x, y) = mlp(), table()
    x[21, 0] = torch.nan
    assert_explains(saliency(Stepping(step, net=net), batches(x, y)), logit(net, y), x.nan_to_num())


@pytest.mark.parametrize("task", [lambda row: str(row // 16), lambda row: row // 16], ids=["text", "number"])
def test_a_head_that_depends_on_the_batch_is_refused(task):
    def step(m, batch):
        return F.cross_entropy(m.heads[int(batch[2][0])](batch[0]), batch[1])

    data = DataLoader([(*sample, task(row)) for row, sample in enumerate(zip(*table(), strict=True))], 16)
    with pytest.warns(ProbelightWarning, match="does not call the model in the same way each time"):
        assert saliency(Stepping(step, heads=nn.ModuleList([mlp(), mlp()])), data) is None


def test_a_step_that_skips_its_first_batch():
    class Skipping(Stepping):
        def validation_step(self, batch, batch_idx):
            if batch_idx:
                super().validation_step([3 * batch[0], batch[1]], batch_idx)

    net, (x, y) = mlp(), table()
    assert_explains(saliency(Skipping(net=net), batches(x, y)), logit(net, y), 3 * x)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_smallest_batch_sizes_are_exchanged_too(batch_size):
    net, x, y = nn.Linear(24, 3), torch.randn(32, 4, 6), table()[1]
    module = Stepping(lambda m, b: m.net(b[0].view(b[0].size(0), -1)).argmax(1).float().mean(), net=net)
    assert_explains(saliency(module, batches(x, y, batch_size=batch_size)), logit(lambda x: net(x.flatten(1)), y), x)


def test_an_output_that_holds_a_state_without_batch_rows():
    def run(m, x):
        steps, state = m.rnn(x)
        return m.head(steps[:, -1]), state

    net, x = Model(run, rnn=nn.LSTM(6, 5, batch_first=True), head=nn.Linear(5, 3)), torch.randn(32, 4, 6)
    module = Stepping(lambda m, b: F.cross_entropy(m.net(b[0])[0], b[1]), net=net)
    found = saliency(module, batches(x, table()[1]), target=lambda output, _: output[0][:, 1])
    assert_explains(found, lambda x: net(x)[0][:, 1], x)
