"""GradientSHAP's error against its budget: ResNet-18, 3 photos at 128 px, 8 real baselines"""

from functools import partial

import numpy as np
import shap
import torch
from captum.attr import IntegratedGradients

from benchmarks.captum_callback import captum_shap
from benchmarks.measuring import at_error, print_table, relative_error, timed
from benchmarks.subjects import frozen, labelled_photos, resnet18
from probelight import explain
from probelight.methods import GradientSHAP
from tests.support.training import Model

BUDGETS = [16, 32, 64, 128, 256, 512, 1024]
TARGET_ERROR = 0.2


def converged(model, images, labels, baselines):
    """Expected gradients are the mean of integrated gradients over the baselines. Captum computes them."""
    integrate = partial(IntegratedGradients(model).attribute, n_steps=200, method="riemann_middle")
    each = [integrate(images, baseline[None], labels, internal_batch_size=18) for baseline in baselines]
    return torch.stack(each).mean(0)


def with_shap(model, images, labels, baselines, samples):
    def one(image, label):
        explainer = shap.GradientExplainer(
            Model(lambda m, x: m.net(x)[:, label, None], net=model), baselines, batch_size=16
        )
        return torch.tensor(explainer.shap_values(image[None], nsamples=samples, rseed=samples)[..., 0]).to(image)

    return torch.cat([one(image, int(label)) for image, label in zip(images, labels, strict=True)])


def main(device):
    model = frozen(resnet18(device))
    images, labels = labelled_photos(model, 11, 128, device)
    images, labels, baselines = images[:3], labels[:3], images[3:]
    reference = converged(model, images, labels, baselines)
    contenders = {
        "probelight": lambda n: (
            explain(model, images, GradientSHAP(n, baselines, layer="input"), target=labels)["shap"].values
        ),
        "Captum": lambda n: captum_shap(
            model, images, labels, baselines, n, at_once=16 if device.type == "cpu" else 256
        ),
        "shap": partial(with_shap, model, images, labels, baselines),
    }
    errors, seconds = ({name: [] for name in contenders} for _ in range(2))
    np.random.seed(0)
    for budget in BUDGETS:
        for name, work in contenders.items():
            values, time = timed(partial(work, budget))
            errors[name].append(relative_error(values, reference))
            seconds[name].append(time)
    print_table(["Error at samples", *BUDGETS], [[name, *errors[name]] for name in contenders])
    print()
    needed = {name: at_error(TARGET_ERROR, errors[name], seconds[name]) for name in contenders}
    print_table(
        [f"To reach {TARGET_ERROR}", "Samples", "Seconds", "Ratio"],
        [
            [name, round(at_error(TARGET_ERROR, errors[name], BUDGETS)), time, time / needed["probelight"]]
            for name, time in needed.items()
        ],
    )
