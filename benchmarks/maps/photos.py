"""The photos that maps are judged on."""

import argparse

import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "photos", help="a folder that torchvision's ImageFolder reads, such as ImageNet's validation set"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def random_photos(folder, rows, size=224):
    """These rows of a fixed shuffle of the photos, from 0 to 1. The first 60 were used to choose the defaults."""
    square = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()])
    dataset = ImageFolder(folder, square)
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    return torch.stack([dataset[row][0] for row in order[rows].tolist()])
