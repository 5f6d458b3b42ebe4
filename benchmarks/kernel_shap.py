"""KernelSHAP's error against exact values: a CNN trained on the demo's digits, 8 images at 48 px, 12 patches"""

from functools import partial

import captum.attr
import numpy as np
import shap
import torch

from benchmarks.measuring import at_error, medians, print_table, relative_error
from benchmarks.subjects import digit_reader
from probelight import explain
from probelight.methods import KernelSHAP
from probelight.methods.coalitions.design import design

BUDGETS = [32, 64, 128, 256, 512, 1024, 2048]
TARGET_ERROR = 0.1


def main(device):
    model, images, labels = digit_reader(device, 8)
    groups = (torch.arange(48)[:, None] // 16 * 4 + torch.arange(48) // 12).to(device)

    def by_group(values):
        return torch.stack([values[..., groups == number].sum((1, 2)) for number in range(12)], 1).cpu()

    def ours(budget, seed=0):
        design.cache_clear()  # choosing the coalitions counts, as drawing them does for the peers
        return by_group(
            explain(model, images, KernelSHAP(budget, groups), target=labels, seed=seed)["kernel_shap"].values
        )

    def with_captum(budget, seed=0):
        torch.manual_seed(seed)
        options = {
            "feature_mask": groups[None, None],
            "n_samples": budget,
            "perturbations_per_eval": 128,
            "return_input_shape": False,
        }
        attribute = partial(captum.attr.KernelShap(model).attribute, **options)
        return torch.cat(
            [attribute(image[None], target=int(label)) for image, label in zip(images, labels, strict=True)]
        ).cpu()

    def with_shap(budget, seed=0):
        np.random.seed(seed)

        @torch.no_grad()
        def score(image, label, kept):
            masks = torch.tensor(kept, dtype=torch.float32, device=device)
            return (
                torch.cat([model(image * part[:, None, groups])[:, label] for part in masks.split(128)]).cpu().numpy()
            )

        explainers = [
            shap.KernelExplainer(partial(score, *pair), np.zeros((1, 12))) for pair in zip(images, labels, strict=True)
        ]
        return torch.tensor(
            np.stack([one.shap_values(np.ones(12), nsamples=budget, l1_reg=False, silent=True) for one in explainers])
        )

    exact = with_shap(2**12).float()
    assert relative_error(ours(2**12), exact) < 1e-3
    contenders, rows = {"probelight": ours, "shap": with_shap, "Captum": with_captum}, []
    timings = [medians({name: partial(work, budget) for name, work in contenders.items()}, 9) for budget in BUDGETS]
    for name, work in contenders.items():
        errors = [np.mean([relative_error(work(budget, seed), exact) for seed in range(3)]) for budget in BUDGETS]
        rows.append([name, *errors, at_error(TARGET_ERROR, errors, [seconds[name] for seconds in timings])])
    header = ["Error at passes", *BUDGETS, f"Seconds to {TARGET_ERROR}", "Ratio"]
    print_table(header, [[*row, row[-1] / rows[0][-1]] for row in rows])
