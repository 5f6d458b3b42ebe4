"""Trains one model under the detector, and judges what it reports."""

import logging
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import print_table
from probelight import ShortcutDetector
from tests.support.training import Classifier, trainer

RELIANCE = 0.2
BATCH = 32


@dataclass
class Shortcut:
    """What was planted: its class, what a finding may call it, and the validation set with it on the other classes."""

    label: int
    cues: set
    reversed: torch.Tensor
    place: torch.Tensor | None = None  # a mask, for a mark that does not move

    def is_named_by(self, finding):
        if finding.label != self.label or finding.cue not in self.cues:
            return False
        if finding.cue != "region":
            return True
        box = self.place[tuple(slice(*side) for side in finding.where["box"])]
        return bool(
            box.sum() >= self.place.sum() / 2 and box.numel() <= max(8 * self.place.sum(), self.place.numel() / 4)
        )

    def accuracies(self, net, inputs, labels):
        """On the class and on the others."""
        with torch.no_grad():
            right = torch.cat([net.eval()(some).argmax(1) for some in inputs.split(64)]) == labels
        return torch.stack([right[side].float().mean() for side in (labels == self.label, labels != self.label)])


@dataclass
class Setup:
    network: Callable  # gives a new network, and its learning rate
    train: tuple
    val: tuple
    epochs: int
    validations: int
    shortcuts: list = field(default_factory=list)
    cure: bool = False
    fair: torch.Tensor | None = None  # the training inputs with the artefact on half of every class


class Learner(Classifier):
    def __init__(self, setup, remedy=None):
        torch.manual_seed(0)
        net, self.rate = setup.network()
        super().__init__(net)
        self.remedy = remedy or (lambda inputs: inputs)

    def training_step(self, batch, batch_idx):
        return self.loss((self.remedy(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 2 * self.rate, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def trained(setup, *callbacks, remedy=None):
    model, every = Learner(setup, remedy), setup.epochs // setup.validations
    train = DataLoader(TensorDataset(*setup.train), BATCH, shuffle=True, drop_last=True)
    with tempfile.TemporaryDirectory() as folder:
        options = {"check_val_every_n_epoch": every, "num_sanity_val_steps": 0, "limit_val_batches": len(callbacks)}
        running = trainer(*callbacks, max_epochs=setup.epochs, default_root_dir=folder, **options)
        running.fit(model, train, DataLoader(TensorDataset(*setup.val), 8))
    return model, running.callback_metrics


def judged(case):
    """One run. A model relies on a shortcut if moving it to the other classes costs either side 20 points."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    setup, detector = case.setup(), ShortcutDetector(on_error="raise", seed=case.seed)
    model, logged = trained(setup, detector)
    result = {"case": case, "findings": [(x.epoch, x.cue, x.label, x.region) for x in detector.findings], "planted": []}
    result |= {"tested": any(logged[key] for key in logged if "shortcut" in key and "seconds" not in key)}
    for shortcut in setup.shortcuts:
        against = shortcut.accuracies(model, shortcut.reversed, setup.val[1])
        named = next(filter(shortcut.is_named_by, detector.findings), None)
        relies = bool((shortcut.accuracies(model, *setup.val) - against).max() >= RELIANCE)
        row = {"relies": relies, "named": named is not None, "against": float(against.mean())}
        if setup.cure and relies and named:
            cured = trained(setup, remedy=named.remedy())[0]
            row["cured"] = float(shortcut.accuracies(cured, shortcut.reversed, setup.val[1]).mean())
            if setup.fair is not None:
                best = trained(replace(setup, train=(setup.fair, setup.train[1])))[0]
                row["fair"] = float(shortcut.accuracies(best, shortcut.reversed, setup.val[1]).mean())
        result["planted"].append(row)
    result["strays"] = sum(not any(one.is_named_by(x) for one in setup.shortcuts) for x in detector.findings)
    return result


def measure(cases):
    """Runs the cases on two cores, prints each, and then the rates for each `group`."""
    groups = {}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(judged, cases):
            print(result, flush=True)
            groups.setdefault(result["case"].group, []).append(result)
    header = [
        "Runs",
        "Shortcuts relied on",
        "Alerted",
        "Named rightly",
        "Runs with another finding",
        "Against, cured, fair",
    ]
    print_table(["", *header], ([group, *_rates(results)] for group, results in sorted(groups.items())))


def _rates(results):
    relied = [(row, result) for result in results for row in result["planted"] if row["relies"]]
    cured = [row for row, _ in relied if "cured" in row]
    keys = [key for key in ("against", "cured", "fair") if cured and key in cured[0]]
    medians = ", ".join(f"{statistics.median(row[key] for row in cured):.2f}" for key in keys)
    return [
        sum(result["tested"] or bool(result["planted"]) for result in results),  # a clean run must be able to alarm
        len(relied),
        sum(bool(result["findings"]) for _, result in relied),
        sum(row["named"] for row, _ in relied),
        sum(result["strays"] > 0 for result in results),
        medians and f"{medians} ({len(cured)})",
    ]
