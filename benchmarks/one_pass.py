"""One-pass methods: ResNet-18, 16 photos at 224 px"""

import copy

import captum.attr
import pytorch_grad_cam
import torch
import torchcam.methods
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

from benchmarks.measuring import medians, print_table
from benchmarks.subjects import bare_passes, labelled_photos, resnet18
from probelight import explain

CAMS = {
    "gradcam": "GradCAM",
    "gradcampp": "GradCAMPlusPlus",
    "xgradcam": "XGradCAM",
    "hirescam": "HiResCAM",
    "layercam": "LayerCAM",
}
# TorchCAM has no HiResCAM, and its Grad-CAM++ computes something else.
IN_TORCHCAM = ["gradcam", "xgradcam", "layercam"]


def main(device):
    model = resnet18(device)
    images, labels = labelled_photos(model, 16, 224, device)

    def in_halves(work):
        return lambda: torch.cat([work(*part) for part in zip(images.split(8), labels.split(8), strict=True)])

    def with_grad_cam(name):
        own = copy.deepcopy(model)
        cam = getattr(pytorch_grad_cam, CAMS[name])(own, [own.layer4])
        return in_halves(lambda x, y: torch.tensor(cam(x, [ClassifierOutputTarget(one) for one in y.tolist()])))

    def with_torchcam(name):
        own = copy.deepcopy(model)
        cam = getattr(torchcam.methods, CAMS[name])(own, "layer4")
        return in_halves(lambda x, y: cam(y.tolist(), own(x), normalized=False)[0])

    peers = {("pytorch-grad-cam", name): with_grad_cam(name) for name in CAMS}
    peers |= {("TorchCAM", name): with_torchcam(name) for name in IN_TORCHCAM}
    peers["Captum", "saliency"] = in_halves(lambda x, y: captum.attr.Saliency(model).attribute(x, y, abs=False))
    peers["Captum", "input_x_gradient"] = in_halves(lambda x, y: captum.attr.InputXGradient(model).attribute(x, y))
    names = ["saliency", "input_x_gradient", *CAMS]
    ours = explain(model, images, names, target=labels)
    for (peer, name), work in peers.items():
        if peer == "pytorch-grad-cam":  # it returns enlarged maps from 0 to 1
            both = torch.stack([work().flatten(1), ours[name].heatmap.flatten(1).cpu()], 1)
            assert min(torch.corrcoef(pair)[0, 1] for pair in both) > 0.99, name
        else:
            assert (work() - ours[name].values).norm() < 0.02 * ours[name].values.norm(), (peer, name)

    own = {
        key: lambda key=key: explain(model, images, names if key == "all" else key, target=labels)
        for key in ("all", "saliency", "gradcam")
    }
    seconds = medians(peers | own | {"forward": bare_passes(model, images, forwards=1)})
    summed = sum(min(time for key, time in seconds.items() if key[1:] == (name,)) for name in names)
    print_table(
        ["Work", "Seconds", "Compared with", "Seconds", "Theirs / ours"],
        [
            [work, seconds[key], other, time, time / seconds[key]]
            for work, key, other, time in [
                ("All seven", "all", "the fastest peer for each, summed", summed),
                ("All seven", "all", "our saliency alone", seconds["saliency"]),
                ("Grad-CAM", "gradcam", "a bare forward pass", seconds["forward"]),
                ("Grad-CAM", "gradcam", "pytorch-grad-cam", seconds["pytorch-grad-cam", "gradcam"]),
                ("Grad-CAM", "gradcam", "TorchCAM", seconds["TorchCAM", "gradcam"]),
            ]
        ],
    )
