"""The default SHAP's error, and its faithfulness beside Grad-CAM's, on pretrained ImageNet classifiers."""

import logging

import timm
import torch
from torch.nn import functional as F
from torchvision.transforms.functional import normalize

from benchmarks.maps.photos import command_line, random_photos
from benchmarks.measuring import print_table
from probelight import explain
from probelight.methods import GradientSHAP
from probelight.metrics import Faithfulness

TUNED_ON = [
    "resnet18.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "resnet50.a1_in1k",
    "densenet121.ra_in1k",
]
HELD_OUT = [
    "resnet34.a1_in1k",
    "resnext50_32x4d.a1h_in1k",
    "mobilenetv2_100.ra_in1k",
    "convnext_tiny.fb_in1k",
    "deit_small_patch16_224.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
]
PHOTOS, BASELINES = 24, 16


def error_between(first, second):
    """One map's relative distance from the limit of all baselines and draws, from two independent maps."""
    first, second = (F.adaptive_avg_pool2d(maps.signed_heatmap, 14).flatten(1) for maps in (first, second))
    return float(((first - second).square().sum(1) / 2 / (first * second).sum(1)).sqrt().mean())


def measured(name, photos, device):
    model = timm.create_model(name, pretrained=True).eval().to(device)
    inputs = normalize(photos, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]).to(device)
    images, *backgrounds = inputs.split([PHOTOS, BASELINES, BASELINES])
    maps = explain(model, images, ["gradcam", GradientSHAP(baselines=backgrounds[0])])
    other = explain(model, images, GradientSHAP(baselines=backgrounds[1]), seed=1)["shap"]

    def faithfulness(found):
        each = [Faithfulness(steps=10)(found.take([row]), model, images[[row]]) for row in range(PHOTOS)]
        return torch.stack(each).nan_to_num(0)  # an empty map is no better than chance

    shap, gradcam = faithfulness(maps["shap"]), faithfulness(maps["gradcam"])
    lead = f"{(shap - gradcam).mean():+.2f} ± {(shap - gradcam).std() / PHOTOS**0.5:.2f}"
    return [name, other.layer, error_between(maps["shap"], other), float(shap.mean()), float(gradcam.mean()), lead]


def main():
    parser = command_line(__doc__)
    parser.add_argument("models", nargs="*", default=TUNED_ON + HELD_OUT, help="timm's names for them")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    photos = random_photos(args.photos, slice(60, 60 + PHOTOS + 2 * BASELINES))
    print_table(
        ["Model", "Layer", "Error", "SHAP's faithfulness", "Grad-CAM's", "Lead ± standard error"],
        (measured(name, photos, args.device) for name in args.models),
    )


if __name__ == "__main__":
    main()
