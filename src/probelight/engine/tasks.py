"""What the output means: for each kind of task, the prediction, the class to explain and its score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.engine.labels import is_distribution
from probelight.engine.rows import Rows
from probelight.engine.trace import Shape

NO_LABEL = -1

# (label, prediction) -> the class to explain for each sample
Chooser = Callable[[Tensor | None, Tensor], Tensor]


@dataclass(frozen=True)
class Outcome(Rows):
    """What the model made of the unchanged samples. It fixes what the scores of all later passes refer to."""

    target: Tensor | None = None
    label: Tensor | None = None
    prediction: Tensor | None = None
    confidence: Tensor | None = None
    mistaken: Tensor | None = None
    region: Tensor | None = None  # the pixels, or the box, that the score is about
    loss: Tensor | None = None  # cross-entropy, or a regression's absolute error
    probability: Tensor | None = None  # of the target


@dataclass(frozen=True)
class Task:
    shape: Shape  # of one sample's logits

    name: ClassVar[str]
    score_name: ClassVar[str] = "logit"

    @property
    def classes(self) -> int | None:
        return self.shape[0]

    def fits(self, labels: Tensor) -> bool:
        """Whether a field of the batch has the form of this task's labels."""
        raise NotImplementedError

    def label_classes(self, labels: Tensor) -> Tensor | None:
        """The classes that these labels name."""
        return None

    def read(self, logits: Any, labels: Tensor | None, choose: Chooser) -> Outcome:
        raise NotImplementedError

    def score(self, logits: Any, outcome: Outcome) -> Tensor:
        assert outcome.target is not None
        scores: Tensor = logits.gather(1, outcome.target[:, None])[:, 0]
        return scores


class Multiclass(Task):
    name = "multiclass"

    def fits(self, labels: Tensor) -> bool:
        return (labels[0].numel() == 1 and _are_whole(labels)) or (
            labels.shape[1:] == self.shape and is_distribution(labels)
        )

    def label_classes(self, labels: Tensor) -> Tensor:
        # Negative labels, such as the usual `ignore_index`, mean that there is none.
        return labels.flatten().long().clamp(min=NO_LABEL) if labels[0].numel() == 1 else labels.float().argmax(1)

    def by_class(self, logits: Tensor) -> Tensor:
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().softmax(1)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        return super().score(self.by_class(logits), outcome)

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        probabilities = self.probabilities(logits)
        confidence, prediction = probabilities.max(1)
        label = mistaken = loss = None
        if labels is not None:
            label = self.label_classes(labels)
            label = label.where(label < (self.classes or 0), NO_LABEL)  # on a GPU, that index would ruin the process
            mistaken = self.mistaken(prediction, labels) & (label != NO_LABEL)
            loss = self.loss(logits.float(), labels, label.clamp(min=0)).where(label != NO_LABEL, 0)
        target = choose(label, prediction)
        probability = probabilities.gather(1, target[:, None])[:, 0]
        return Outcome(target, label, prediction, confidence, mistaken, loss=loss, probability=probability)

    def loss(self, logits: Tensor, labels: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(logits, label, reduction="none")

    def mistaken(self, prediction: Tensor, labels: Tensor) -> Tensor:
        return prediction != self.label_classes(labels)


class Binary(Multiclass):
    """One logit. It is the score of class 1, and its negative is the score of class 0."""

    name = "binary"

    @property
    def classes(self) -> int:
        return 2

    def fits(self, labels: Tensor) -> bool:
        return labels[0].numel() == 1 and bool((labels <= 1).all() or not labels.is_floating_point())

    def label_classes(self, labels: Tensor) -> Tensor:
        return labels.flatten().float().round().long().clamp(min=NO_LABEL)

    def by_class(self, logits: Tensor) -> Tensor:
        return torch.cat([-logits, logits], 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return self.by_class(logits).float().sigmoid()

    def loss(self, logits: Tensor, labels: Tensor, label: Tensor) -> Tensor:
        return super().loss(self.by_class(logits) / 2, labels, label)


class Multilabel(Multiclass):
    """A sample's first true label stands for it, so the class explained stays the same from epoch to epoch."""

    name = "multilabel"

    def fits(self, labels: Tensor) -> bool:
        return labels.shape[1:] == self.shape and bool(((labels >= 0) & (labels <= 1)).all())

    def label_classes(self, labels: Tensor) -> Tensor:
        true = labels.float() > 0.5
        return torch.where(true.any(1), true.int().argmax(1), NO_LABEL)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid()

    def loss(self, logits: Tensor, labels: Tensor, label: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").sum(1)

    def mistaken(self, prediction: Tensor, labels: Tensor) -> Tensor:
        return labels.float().gather(1, prediction[:, None])[:, 0] <= 0.5


class Regression(Task):
    """`target` picks one of several outputs, by default the first. Label and prediction are that output's values."""

    name = "regression"
    score_name = "value"

    def fits(self, labels: Tensor) -> bool:
        return labels[0].numel() == self.shape[0]

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        output = Outcome(choose(None, logits.new_zeros(len(logits), dtype=torch.long)))
        label = None if labels is None else self.score(labels.reshape(logits.shape).float(), output)
        prediction = self.score(logits.float(), output)
        loss = None if label is None else (label - prediction).abs()
        return Outcome(output.target if self.shape[0] > 1 else None, label, prediction, loss=loss)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        return logits[:, 0] if outcome.target is None else super().score(logits, outcome)


class Segmentation(Task):
    """The score is a class's logit summed over its region: the labelled one, else the predicted one, else everywhere.

    A mask stands for its most frequent class other than 0, the background. One channel is read as in `Binary`.
    """

    name = "segmentation"
    score_name = "logit, summed over its region"

    @property
    def classes(self) -> int:
        return max(self.shape[0], 2)

    def fits(self, labels: Tensor) -> bool:
        with_channels = labels.ndim == len(self.shape) + 1 and labels.shape[1] in (1, self.shape[0])
        return (labels.ndim == len(self.shape) or with_channels) and _are_whole(labels)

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


class Detection(Task):
    """Follows each image's best detection, or the best one of a given class.

    On a changed image the score is that of the best box of the same class that overlaps it by half, or 0 if none does.
    """

    name = "detection"
    score_name = "best detection's score"

    @property
    def classes(self) -> None:
        return None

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


TASKS = {task.name: task for task in (Multiclass, Binary, Multilabel, Regression, Segmentation, Detection)}


def _are_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or bool((labels == labels.round()).all())


def _overlap(boxes: Tensor, box: Tensor) -> Tensor:
    """Intersection over union. A box without area, as a new detector gives, still overlaps itself."""
    shared = (torch.minimum(boxes[:, 2:], box[2:]) - torch.maximum(boxes[:, :2], box[:2])).clamp(min=0).prod(1)
    union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
    return torch.where(torch.isclose(boxes, box).all(1), 1, shared / union)
