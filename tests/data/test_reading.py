"""Reading the probe cannot hang, crash or change the user's own reading."""

import os
import resource
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

from probelight import ExplanationMonitor, RepresentationMonitor
from tests.support.steps import Stepping, assert_explains, batches, logit, mlp, saliency, table
from tests.support.training import Images, Model, fit, loader, small_cnn, trainer

X, Y = table()


class Rows(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.row(index), Y[index]


def test_a_data_set_that_opens_its_file_on_first_use():
    class Lazy(Rows):
        opened = False

        def row(self, index):
            if not Lazy.opened:
                Lazy.opened, self.rows = True, torch.load("rows.pt", mmap=True)
            return self.rows[index]

    torch.save(X, "rows.pt")
    net, monitor = mlp(), ExplanationMonitor(["saliency"])
    trainer(monitor, num_sanity_val_steps=0).fit(Stepping(net=net), batches(X, Y), DataLoader(Lazy(), 16))
    assert_explains(monitor.latest["saliency"], logit(net, Y), X)


def test_the_position_in_a_file_that_is_open_stays_where_it_was():
    class Seeking(Rows):
        def row(self, index):
            file.seek(24 * index)
            return torch.frombuffer(bytearray(file.read(24)), dtype=torch.float32)

    def step(m, batch):
        seen.append(batch[0])
        return F.cross_entropy(m.net(batch[0]), batch[1])

    Path("rows").write_bytes(X.numpy().tobytes())
    net, seen = mlp(), []
    with open("rows", "rb", buffering=100) as file:
        found = saliency(Stepping(step, net=net), DataLoader(Seeking(), 16))
    assert torch.equal(torch.cat(seen), X)
    assert_explains(found, logit(net, Y), X)


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda: time.sleep(600), "no progress in 1 seconds"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "its process died"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_data_set_that_fails_in_our_process_is_taken_from_the_real_batches(mishap, cause, monkeypatch, caplog):
    class Homebound(Rows):
        def row(self, index):
            if os.getpid() != home:
                mishap()
            return X[index]

    monkeypatch.setattr("probelight.isolation.child.PATIENCE", 1)
    net, home = mlp(), os.getpid()
    assert_explains(saliency(Stepping(net=net), DataLoader(Homebound(), 16)), logit(net, Y), X)
    assert cause in caplog.text


def test_a_system_that_cannot_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    net = mlp()
    assert_explains(saliency(Stepping(net=net), batches(X, Y)), logit(net, Y), X)


def test_batches_are_no_larger_than_the_users():
    def collate(samples):
        with open("sizes.txt", "a") as file:
            print(len(samples), file=file)
        return default_collate(samples)

    fit(RepresentationMonitor(views=["dead_units"]), val=loader(Images(200), 4, collate_fn=collate))
    sizes = list(map(int, Path("sizes.txt").read_text().split()))
    assert (max(sizes), sum(sizes) > 400) == (4, True)


def test_batches_that_are_each_padded_to_their_own_length_give_the_whole_probe():
    def pad(samples):
        longest = max(len(series) for series, _ in samples)
        return default_collate([(F.pad(series, (0, 0, 0, longest - len(series))), y) for series, y in samples])

    net, data = mlp(), [(torch.randn(3 + row, 6), row % 3) for row in range(32)]
    module = Stepping(net=Model(lambda m, x: m.body(x.sum(1)), body=net))
    found = saliency(module, DataLoader(data, 4, collate_fn=pad), probe=16)
    assert len(found.index) == 16
    each_step = replace(found, values=found.values[:, 0])  # the model sums the steps
    assert_explains(each_step, logit(net, Y), torch.stack([series.sum(0) for series, _ in data]))


def test_many_samples_with_workers_and_few_open_files():
    """Each tensor from a worker holds a file open."""

    def step(m, batch):
        return F.cross_entropy(m.net(torch.stack(batch[0])), torch.stack(batch[1]))

    samples = [(image.clone(), label.clone()) for image, label in Images(600)]
    data = DataLoader(samples, 4, num_workers=1, collate_fn=lambda some: tuple(zip(*some, strict=True)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 200, limits[1]))
    try:
        running = trainer(RepresentationMonitor(views=["dead_units"]), limit_train_batches=2, limit_val_batches=2)
        running.fit(Stepping(step, net=small_cnn()), data, data)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert any(key.endswith("dead_fraction") for key in running.callback_metrics)
