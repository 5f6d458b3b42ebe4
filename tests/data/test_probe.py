"""Which samples are explained."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import data

from probelight import ExplanationMonitor, Probe
from tests.support.training import Classifier, Images, Logged, Runs, Stream, fit, gradient, loader, validate


def probe_of(val, probe=16, **options):
    return validate(ExplanationMonitor(["saliency"], probe, **options), val=val)["saliency"]


class Listed(Images):
    """Lists its classes, of which three are rare."""

    def __init__(self):
        super().__init__(400)
        self.answers = torch.tensor([0] * 388 + [1] * 4 + [2] * 4 + [3] * 4)
        self.targets = self.answers.tolist()


class Interleaved(Images):
    def __init__(self):
        super().__init__(192)
        self.answers = torch.arange(192) % 4


@pytest.mark.parametrize(
    "dataset",
    [Images(400), Listed(), data.Subset(Listed(), range(399, 99, -1)), Interleaved(), Stream(Images(100))],
    ids=["sorted", "rare classes", "subset", "interleaved", "sorted stream"],
)
def test_the_probe_is_spread_over_the_classes(dataset):
    assert Counter(probe_of(loader(dataset)).label.tolist()) == {0: 4, 1: 4, 2: 4, 3: 4}


@pytest.mark.parametrize(
    "sampling",
    [
        {"sampler": data.SubsetRandomSampler(range(1, 200, 4))},
        {"sampler": list(range(1, 200, 4))},
        {"sampler": data.WeightedRandomSampler((torch.arange(200) % 4 == 1).float(), 20)},
        {"batch_size": 1, "batch_sampler": [list(range(start, 200, 20)) for start in range(1, 20, 4)]},
    ],
)
def test_probe_and_background_hold_only_what_the_sampler_covers(sampling):
    dataset = Logged(200)
    found = validate(ExplanationMonitor(), val=loader(dataset, **sampling))["shap"]
    assert len(set(found.index.tolist())) == 16
    assert {index % 4 for index in dataset.read} == {1}


def test_choosing_neither_decodes_the_set_nor_iterates_the_loader():
    iterated, dataset = [], Logged(5000)

    class Loader(data.DataLoader):
        def __iter__(self):
            iterated.append(self)
            return super().__iter__()

    validate(ExplanationMonitor(), val=Loader(dataset, 8), limit_val_batches=1)
    assert len(iterated) == 1
    # Validation's batch, the candidates, the chosen, and what shows that we read as the loader does.
    assert len(dataset.read) == 8 + 48 + 32 + (8 + 2)


@pytest.mark.parametrize("source", ["torch", "own generator", "entropy"])
def test_the_probe_is_fixed_under_shuffling_and_random_transforms(source):
    class Noisy(Images):
        rng = None

        def __getitem__(self, index):
            noise = torch.rand(()) if source == "torch" else (self.rng or np.random.default_rng()).random()
            return self.images[index] + noise, self.answers[index]

    dataset, monitor = Noisy(), ExplanationMonitor()
    dataset.rng = np.random.default_rng(0) if source == "own generator" else None
    model, runs = Classifier(), Runs(monitor)
    model.net[1] = nn.Identity()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0)
    fit(monitor, runs, model=model, val=loader(dataset, shuffle=True), max_epochs=2)
    for later in runs.maps[1:]:
        assert torch.equal(later["shap"].values, runs.maps[0]["shap"].values)


def test_shap_compares_with_real_samples_outside_the_probe():
    model, dataset = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(360, 4))), Images(24)
    found = validate(ExplanationMonitor(["shap"]), model, loader(dataset))["shap"]
    outside = sorted(set(range(24)) - set(found.index.tolist()))
    weights = model.net[1].weight.detach()[found.label].view(16, 3, 12, 10)
    assert_close(found.values, weights * (dataset.images[found.index] - dataset.images[outside].mean(0)))


@pytest.mark.parametrize("val", [loader(), loader(Stream(Images()))], ids=["indexed", "stream"])
@pytest.mark.parametrize("probe", [Probe(indices=[9, 2]), Probe(batch=Images()[[9, 2]])], ids=["indices", "batch"])
def test_the_probe_gets_validations_batch_transforms_once(val, probe):
    class Transforming(Classifier):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0].mul_(3), batch[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].flip(-1) if self.trainer.training else batch[0] - 1, batch[1]

    model, monitor = Transforming(), ExplanationMonitor(["saliency"], probe)
    images, labels = Images()[[9, 2]]
    before, runs = gradient(model.eval(), images * 3 - 1, labels), Runs(monitor)
    fit(monitor, runs, model=model.train(), val=val)
    assert_close(runs.maps[0]["saliency"].values, before)
    assert_close(runs.maps[1]["saliency"].values, gradient(model.eval(), images * 3 - 1, labels))


def test_named_probes_and_several_loaders():
    model, first, second = Classifier(), Images(), Images(20, seed=5)
    monitor = ExplanationMonitor(["saliency"], {"easy": 4, "hard": Probe(indices=[3, -1], loader=1)})
    logged = fit(monitor, model=model, val=[loader(first), loader(second)]).callback_metrics
    assert {"xai/easy/saliency/gini", "xai/hard/saliency/drift", "xai/seconds"} <= logged.keys()
    assert monitor.latest["hard/saliency"].index.tolist() == [3, 19]
    for name, dataset in (("easy", first), ("hard", second)):
        found = monitor.latest[f"{name}/saliency"]
        assert_close(found.values, gradient(model.eval(), *dataset[found.index]))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Stream], ids=["indexed", "stream"])
def test_a_set_smaller_than_the_probe(size, wrap):
    found = validate(ExplanationMonitor(), val=loader(wrap(Images(size)), 2))["shap"]
    assert sorted(found.index.tolist()) == list(range(size))
    assert (found.heatmap.sum((1, 2)) > 0).all()


def test_a_streams_probe_is_copied_before_the_step_edits_the_batch():
    class Editing(Classifier):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            batch[0].zero_()

    model = Editing()
    found = validate(ExplanationMonitor(["saliency"]), model, loader(Stream(Images())))["saliency"]
    assert_close(found.values, gradient(model.eval(), *Images()[found.index]))


def test_a_mixed_stream_keeps_the_probe_of_the_sanity_check():
    monitor = ExplanationMonitor(["saliency"])
    runs = Runs(monitor)
    fit(monitor, runs, val=loader(Stream(Interleaved())), max_epochs=2)
    assert all(torch.equal(maps["saliency"].index, runs.maps[0]["saliency"].index) for maps in runs.maps)
    assert "xai/saliency/drift" in runs.scalars[0]


def test_a_sorted_stream_replaces_it_once_and_says_so(caplog):
    monitor = ExplanationMonitor(["saliency"])
    runs = Runs(monitor)
    fit(monitor, runs, val=loader(Stream(Images(100))), max_epochs=3)
    assert [len(maps["saliency"].label.unique()) for maps in runs.maps] == [1, 4, 4, 4]
    assert caplog.text.count("taken again") == 1


def test_a_batch_without_labels_explains_the_prediction():
    found = probe_of(loader(), Probe(batch=Images().images[:2]))
    assert found.label is None
    assert_close(found.target, found.prediction)


def test_with_workers_the_data_set_is_never_read_in_the_main_process():
    class Lazy(Images):
        def __getitem__(self, index):
            assert data.get_worker_info() is not None
            return super().__getitem__(index)

    assert len(probe_of(loader(Lazy(), num_workers=1)).index) == 16
