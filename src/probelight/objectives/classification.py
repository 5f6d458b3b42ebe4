"""Tasks whose answer is a class: multiclass, binary and multilabel."""

import torch
from torch import Tensor
from torch.nn import functional as F

from probelight.core.outcome import NO_LABEL, Outcome
from probelight.inspection.labels import is_distribution
from probelight.objectives.task import Chooser, Task, are_whole


class Multiclass(Task):
    """One of several classes, with a logit for each."""

    name = "multiclass"

    def fits(self, labels: Tensor) -> bool:
        return (labels[0].numel() == 1 and are_whole(labels)) or (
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
    """Two classes with one logit. It is the score of class 1, and its negative is the score of class 0."""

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
    """Any number of classes. A sample's first true one stands for it, so it is the same in every epoch."""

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
