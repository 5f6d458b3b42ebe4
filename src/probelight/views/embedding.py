"""A scatter plot of the samples' features."""

import torch
from torch import Tensor

from probelight.core.results.panels import EmbeddingPanel
from probelight.views.base import Snapshot, View

MOST_DIMENSIONS = 64  # for the projector, whose files are text


class EmbeddingMap(View):
    """The last layer's first two principal components, aligned with the previous run's.

    It also gives the vectors for TensorBoard's projector.
    """

    name = "embedding"
    fewest_samples = 16

    def __init__(self) -> None:
        self.points = torch.empty(0, 2)  # of the last run

    def show(self, snapshot: Snapshot) -> None:
        layer, features = list(snapshot.features.items())[-1]
        left, sizes, _ = torch.linalg.svd(features.mean.double() - features.mean.double().mean(0), full_matrices=False)
        components = left * sizes
        points = torch.nn.functional.pad(components, (0, 1))[:, :2]
        self.points = snapshot.previous[self.name] = aligned(points, snapshot.previous.get(self.name, points))
        variance = float((sizes[:2].square().sum() / sizes.square().sum()).nan_to_num(0))
        vectors = features.mean if features.mean.shape[1] <= MOST_DIMENSIONS else components[:, :MOST_DIMENSIONS]
        snapshot.log(self.name, EmbeddingPanel(layer.name, snapshot.annotated, self.points, variance, vectors.float()))


def aligned(points: Tensor, previous: Tensor) -> Tensor:
    """`points`, rotated or mirrored to lie closest to `previous` (orthogonal Procrustes)."""
    left, _, right = torch.linalg.svd(points.T @ previous)
    turned: Tensor = points @ left @ right
    return turned
