"""How much each layer changes between runs."""

import torch
from torch import Tensor

from probelight.core.rows import sent, widest
from probelight.views.base import Snapshot, View


class Similarity(View):
    """Each layer's CKA with itself at the previous run: 1 once training has stopped changing it."""

    name = "similarity"
    fewest_samples = 64

    def show(self, snapshot: Snapshot) -> None:
        for layer, features in snapshot.features.items():
            key = f"{layer.name}/cka"
            if key in snapshot.previous:
                snapshot.log(key, cka(features.mean, sent(snapshot.previous[key], features.mean.device)))
            snapshot.previous[key] = features.mean.cpu()


def cka(first: Tensor, second: Tensor) -> Tensor:
    """Linear centred kernel alignment (Kornblith et al., arXiv 1905.00414), from the unbiased estimate of HSIC.

    The plain estimate is near 1 for any two wide layers.
    """
    grams = [_centred_gram(widest(features)) for features in (first, second)]
    return torch.sum(grams[0] * grams[1]) / (grams[0].square().sum() * grams[1].square().sum()).sqrt()


def _centred_gram(features: Tensor) -> Tensor:
    features, count = features - features.mean(0), len(features)
    gram = (features @ features.T).fill_diagonal_(0)
    means = gram.sum(0) / (count - 2)
    means -= means.sum() / (2 * (count - 1))
    return (gram - means - means[:, None]).fill_diagonal_(0)
