"""What GradientSHAP's background size and precision do to its error"""

import numpy as np
import torch

from benchmarks.measuring import print_table, relative_error
from benchmarks.subjects import digit_reader, frozen, labelled_photos, resnet18
from probelight import explain
from probelight.methods import GradientSHAP

SIZES = [1, 2, 4, 8, 16, 32]
POPULATION = 256


def errors(model, inputs, labels, count):
    """Against the values for a whole data set as the background, with the mean over three choices from it."""
    population = inputs[count:]

    def shap(samples, baselines, forward=None):
        return explain(
            model,
            inputs[:count],
            GradientSHAP(samples, baselines, layer="input"),
            target=labels[:count],
            forward=forward,
        )["shap"]

    def in_bfloat16(model, inputs):
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return model(inputs)

    reference = shap(8 * POPULATION, population).values
    for samples in (32, 128):
        choices = [[population[start : start + size] for start in (0, 64, 128)] for size in SIZES]
        by_size = [np.mean([relative_error(shap(samples, one).values, reference) for one in some]) for some in choices]
        full, half = shap(samples, population[:16]), shap(samples, population[:16], in_bfloat16)
        yield [samples, *by_size, float(full.sampling_error.mean()), relative_error(half.values, full.values)]


def main(device):
    model = frozen(resnet18(device))
    subjects = {
        "CNN, digits at 48 px": (*digit_reader(device, 16 + POPULATION), 16),
        "ResNet-18, photos at 96 px": (model, *labelled_photos(model, 4 + POPULATION, 96, device), 4),
    }
    print_table(
        ["Error with a background of", "Samples", *SIZES, "`sampling_error` at 16", "What bfloat16 changes"],
        [[name, *row] for name, subject in subjects.items() for row in errors(*subject)],
    )
