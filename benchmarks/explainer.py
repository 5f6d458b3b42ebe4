"""A kept Explainer, and `explain`, beside Captum on ResNet-18"""

from functools import partial

import captum.attr
import torch
from torch.testing import assert_close

from benchmarks.captum_callback import captum_shap
from benchmarks.measuring import medians, print_table
from benchmarks.subjects import labelled_photos, resnet18_for_captum
from probelight import Explainer, explain
from probelight.methods import GradientSHAP


def one_pass_peers(model):
    def with_captum(kind, *layer, **options):
        return lambda x, y: kind(model, *layer).attribute(x.detach().requires_grad_(), target=y, **options)

    return {
        "gradcam": with_captum(captum.attr.LayerGradCam, model.layer4, relu_attributions=True),
        "saliency": with_captum(captum.attr.Saliency, abs=False),
        "input_x_gradient": with_captum(captum.attr.InputXGradient),
        "guided_backprop": with_captum(captum.attr.GuidedBackprop),
        "deconvnet": with_captum(captum.attr.Deconvolution),
        "guided_gradcam": with_captum(captum.attr.GuidedGradCam, model.layer4),
        "deeplift": with_captum(captum.attr.DeepLift),
    }


def compared(name, model, method, images, labels, peer, repeats):
    work = {
        "kept": partial(Explainer(model, method), images, target=labels),
        "once": partial(explain, model, images, method, target=labels),
        "peer": partial(peer, images, labels),
    }
    seconds = medians(work, repeats)
    size = f"{len(images)} at {images.shape[-1]} px"
    return [name, size, 1000 * seconds["peer"], seconds["kept"] / seconds["peer"], seconds["once"] / seconds["peer"]]


def rows(device):
    model, on_cpu = resnet18_for_captum(device), device.type == "cpu"
    peers = one_pass_peers(model)
    for count, size, repeats in ((2, 64, 31), (16, 224, 31)):
        images, labels = labelled_photos(model, count, size, device)
        ours, theirs = explain(model, images, "gradcam", target=labels)["gradcam"], peers["gradcam"](images, labels)
        assert_close(ours.values, theirs[:, 0], atol=1e-2, rtol=0.05)
        # On a CPU, Captum is faster on many photos in smaller batches, which `methods` gives it.
        for name, peer in peers.items() if count == 2 or not on_cpu else ():
            yield compared(name, model, name, images, labels, peer, repeats)
    baselines = torch.flip(images, [2, 3])
    peer = partial(captum_shap, model, baselines=baselines, samples=32, at_once=8 if on_cpu else None)
    yield compared("shap", model, GradientSHAP(baselines=baselines), images, labels, peer, 1 if on_cpu else 9)


def main(device):
    print_table(["Method", "Photos", "Captum, ms", "A kept Explainer / Captum", "explain / Captum"], rows(device))
