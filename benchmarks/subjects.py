"""The models and inputs that are measured."""

import timm
import torch

from tests.support.photos import normalised, photo_crops


def resnet18(device):
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)


def labelled_photos(model, count, size, device):
    """Crops of real photos, with the model's own predictions as their labels."""
    images = normalised(photo_crops(count, size)[0]).to(device)
    with torch.no_grad():
        return images, torch.cat([model(part).argmax(1) for part in images.split(8)])
