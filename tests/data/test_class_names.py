"""A class's name is shown only where it fits the labels."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset

from tests.support.steps import Stepping, mlp, saliency

ANIMALS = ["ant", "bee", "cat", "dog", "elk"]


class Animals(Dataset):
    def __init__(self, count=5, target_transform=None, listed=True):
        self.rows, self.answers = torch.randn(40, 6), [row % count for row in range(40)]
        self.classes, self.target_transform = ANIMALS[:count], target_transform
        if listed:
            self.targets = self.answers

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.rows[index], (self.target_transform or int)(self.answers[index])


def shown(module, dataset, written):
    """The name that the captions give each label."""
    found = saliency(module, DataLoader(dataset, 16), probe=8)
    captions = dict(text.split(": ") for text in written if text.startswith("#") and ": " in text)
    return {int(label): captions[f"#{index}"] for index, label in zip(found.index, found.label, strict=True)}


def cats_and_elks(**options):
    return Subset(
        Animals(target_transform={2: 0, 4: 1}.get, **options), [row for row in range(40) if row % 5 in (2, 4)]
    )


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Animals(2), ["ant", "bee"]),
        (Subset(Animals(), [row for row in range(40) if row % 5 < 2]), ["ant", "bee"]),
        (cats_and_elks(), ["cat", "elk"]),
        (cats_and_elks(listed=False), ["0", "1"]),
        (Animals(target_transform=bool), ["0", "1"]),
    ],
    ids=["plain", "subset", "renumbered", "renumbered and unlisted", "merged"],
)
def test_the_data_sets_names(dataset, expected, written):
    module = Stepping(lambda m, b: F.cross_entropy(m.net(b[0]), b[1].long()), net=mlp(6, 2))
    assert shown(module, dataset, written) == dict(enumerate(expected))


@pytest.mark.parametrize(("listed", "expected"), [(True, ["bee", "ant"]), (False, ["0", "1"])])
def test_labels_that_the_step_changes(listed, expected, written):
    module = Stepping(lambda m, b: F.cross_entropy(m.net(b[0]), 1 - b[1]), net=mlp(6, 2))
    assert shown(module, Animals(2, listed=listed), written) == dict(enumerate(expected))


@pytest.mark.parametrize(
    ("names", "new_head", "expected"),
    [(2, False, ["ant", "bee"]), (2, True, ["0", "1"]), (5, False, ["0", "1"])],
    ids=["its own head", "a new head after it", "a new head in it"],
)
def test_a_pretrained_models_names(names, new_head, expected, written):
    pretrained = mlp(6, 2)
    pretrained.config = SimpleNamespace(id2label=dict(enumerate(ANIMALS[:names])))
    module = Stepping(net=nn.Sequential(pretrained, *[nn.Linear(2, 2)] * new_head))
    assert shown(module, [(torch.randn(6), row % 2) for row in range(40)], written) == dict(enumerate(expected))
