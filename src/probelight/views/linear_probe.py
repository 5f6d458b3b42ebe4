"""Linear probes of the watched layers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.rows import sent, widest
from probelight.views.base import Snapshot, TooFewSamplesError, View
from probelight.views.embedding import principal_components

PER_CLASS = 4
PENALTIES = [10.0**power for power in range(-2, 5)]


class LinearProbe(View):
    """How well a linear classifier reads the labels from each layer, on samples that it was not fitted to."""

    name = "linear_probe"
    fewest_samples = 64

    def show(self, snapshot: Snapshot) -> None:
        rows, labels = snapshot.classes()
        present, classes = labels.unique(return_inverse=True)
        count = len(present)
        if count < 2:
            raise TooFewSamplesError(2, count, "classes")
        if len(rows) < PER_CLASS * count:
            raise TooFewSamplesError(PER_CLASS * count, len(rows), f"samples for {count} classes")
        order = classes.argsort(stable=True)
        for layer, features in snapshot.features.items():
            inputs = widest(features.mean)
            inputs, answers = inputs[sent(rows[order], inputs.device)], sent(classes[order], inputs.device)
            # Every other sample of each class, so that both halves have all classes.
            right = [
                ridge_predictions(inputs[start::2], answers[start::2], count, inputs[1 - start :: 2])
                == answers[1 - start :: 2]
                for start in (0, 1)
            ]
            snapshot.log(f"{layer.name}/probe_accuracy", sum(half.double().mean() for half in right) / 2)


def ridge_predictions(inputs: Tensor, answers: Tensor, classes: int, unseen: Tensor) -> Tensor:
    """The classes of `unseen`, by a ridge classifier of standardised `inputs` with the best leave-one-out penalty."""
    mean, deviation = inputs.mean(0), inputs.std(0, correction=0)
    inputs, unseen = ((x - mean) / deviation.where(deviation > 1e-12 * mean.abs(), 1) for x in (inputs, unseen))
    targets = F.one_hot(answers, classes).to(inputs)
    centred = targets - targets.mean(0)
    components = principal_components(inputs)
    variances, pull = components.square().sum(0), components.T @ centred
    penalties = sent(torch.tensor(PENALTIES, dtype=inputs.dtype), inputs.device)
    shrunk = 1 / (variances + penalties[:, None])
    residuals = centred - (components * shrunk[:, None]) @ pull
    leverage = shrunk @ components.square().T + 1 / len(inputs)
    best = (residuals / (1 - leverage[..., None])).square().sum((1, 2)).argmin()[None]
    # A ridge's weights are the inputs times its residuals, over its penalty.
    return (unseen @ (inputs.T @ residuals[best][0]) / penalties[best] + targets.mean(0)).argmax(1)
