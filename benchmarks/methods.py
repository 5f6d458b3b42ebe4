"""Every other method and statistic: ResNet-18, 4 photos at 128 px"""

import copy
from functools import partial

import captum.attr as ca
import captum.metrics
import pytorch_grad_cam
import quantus
import torch
import torchvision
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from zennit.attribution import Gradient
from zennit.composites import EpsilonPlus
from zennit.torchvision import ResNetCanonizer

from benchmarks.measuring import medians, print_table, relative_error
from benchmarks.subjects import bare_passes, frozen, labelled_photos, resnet18
from probelight import explain, metrics
from probelight.methods import (
    LIME,
    LRP,
    AblationCAM,
    DeepSHAP,
    EigenCAM,
    IntegratedGradients,
    Occlusion,
    ScoreCAM,
    SmoothGrad,
)


def main(device):
    model = torchvision.models.resnet18().eval().to(device)  # Zennit knows this class
    model.load_state_dict(resnet18(device).state_dict())
    trainable, model = copy.deepcopy(model), frozen(model)
    photos, labels = labelled_photos(model, 12, 128, device)
    x, y, background = photos[:4], labels[:4], photos[4:]
    groups = (torch.arange(128)[:, None] // 16 * 8 + torch.arange(128) // 16).to(device)
    saliency = explain(model, x, "saliency", target=y)["saliency"]

    def ours(method):
        return lambda: next(iter(explain(model, x, method, target=y).values())).values

    def each(work):
        return lambda: torch.cat([work(image[None], int(label)) for image, label in zip(x, y, strict=True)])

    def grad_cam(kind):
        own = copy.deepcopy(trainable)
        cam = kind(own, [own.layer2])
        cam.batch_size = 16
        return partial(cam, x, [ClassifierOutputTarget(one) for one in y.tolist()])

    def zennit():
        with Gradient(trainable, EpsilonPlus(canonizers=[ResNetCanonizer()])) as attributor:
            return attributor(x.clone().requires_grad_(), torch.eye(1000, device=device)[y])

    def removing(images):
        kept = (torch.rand(len(images), 64, device=device) > 0.2)[:, None, groups]
        return images * ~kept, images * kept

    flipping = quantus.PixelFlipping(features_in_step=128 * 8, perturb_baseline=0.0, disable_warnings=True)
    arrays = {"x_batch": x.cpu().numpy(), "y_batch": y.cpu().numpy(), "a_batch": saliency.values.cpu().numpy()}
    batched = {"feature_mask": groups[None, None], "perturbations_per_eval": 16}
    # Ours, the peer's name and work, whether the values must agree, and the forward and gradient passes of a sample.
    work = {
        "integrated_gradients": (
            ours(IntegratedGradients(32)),
            "Captum",
            partial(ca.IntegratedGradients(model).attribute, x, None, y, n_steps=32, internal_batch_size=16),
            True,
            0,
            32,
        ),
        "smoothgrad": (
            ours(SmoothGrad(32)),
            "Captum",
            partial(
                ca.NoiseTunnel(ca.Saliency(model)).attribute,
                x,
                nt_samples=32,
                nt_samples_batch_size=4,
                target=y,
                abs=False,
            ),
            False,
            0,
            32,
        ),
        "deeplift": (ours("deeplift"), None, None, False, 1, 1),
        "deep_shap": (ours(DeepSHAP(background)), None, None, False, 8, 8),
        "lrp": (ours(LRP()), "Zennit", zennit, False, 0, 2),
        "guided_backprop": (
            ours("guided_backprop"),
            "Captum",
            partial(ca.GuidedBackprop(model).attribute, x, y),
            True,
            0,
            1,
        ),
        "occlusion": (
            ours(Occlusion(groups)),
            "Captum",
            each(lambda image, label: ca.FeatureAblation(model).attribute(image, target=label, **batched) / 768),
            True,
            65,
            0,
        ),
        "lime": (
            ours(LIME(128, groups)),
            "Captum",
            each(lambda image, label: ca.Lime(model).attribute(image, target=label, n_samples=128, **batched)),
            False,
            128,
            0,
        ),
        "eigencam": (ours(EigenCAM("layer2")), "pytorch-grad-cam", grad_cam(pytorch_grad_cam.EigenCAM), False, 1, 0),
        "scorecam": (ours(ScoreCAM("layer2")), "pytorch-grad-cam", grad_cam(pytorch_grad_cam.ScoreCAM), False, 129, 0),
        "ablationcam": (
            ours(AblationCAM("layer2")),
            "pytorch-grad-cam",
            grad_cam(pytorch_grad_cam.AblationCAM),
            False,
            129,
            0,
        ),
        "deletion, with its control": (
            partial(metrics.Deletion().update, saliency, model, x),
            "Quantus, twice",
            lambda: [flipping(model, **arrays, device=str(device)) for _ in range(2)],
            False,
            34,
            0,
        ),
        "infidelity": (
            partial(metrics.Infidelity().update, saliency, model, x),
            "Captum",
            partial(
                captum.metrics.infidelity,
                model,
                removing,
                x,
                saliency.values,
                target=y,
                n_perturb_samples=32,
                max_examples_per_batch=16,
            ),
            False,
            33,
            0,
        ),
        "sensitivity": (
            partial(metrics.Sensitivity().update, saliency, model, x, "saliency"),
            "Captum",
            partial(
                captum.metrics.sensitivity_max,
                ca.Saliency(model).attribute,
                x,
                n_perturb_samples=8,
                max_examples_per_batch=16,
                target=y,
                abs=False,
            ),
            False,
            0,
            8,
        ),
    }
    rows = []
    for name, (own, peer, theirs, comparable, forwards, gradients) in work.items():
        assert not comparable or relative_error(own(), theirs()) < 0.02, name
        seconds = medians(
            {"ours": own, "bare": bare_passes(model, x, forwards, gradients)} | ({"peer": theirs} if peer else {}), 3
        )
        rows.append(
            [
                name,
                seconds["ours"],
                seconds["ours"] / seconds["bare"],
                peer or "none runs",
                seconds["peer"] / seconds["ours"] if peer else "",
            ]
        )
    print_table(["Work", "Seconds", "Ours / bare passes", "Peer", "Theirs / ours"], rows)
