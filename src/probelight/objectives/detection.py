"""Tasks whose answer is a list of boxes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.outcome import NO_LABEL, Outcome
from probelight.objectives.task import Chooser, Task


class Detection(Task):
    """Follows each image's best detection, or the best one of a given class.

    On a changed image the score is that of the best box of the same class that overlaps it by half, or 0 if none does.
    """

    name = "detection"
    multiscale = True
    score_name = "best detection's score"

    @property
    def classes(self) -> None:
        return None

    @property
    def dense(self) -> bool:
        return True

    def fits(self, labels: Tensor) -> bool:
        return False

    def read(self, logits: Any, labels: Tensor | None, choose: Chooser) -> Outcome:
        best = [self._best(found, torch.ones_like(found["labels"], dtype=torch.bool)) for found in logits]
        prediction = torch.stack([label for label, _, _ in best])
        target = choose(None, prediction)
        own = [self._best(found, found["labels"] == wanted) for found, wanted in zip(logits, target, strict=True)]
        confidence = torch.stack([score for _, score, _ in best]).float()
        return Outcome(target, None, prediction, confidence, None, torch.stack([box for _, _, box in own]))

    def score(self, logits: Any, outcome: Outcome) -> Tensor:
        assert outcome.target is not None
        assert outcome.region is not None
        scores = []
        for found, target, box in zip(logits, outcome.target, outcome.region, strict=True):
            same = (found["labels"] == target) & (_overlap(found["boxes"].detach(), box) >= 0.5)
            scores.append(self._best(found, same)[1])
        return torch.stack(scores)

    @staticmethod
    def _best(found: dict[str, Tensor], allowed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Label, score and box. An empty detection goes first, so that there always is one."""
        score, index = F.pad(found["scores"] * allowed, (1, 0)).max(0)
        return F.pad(found["labels"], (1, 0), value=NO_LABEL)[index], score, F.pad(found["boxes"], (0, 0, 1, 0))[index]


def _overlap(boxes: Tensor, box: Tensor) -> Tensor:
    """Intersection over union. A box without area, as a new detector gives, still overlaps itself."""
    shared = (torch.minimum(boxes[:, 2:], box[2:]) - torch.maximum(boxes[:, :2], box[:2])).clamp(min=0).prod(1)
    union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
    return torch.where(torch.isclose(boxes, box).all(1), 1, shared / union)
