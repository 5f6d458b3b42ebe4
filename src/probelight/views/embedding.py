import torch
from torch import Tensor

from probelight.render.charts import embedding_map
from probelight.views.base import Snapshot, View
from probelight.writers.record import Embedding

MOST_DIMENSIONS = 64  # for the projector, whose files are text


class EmbeddingMap(View):
    """The last layer's two main directions, turned to lie as they did at the last run. Also for the projector."""

    name = "embedding"
    fewest_samples = 16

    def __init__(self) -> None:
        self.points: dict[str, Tensor] = {}

    def show(self, snapshot: Snapshot) -> None:
        (layer, features), scene = list(snapshot.features.items())[-1], snapshot.scene
        left, sizes, _ = torch.linalg.svd(features.mean.double() - features.mean.double().mean(0), full_matrices=False)
        components = left * sizes
        points = torch.nn.functional.pad(components, (0, 1))[:, :2]
        points = self.points[snapshot.prefix] = aligned(points, self.points.get(snapshot.prefix, points))
        outcome = scene.outcome
        classes = outcome.prediction if outcome.label is None else outcome.label
        shown = float((sizes[:2].square().sum() / sizes.square().sum()).nan_to_num(0))
        title = f"{snapshot.record.when}: {layer.name} ({shown:.0%} of its variance)"
        snapshot.log("embedding", embedding_map(title, points, classes, outcome.mistaken, scene.name_of))
        vectors = features.mean if features.mean.shape[1] <= MOST_DIMENSIONS else components[:, :MOST_DIMENSIONS]
        columns = scene.columns() | {"x": points[:, 0].tolist(), "y": points[:, 1].tolist()}
        snapshot.record.embeddings[f"{snapshot.prefix}/vectors"] = Embedding(vectors.float(), columns)

    def forget(self, prefix: str) -> None:
        self.points.pop(prefix, None)


def aligned(points: Tensor, previous: Tensor) -> Tensor:
    """Rotated or mirrored to lie closest to `previous`."""
    left, _, right = torch.linalg.svd(points.T @ previous)
    turned: Tensor = points @ left @ right
    return turned
