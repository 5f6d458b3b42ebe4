"""Every other method: ResNet-18, and ViT-S/16 for attention"""

import copy
from functools import partial

import captum.attr as ca
import pytorch_grad_cam
import timm
import torch
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from zennit.attribution import Gradient
from zennit.composites import EpsilonPlus
from zennit.torchvision import ResNetCanonizer

from benchmarks.cases import LARGE, SMALL, Case, print_cases
from benchmarks.subjects import frozen, labelled_photos, resnet18_for_captum, torchvision_resnet18
from probelight import Explainer, ExplanationMonitor, explain
from probelight.methods import (
    LIME,
    AblationCAM,
    DeepSHAP,
    EigenCAM,
    IntegratedGradients,
    Occlusion,
    ScoreCAM,
    SmoothGrad,
)


class Cases:
    def __init__(self, model, inputs, labels):
        self.trainable, self.model, self.x, self.y = copy.deepcopy(model), frozen(model), inputs, labels

    def case(self, method, **about):
        explainer, once = Explainer(self.model, method), partial(explain, self.model, self.x, method, target=self.y)

        def ours():
            return next(iter(explainer(self.x, target=self.y).values())).values

        return Case(ours, lambda: ExplanationMonitor(method, len(self.x), faithfulness=False), once=once, **about)

    def in_batches(self, work, size=8):
        return lambda: torch.cat([work(*part) for part in zip(self.x.split(size), self.y.split(size), strict=True)])

    def captum(self, attribution, size=8, **options):
        return {
            "peer": "Captum",
            "theirs": self.in_batches(lambda x, y: attribution.attribute(x, target=y, **options), size),
        }

    def grad_cam(self, kind, layer):
        own = copy.deepcopy(self.trainable)
        cam = kind(own, [own.get_submodule(layer)])
        cam.batch_size = 16
        work = self.in_batches(lambda x, y: torch.tensor(cam(x, list(map(ClassifierOutputTarget, y.tolist())))))
        return {"peer": "pytorch-grad-cam", "theirs": work}

    def zennit(self, x, y):
        with Gradient(self.trainable, EpsilonPlus(canonizers=[ResNetCanonizer()])) as attributor:
            return attributor(x.clone().requires_grad_(), torch.nn.functional.one_hot(y, 1000).float())[1]

    def cheap(self):
        model, unshared = self.model, resnet18_for_captum(self.x.device)
        guided_cam = self.captum(ca.GuidedGradCam(model, model.layer4), interpolate_mode="bilinear")
        return {
            "deeplift": self.case("deeplift", forwards=1, gradients=1, **self.captum(ca.DeepLift(unshared), 4)),
            "lrp": self.case("lrp", gradients=2, peer="Zennit", theirs=self.in_batches(self.zennit)),
            "guided_backprop": self.case(
                "guided_backprop", gradients=1, agrees=True, **self.captum(ca.GuidedBackprop(model))
            ),
            "deconvnet": self.case("deconvnet", gradients=1, agrees=True, **self.captum(ca.Deconvolution(unshared))),
            "guided_gradcam": self.case("guided_gradcam", forwards=1, gradients=1, agrees=True, **guided_cam),
            "eigencam": self.case(
                EigenCAM(model.layer2), forwards=1, **self.grad_cam(pytorch_grad_cam.EigenCAM, "layer2")
            ),
        }

    def costly(self, background):
        model, unshared = self.model, resnet18_for_captum(self.x.device)
        patch = torch.arange(self.x.shape[-1], device=self.x.device) * 8 // self.x.shape[-1]
        groups = patch[:, None] * 8 + patch
        masks = {"size": 1, "feature_mask": groups[None, None], "perturbations_per_eval": 16}
        steps = self.captum(ca.IntegratedGradients(model), n_steps=32, internal_batch_size=16)
        noise = self.captum(ca.NoiseTunnel(ca.Saliency(model)), nt_samples=32, nt_samples_batch_size=4, abs=False)
        deep_shap = self.captum(ca.DeepLiftShap(unshared), 1, baselines=background)
        per_group = self.captum(ca.FeatureAblation(model), **masks)
        ablation = per_group | {"theirs": lambda: per_group["theirs"]() / (self.x[0].numel() / 64)}
        score_cam, ablation_cam = (
            self.grad_cam(kind, "layer2") for kind in (pytorch_grad_cam.ScoreCAM, pytorch_grad_cam.AblationCAM)
        )
        return {
            "integrated_gradients": self.case(IntegratedGradients(32), gradients=32, agrees=True, **steps),
            "smoothgrad": self.case(SmoothGrad(32), gradients=32, **noise),
            "deep_shap": self.case(DeepSHAP(background), forwards=8, gradients=8, **deep_shap),
            "occlusion": self.case(Occlusion(groups), forwards=65, agrees=True, **ablation),
            "lime": self.case(LIME(128, groups), forwards=128, **self.captum(ca.Lime(model), n_samples=128, **masks)),
            "scorecam at layer2": self.case(ScoreCAM(model.layer2), forwards=129, **score_cam),
            "ablationcam at layer2": self.case(AblationCAM(model.layer2), forwards=129, **ablation_cam),
            "ablationcam at layer4": self.case(
                "ablationcam", forwards=513, **self.grad_cam(pytorch_grad_cam.AblationCAM, "layer4")
            ),
        }

    def attention(self):
        return {
            "attention": self.case("attention", forwards=1),
            "attention_rollout": self.case("attention_rollout", forwards=1),
            "attention_relevance": self.case("attention_relevance", gradients=1),
        }


def main(device):
    for count, size in (LARGE, SMALL):
        title, model = f"{count} photos at {size} px", torchvision_resnet18(device)
        photos, labels = labelled_photos(model, count + 8, size, device)
        inputs = photos[:count], labels[:count]
        cases = Cases(model, *inputs)
        print_cases(title, cases.cheap() | (cases.costly(photos[count:]) if size < 200 else {}), model, *inputs)
        model = timm.create_model("vit_small_patch16_224", img_size=size).eval().to(device)
        print_cases(title, Cases(model, *inputs).attention(), model, *inputs)
