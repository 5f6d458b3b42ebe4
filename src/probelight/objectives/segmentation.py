"""Tasks whose answer is a class for each position."""

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.layout import Shape
from probelight.core.outcome import Outcome
from probelight.objectives.task import Chooser, Task, are_whole


class Segmentation(Task):
    """A class for each position. The score is a class's logit, summed over its labelled or else predicted region.

    A mask stands for its most frequent class other than 0, the background. One channel is read as in `Binary`.
    """

    name = "segmentation"
    score_name = "logit, summed over its region"

    @property
    def classes(self) -> int:
        return max(self.shape[0], 2)

    @property
    def dense(self) -> bool:
        return True

    def fits(self, labels: Tensor) -> bool:
        with_channels = labels.ndim == len(self.shape) + 1 and labels.shape[1] in (1, self.shape[0])
        return (labels.ndim == len(self.shape) or with_channels) and are_whole(labels)

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        predicted = self._by_class(logits).argmax(1)
        truth = None if labels is None else self._as_mask(labels, predicted.shape[1:])
        label = None if truth is None else self._main_class(truth)
        prediction = self._main_class(predicted)
        target = choose(label, prediction)
        per_pixel = (-1, *[1] * (predicted.ndim - 1))
        region = torch.ones_like(predicted, dtype=torch.bool)
        for mask in (predicted, truth):
            if mask is not None:
                found = mask == target.view(per_pixel)
                region = torch.where(found.flatten(1).any(1).view(per_pixel), found, region)
        return Outcome(target, label, prediction, None, None if label is None else label != prediction, region)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        assert outcome.region is not None
        own = self._by_class(logits)[torch.arange(len(logits), device=logits.device), outcome.target]
        return (own * outcome.region).flatten(1).sum(1, dtype=torch.promote_types(own.dtype, torch.float32))

    def _by_class(self, logits: Tensor) -> Tensor:
        return torch.cat([-logits, logits], 1) if self.shape[0] == 1 else logits

    def _as_mask(self, labels: Tensor, grid: Shape) -> Tensor:
        if labels.ndim > len(self.shape):
            labels = labels[:, 0] if labels.shape[1] == 1 else labels.float().argmax(1)
        return F.interpolate(labels[:, None].float(), grid, mode="nearest-exact")[:, 0].long()

    def _main_class(self, mask: Tensor) -> Tensor:
        pixels = mask.flatten(1)
        pixels = pixels.where((pixels > 0) & (pixels < self.classes), 0)  # values such as 255 mark ignored pixels
        counts = pixels.new_zeros(len(pixels), self.classes).scatter_add_(1, pixels, (pixels > 0).long())
        return counts.argmax(1)
