"""A scatter plot of the samples' features."""

from dataclasses import replace

import torch
from torch import Tensor

from probelight.core.results.panels import EmbeddingPanel
from probelight.core.rows import widest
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
        components = principal_components(widest(features.mean)).cpu()
        sizes = components.norm(dim=0)
        points = torch.nn.functional.pad(components, (0, 1))[:, :2]
        self.points = snapshot.previous[self.name] = aligned(points, snapshot.previous.get(self.name, points))
        variance = float((sizes[:2].square().sum() / sizes.square().sum()).nan_to_num(0))
        vectors = features.mean.cpu() if features.mean.shape[1] <= MOST_DIMENSIONS else components[:, :MOST_DIMENSIONS]
        captions = replace(snapshot.annotated, inputs=snapshot.annotated.inputs[:, :0])  # no sample is drawn
        snapshot.log(self.name, EmbeddingPanel(layer.name, captions, self.points, variance, vectors.float()))


def principal_components(features: Tensor) -> Tensor:
    """The samples' coordinates along the principal axes, the widest first. The smaller Gram matrix is decomposed."""
    centred = features - features.mean(0)
    if centred.shape[1] <= len(centred):
        axes: Tensor = torch.linalg.eigh(centred.T @ centred).eigenvectors
        return (centred @ axes).flip(1)
    variances, directions = torch.linalg.eigh(centred @ centred.T)
    components: Tensor = directions * variances.clamp(min=0).sqrt()
    return components.flip(1)


def aligned(points: Tensor, previous: Tensor) -> Tensor:
    """`points`, rotated or mirrored to lie closest to `previous` (orthogonal Procrustes)."""
    left, _, right = torch.linalg.svd(points.T @ previous)
    turned: Tensor = points @ left @ right
    return turned
