"""Real photos, from those that scikit-image and scikit-learn ship."""

import torch
from skimage import data
from sklearn.datasets import load_sample_image
from torch.nn import functional as F

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# ImageNet's classes for them
TABBY, ESPRESSO = 281, 967


def photos():
    """`(3, height, width)` from 0 to 1, by name."""
    found = {name: getattr(data, name)() for name in ("chelsea", "coffee", "astronaut", "rocket")}
    found |= {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}
    return {name: torch.tensor(photo).permute(2, 0, 1) / 255 for name, photo in found.items()}


def resized(photo, size):
    return F.interpolate(photo[None], size, mode="bilinear", antialias=True)[0]


def normalised(images):
    return (images - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def photo_crops(count, size=224, seed=0):
    """Random square crops, taking the photos in turn, and the number of each one's photo."""
    generator, sources = torch.Generator().manual_seed(seed), list(photos().values())
    crops = []
    for number in range(count):
        photo = sources[number % len(sources)]
        side = int(min(photo.shape[1:]) * (0.5 + 0.45 * torch.rand((), generator=generator)))
        top, left = (int(torch.randint(length - side, (), generator=generator)) for length in photo.shape[1:])
        crops.append(resized(photo[:, top : top + side, left : left + side], (size, size)))
    return torch.stack(crops).clamp(0, 1), torch.arange(count) % len(sources)
