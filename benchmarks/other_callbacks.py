"""The detector and the representation monitor, with their defaults"""

import torch

from benchmarks.measuring import medians, print_table, run_seconds
from benchmarks.subjects import bare_passes, digit_reader, frozen, labelled_photos, resnet18
from probelight import RepresentationMonitor, ShortcutDetector


def row(kind, model, inputs, labels):
    """The bare passes are as many as the callback made in its last run."""
    passes = {False: 0, True: 0}

    class Counted(kind):
        def on_validation_start(self, *args):
            passes.update(dict.fromkeys(passes, 0))
            super().on_validation_start(*args)

    def count(_, args):
        passes[args[0].requires_grad and torch.is_grad_enabled()] += len(args[0])

    with model.register_forward_pre_hook(count):
        seconds = run_seconds(Counted(), model, inputs, labels)
    bare = medians({"bare": bare_passes(model, inputs[:1], passes[False], passes[True])}, repeats=1)["bare"]
    return [kind.__name__, passes[False], passes[True], bare, seconds, seconds / bare]


def main(device):
    model = frozen(resnet18(device))
    subjects = {
        "CNN, 48 px": digit_reader(device, 512),
        "ResNet-18, 224 px": (model, *labelled_photos(model, 512, 224, device)),
    }
    print_table(
        ["Model", "Callback", "Forward passes", "Gradients", "Bare passes, s", "Callback, s", "Callback / bare"],
        (
            [name, *row(kind, *subject)]
            for name, subject in subjects.items()
            for kind in (ShortcutDetector, RepresentationMonitor)
        ),
    )
