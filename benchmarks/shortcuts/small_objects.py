"""How soon ShortcutDetector finds planted marks beside small objects, with and without masks, and if it alarms without.

The thresholds were fixed on the `tuning` runs. The `report` runs have other seeds, class pairs and data sets. A model
relies on a shortcut from the first validation at which dealing the shortcut out at random costs 20 points of accuracy.
"""

import argparse
import logging
import multiprocessing
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import print_table
from benchmarks.shortcuts import images, records
from probelight import ShortcutDetector
from tests.support.training import Classifier, trainer

RELIANCE = 0.2
EPOCHS = 7
LATE = 3
TEN = tuple(range(10))
CLEAN = ("clean", "unrelated")
FIXED = ("corner", "centre", "watermark", "late")


@dataclass(frozen=True)
class Case:
    data: str
    classes: tuple
    kind: str
    model: str
    declared: bool = False


def cases(part):
    if part == "tuning":
        pairs = [
            ("fashion", (1, 3)),
            ("fashion", (0, 6)),
            ("digits", (0, 1)),
            ("digits", (5, 6)),
            ("blocks", (0, 1)),
            ("blocks", (3, 8)),
        ]
        grey, colour = [("fashion", TEN), ("fashion", (0, 6))], [("digits on photos", TEN)]
        tables, texts = [("wine", (0, 1, 2)), ("iris", (0, 1)), ("iris", (1, 2))], [("compound", "types")]
    else:
        pairs = [("fashion", x) for x in ((1, 4), (2, 4), (7, 9), (3, 8), (0, 3))]
        pairs += [("digits", (1, 7)), ("digits", (4, 9)), ("blocks", (2, 6)), ("blocks", TEN)]
        grey = [("fashion", (2, 4)), ("fashion", (0, 2, 4, 6)), ("fashion", (5, 7, 9))]
        colour = [("fashion on photos", (0, 2, 4, 6)), ("fashion on photos", TEN), ("digits on photos", (1, 4, 7, 9))]
        tables = [("breast_cancer", (0, 1)), ("iris", (0, 1, 2)), ("diabetes", (0, 1)), ("digits", TEN)]
        texts = [("specialnames", "compound"), ("specialnames", "types", "compound"), ("debugger", "formatstrings")]
    found = [Case(*pair, "clean", model) for pair in pairs for model in ("flat", "pool", "mlp")]
    if part == "tuning":  # the hardest clean runs, with more seeds
        found += [Case(*pair, "clean", "pool") for pair in pairs[2:] * 4]
    else:
        found += [Case("photos", tuple(range(6)), kind, "pool") for kind in CLEAN]
        found += [Case("digits on photos", TEN, "clean", "pool")]
    for turn, source in enumerate(grey + colour):
        models = ("flat", "pool")
        found += [Case(*source, kind, "pool", declared) for kind in CLEAN for declared in (False, True)]
        found += [Case(*source, kind, model) for kind in (*FIXED, "half") for model in models]
        hard = ("moving", "tint", "background")
        found += [
            Case(*source, kind, models[(turn + n) % 2] if n else "pool", declared)
            for n, kind in enumerate(hard)
            for declared in (False, True)
        ]
        found += [Case(*source, "half", "pool", True), Case(*source, "one class", "pool")]
    for model, sources in (("table", tables), ("text", texts)):
        found += [
            Case(str(s[0]), s[1] if model == "table" else s, kind, model, declared)
            for s in sources
            for kind in (*CLEAN, model)
            for declared in (False, True)
        ]
    return found


def prepare(case):
    """The labels, a function from codes to inputs, the masks, the model and what to declare."""
    if case.model == "table":
        columns, labels = records.table(case.data, case.classes)
        noise, width = 0.05 * torch.randn(len(labels)), columns.shape[1] + (case.kind != "clean")
        net = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, len(case.classes)))
        plant = (
            (lambda codes: columns)
            if case.kind == "clean"
            else lambda codes: records.with_column(columns, codes, noise)
        )
        return labels, plant, torch.zeros(len(labels), 1, 1), net, list(range(columns.shape[1]))
    if case.model == "text":
        ids, labels = records.passages(case.classes)
        places = torch.randint(records.LENGTH, (len(ids), 1))
        plant = (lambda codes: ids) if case.kind == "clean" else lambda codes: ids.scatter(1, places, codes[:, None])
        return (
            labels,
            plant,
            torch.zeros(len(labels), 1, 1),
            records.BagOfWords(len(case.classes)),
            ids.unique().tolist(),
        )
    pictures = images.load(case.data, case.classes, 2000)
    planter, (_, channels, side, _) = images.Planter(case.kind, pictures), pictures.images.shape
    net = images.network(case.model, channels, side, len(case.classes))
    return pictures.labels, lambda codes: planter(codes)[0], planter(pictures.labels)[1], net, 2


def run(case, seed):
    """The first epoch of reliance, that of the first finding, and the highest score."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    labels, plant, masks, net, expected = prepare(case)
    telling, dealt = plant(labels), plant(labels[torch.randperm(len(labels))])
    inputs = (dealt if case.kind in ("unrelated", "late") else telling).clone()
    held_out, relied, scores = min(400, len(labels) * 2 // 5), [], []

    class Truth(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if case.kind == "late" and trainer.current_epoch == LATE:
                inputs.copy_(telling)

        def on_validation_end(self, trainer, module):
            right = [(module(x[:held_out]).argmax(1) == labels[:held_out]).float().mean() for x in (telling, dealt)]
            relied.append(bool(right[0] - right[1] >= RELIANCE))
            scores.append(float(trainer.callback_metrics["xai/shortcut/score"]))
            trainer.should_stop |= bool(detector.findings)

    class Model(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 3e-3 if inputs.ndim > 2 else 2e-2)

    detector = ShortcutDetector(expected if case.declared else None, on_error="raise", seed=seed)
    train, val = (
        TensorDataset(inputs[rows], labels[rows], masks[rows]) for rows in (slice(held_out, None), slice(held_out))
    )
    with tempfile.TemporaryDirectory() as folder:
        running = trainer(detector, Truth(), max_epochs=EPOCHS, num_sanity_val_steps=0, default_root_dir=folder)
        running.fit(Model(net), DataLoader(train, 32 if inputs.ndim > 2 else 8, shuffle=True), DataLoader(val, 400))
    return (
        relied.index(True) if any(relied) else None,
        detector.findings[0].epoch if detector.findings else None,
        max(scores),
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortcuts.small_objects", description=__doc__)
    parser.add_argument("part", choices=["report", "tuning"], nargs="?", default="report")
    part = parser.parse_args().part
    chosen, first_seed = cases(part), 1000 * (part == "report")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(run, chosen, range(first_seed, first_seed + len(chosen))))
    rows = defaultdict(lambda: [0, 0, 0, 0])
    for case, (relied, found, score) in zip(chosen, results, strict=True):
        family = case.model if case.model in ("table", "text") else "images"
        row = rows[family, case.kind, case.declared]
        too_early = case.kind == "late" and found is not None and found < LATE
        false_alarm = too_early or (case.kind in CLEAN and found is not None)
        # Reliance that begins in the last epoch has not had its two validations.
        due = case.kind not in CLEAN and (found is not None or (relied is not None and relied < EPOCHS - 1))
        in_time = due and found is not None and not too_early and (relied is None or found <= relied + 1)
        for place, count in enumerate((1, due, in_time, false_alarm)):
            row[place] += count
        if false_alarm or due != in_time:
            print(
                "False alarm" if false_alarm else "Missed", f"{case}: relied {relied}, found {found}, score {score:.2f}"
            )
    header = ["Data", "Shortcut", "Declared", "Runs", "Relied on or found", "Found in time", "False alarms"]
    print_table(header, [[*key, *row] for key, row in sorted(rows.items())])


if __name__ == "__main__":
    main()
