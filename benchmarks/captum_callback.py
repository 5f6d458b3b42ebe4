"""What a careful user would write with Captum and OpenCV to get what ExplanationMonitor logs."""

import cv2
import lightning.pytorch as pl
import numpy as np
import torch
from captum.attr import GradientShap, LayerGradCam, Saliency
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn import functional as F

from tests.support.photos import MEAN, STD


def captum_shap(model, images, labels, baselines, samples, at_once=8):
    """In equal batches of about `at_once` gradients, which is fastest on a CPU. None: Captum's one batch of all."""
    explainer = GradientShap(model)
    if at_once is None:
        return explainer.attribute(images, baselines, n_samples=samples, target=labels)
    rounds = max(samples // at_once, 1)
    maps = [
        sum(explainer.attribute(image, baselines, n_samples=samples // rounds, target=label) for _ in range(rounds))
        for image, label in zip(images.split(1), labels.split(1), strict=True)
    ]
    return torch.cat(maps) / rounds


def log_overlays(writer, tag, images, heatmaps, captions, step):
    photos = ((images.cpu().permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN)) * 255).clamp(0, 255).byte()
    levels = (heatmaps / heatmaps.amax((1, 2), keepdim=True) * 255).byte().cpu().numpy()
    overlays = []
    for photo, level, caption in zip(photos.numpy(), levels, captions, strict=True):
        colours = cv2.cvtColor(cv2.applyColorMap(level, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
        overlay = cv2.addWeighted(np.ascontiguousarray(photo), 0.4, colours, 0.6, 0)
        overlays.append(cv2.putText(overlay, caption, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255)))
    writer.add_images(tag, np.stack(overlays), step, dataformats="NHWC")


class CaptumCallback(pl.Callback):
    def __init__(self, images, labels, baselines, samples, at_once=8):
        self.probe, self.samples, self.at_once = (images, labels, baselines), samples, at_once
        self.previous = {}

    def on_validation_epoch_end(self, trainer, module):
        with isolate_rng(), torch.inference_mode(False):
            images, labels, baselines = (tensor.to(module.device, copy=True) for tensor in self.probe)
            with torch.no_grad():
                confidence, predictions = module(images).softmax(1).max(1)
            cam = LayerGradCam(module, module.net.layer4).attribute(images, labels, relu_attributions=True)
            saliency = Saliency(module).attribute(images, labels, abs=False)
            shap = captum_shap(module, images, labels, baselines, self.samples, self.at_once)
        self.values = {"gradcam": cam[:, 0].detach(), "saliency": saliency, "shap": shap.detach()}
        heatmaps = {
            "gradcam": F.interpolate(cam.detach(), images.shape[2:], mode="bilinear")[:, 0],
            "saliency": saliency.abs().amax(1),
            "shap": shap.detach().sum(1).abs(),
        }
        captions = [f"{a} > {b} {c:.0%}" for a, b, c in zip(labels, predictions, confidence, strict=True)]
        writer = trainer.logger.experiment
        for name, heatmap in heatmaps.items():
            log_overlays(writer, f"{name}/heatmaps", images, heatmap, captions, trainer.global_step)
            writer.add_histogram(f"{name}/histogram", self.values[name], trainer.global_step, bins=64)
            mass = heatmap.flatten(1) / heatmap.sum((1, 2))[:, None]
            ranks = torch.linspace(-1, 1, mass.shape[1], device=mass.device)
            module.log(f"{name}/entropy", torch.special.entr(mass).sum(1).mean())
            module.log(f"{name}/gini", (mass.sort(1).values @ ranks).mean())
            module.log(f"{name}/drift", (mass - self.previous.get(name, mass)).abs().sum(1).mean() / 2)
            self.previous[name] = mass
        writer.flush()
