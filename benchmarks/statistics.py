"""Statistics of saliency maps: ResNet-18"""

from functools import partial

import captum.attr
import captum.metrics
import numpy as np
import quantus
import torch
from pytorch_grad_cam.metrics.cam_mult_image import DropInConfidence
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget

from benchmarks.cases import LARGE, SMALL, Case, print_cases
from benchmarks.subjects import frozen, labelled_photos, torchvision_resnet18
from probelight import ExplanationMonitor, explain, metrics


def cases(model, x, y):
    maps, size, device = explain(model, x, "saliency", target=y)["saliency"], x.shape[-1], x.device
    saliency = captum.attr.Saliency(model).attribute
    patch = torch.arange(size, device=device) * 8 // size
    objects = ((patch[:, None] - 3).abs() < 3) & (patch > 1)
    arrays = {
        "x_batch": x.cpu().numpy(),
        "y_batch": y.cpu().numpy(),
        "a_batch": maps.heatmap[:, None].cpu().numpy(),
        "s_batch": objects.expand(len(x), 1, -1, -1).cpu().numpy(),
        "device": str(device),
    }

    def case(kind, *given, theirs, **about):
        statistic = kind()

        def ours():
            return statistic(maps, *given).view(1, 1).cpu()

        return Case(
            ours,
            lambda: ExplanationMonitor("saliency", len(x), metrics=kind(), masks=objects, faithfulness=False),
            theirs=theirs,
            **about,
        )

    def with_quantus(kind, scale=1.0, **options):
        return lambda: torch.tensor([[np.mean(kind(disable_warnings=True, **options)(model, **arrays)) / scale]])

    def flipping_twice():  # in 12 steps, as 16 do not fit its checks
        for _ in range(2):
            flipping = quantus.PixelFlipping(features_in_step=size**2 // 4, perturb_baseline=0.0, disable_warnings=True)
            flipping(model, **arrays | {"a_batch": maps.values.cpu().numpy()})

    def removing(images):
        kept = (torch.rand(len(images), 64, device=device) > 0.2)[:, None, patch[:, None] * 8 + patch]
        return images * ~kept, images * kept

    def dropping():
        scaled = (maps.heatmap / maps.heatmap.amax((1, 2), keepdim=True)).cpu().numpy()
        return DropInConfidence()(x, scaled, list(map(ClassifierOutputSoftmaxTarget, y.tolist())), model)

    def randomising():
        def again(model, inputs, targets, **_):
            values = captum.attr.Saliency(model).attribute(
                torch.tensor(inputs).to(device), torch.tensor(targets).to(device)
            )
            return values.amax(1, keepdim=True).cpu().numpy()

        return quantus.MPRT(skip_layers=True, disable_warnings=True)(model, **arrays, explain_func=again)

    batched = {"target": y, "max_examples_per_batch": 16}
    infidelity = partial(captum.metrics.infidelity, model, removing, x, maps.values, n_perturb_samples=32, **batched)
    sensitivity = partial(captum.metrics.sensitivity_max, saliency, x, n_perturb_samples=8, abs=False, **batched)
    masks, same = objects.expand(len(x), -1, -1), {"peer": "Quantus", "agrees": True}
    return {
        "gini": case(metrics.Gini, theirs=with_quantus(quantus.Sparseness), **same),
        "entropy": case(metrics.Entropy, theirs=with_quantus(quantus.Complexity, np.log(size**2)), **same),
        "pointing_game": case(metrics.PointingGame, masks, theirs=with_quantus(quantus.PointingGame), **same),
        "mass_inside": case(metrics.MassInside, masks, theirs=with_quantus(quantus.RelevanceMassAccuracy), **same),
        "deletion, with its control": case(
            metrics.Deletion, model, x, forwards=34, peer="Quantus, twice", theirs=flipping_twice
        ),
        "insertion, with its control": case(metrics.Insertion, model, x, forwards=34, theirs=None),
        "faithfulness": case(metrics.Faithfulness, model, x, forwards=5, theirs=None),
        "average_drop": case(metrics.AverageDrop, model, x, forwards=2, peer="pytorch-grad-cam", theirs=dropping),
        "infidelity": case(metrics.Infidelity, model, x, forwards=33, peer="Captum", theirs=infidelity),
        "sensitivity": case(metrics.Sensitivity, model, x, "saliency", gradients=8, peer="Captum", theirs=sensitivity),
        "randomization": case(
            metrics.Randomization, model, x, "saliency", forwards=1, gradients=1, peer="Quantus", theirs=randomising
        ),
    }


def main(device):
    model = frozen(torchvision_resnet18(device))
    for count, size in (LARGE, SMALL):
        inputs = labelled_photos(model, count, size, device)
        chosen = {name: one for name, one in cases(model, *inputs).items() if size < 200 or one.forwards < 30}
        print_cases(f"{count} photos at {size} px", chosen, model, *inputs)
