"""Statistics that compare maps with object masks. `update(maps, masks)` takes masks, or boxes in pixels."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probelight.core.attribution import Attribution
from probelight.core.libraries import extra
from probelight.core.messages import require_size
from probelight.inspection.regions import as_masks
from probelight.metrics import functional
from probelight.metrics.statistics import Statistic


class AgainstObjects(Statistic):
    """A statistic that compares each heatmap with its sample's object mask."""

    compares_with = "masks"

    def per_sample(self, maps: Attribution, *others: Any) -> Tensor:
        heatmap = maps.heatmap
        return self.compare(heatmap, as_masks(others[0], len(heatmap), tuple(heatmap.shape[1:])).to(heatmap.device))

    def compare(self, heatmap: Tensor, objects: Tensor) -> Tensor:
        raise NotImplementedError


class PointingGame(AgainstObjects):
    """The fraction of maps whose peak lies on the object."""

    name = "pointing_game"

    def compare(self, heatmap: Tensor, objects: Tensor) -> Tensor:
        return functional.pointing_game(heatmap, objects)


class MassInside(AgainstObjects):
    """The fraction of a map that lies on the object."""

    name = "mass_inside"

    def compare(self, heatmap: Tensor, objects: Tensor) -> Tensor:
        return functional.mass_inside(heatmap, objects)


class IoU(AgainstObjects):
    """Intersection over union of the object and the positions that reach `threshold` of the map's peak."""

    name = "iou"

    def __init__(self, threshold: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold = require_size("threshold", threshold)

    def compare(self, heatmap: Tensor, objects: Tensor) -> Tensor:
        return functional.iou(heatmap, objects, self.threshold)


class GrabCut(IoU):
    """The IoU of the object with what `cut_objects` segments from the map. Call `update(maps, masks, images)`.

    A callback also draws the cut-outs.
    """

    name, compares_with = "grabcut", "cuts"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(0.5, **kwargs)
        _opencv()

    def per_sample(self, maps: Attribution, *others: Any) -> Tensor:
        masks, images = others
        cut = (images if images.dtype == torch.bool else cut_objects(images, maps.heatmap)).float()
        overlap = super().per_sample(Attribution(cut, cut), masks)
        return functional.where_usable(maps.heatmap.cpu(), overlap.where(cut.flatten(1).any(1), 0))  # no cut is a miss


def cut_objects(images: Tensor, heatmaps: Tensor) -> Tensor:
    """An object mask for each image `(1 or 3, height, width)` from 0 to 1, as in Simonyan et al. (arXiv 1312.6034).

    Colours are learned from the map's top 5% and its bottom 30%, and the largest part of the graph cut is kept.
    """
    pixels = (images.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1) * 255).byte().contiguous().numpy()
    with ThreadPoolExecutor(1) as thread:  # OpenCV's random state is per thread, so this spares the user's
        masks = list(thread.map(_cut, pixels, heatmaps.float().cpu().numpy()))
    return torch.from_numpy(np.stack(masks))


def _cut(image: Any, heatmap: Any) -> Any:
    cv2 = _opencv()
    low, high = np.quantile(heatmap, [0.3, 0.95])
    seeds = np.where((heatmap >= high) & (heatmap > low), cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype(np.uint8)
    seeds[heatmap <= low] = cv2.GC_BGD
    if not np.isfinite(heatmap).all() or not (seeds == cv2.GC_PR_FGD).any():
        return np.zeros(heatmap.shape, bool)
    cv2.setRNGSeed(0)
    cut = cv2.grabCut(image, seeds, None, None, None, 3, cv2.GC_INIT_WITH_MASK)[0] == cv2.GC_PR_FGD
    count, parts = cv2.connectedComponents(cut.astype(np.uint8))
    return cut if count < 2 else parts == 1 + np.bincount(parts.ravel())[1:].argmax()


def _opencv() -> Any:
    return extra("cv2", "opencv-python-headless", '"grabcut"')
