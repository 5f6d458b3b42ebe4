"""A model that makes its mel spectrogram with torchaudio's transforms."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset
from torchaudio import transforms

from tests.projects.watching import BATCH, SAMPLES, Tutorial, fit, picked


def test_keyword_spotting():
    front = nn.Sequential(transforms.MelSpectrogram(8000, 128, n_mels=16), transforms.AmplitudeToDB())
    body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    waves, y = torch.randn(SAMPLES, 1, 2000), torch.arange(SAMPLES) % 3
    data = DataLoader(StackDataset(waves, y), BATCH)
    seen = fit(Tutorial(nn.Sequential(front, body), lambda model, x: F.cross_entropy(model(x[0]), x[1])), data, data)
    seen.assert_explains(
        front(waves), lambda x: picked(body(x), y), task="multiclass", labels=y, layer=r"model\.1\.[01]"
    )
