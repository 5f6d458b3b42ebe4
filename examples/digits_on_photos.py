"""Handwritten digits pasted at random places on crops of photos. Both ship with scikit-learn.

The digits are the UCI optical recognition set (E. Alpaydin and C. Kaynak). The photos are by danielbuechele and
vultilion, under CC BY 2.0.
"""

import torch
from sklearn.datasets import load_digits, load_sample_images
from torch.nn import functional as F
from torch.utils.data import Dataset

SIDE, DIGIT = 48, 16


class DigitsOnPhotos(Dataset):
    def __init__(self, size: int, train: bool) -> None:
        digits = load_digits()
        half = slice(None, 1400) if train else slice(1400, None)
        ink = torch.tensor(digits.images[half], dtype=torch.float32)[:, None] / 16
        ink = (F.interpolate(ink, DIGIT, mode="bilinear") * 1.4 - 0.2).clamp(0, 1)
        photos = [F.avg_pool2d(torch.tensor(photo).permute(2, 0, 1) / 255, 2) for photo in load_sample_images().images]

        generator = torch.Generator().manual_seed(int(train))
        chosen = torch.randint(len(ink), (size,), generator=generator)
        self.classes = [str(digit) for digit in range(10)]
        self.targets = torch.tensor(digits.target[half])[chosen]
        self.corners = torch.randint(SIDE - DIGIT + 1, (size, 2), generator=generator)
        self.images = torch.empty(size, 3, SIDE, SIDE)
        for number, (image, digit, (top, left)) in enumerate(zip(self.images, ink[chosen], self.corners, strict=True)):
            photo = photos[number % 2]
            y, x = (int(torch.randint(length - SIDE, (), generator=generator)) for length in photo.shape[1:])
            image.copy_(0.7 * photo[:, y : y + SIDE, x : x + SIDE])
            image[:, top : top + DIGIT, left : left + DIGIT].lerp_(torch.ones(()), digit)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index], self.targets[index]
