"""Tasks with an answer for each token: language models and taggers. One position of each text is explained."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from probelight.core.config import Config
from probelight.core.outcome import NO_LABEL, Outcome
from probelight.core.results.naming import Naming
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.inputs import Feed, Tokens
from probelight.inspection.labels import label_fields, same_numbers
from probelight.inspection.outputs import Readout
from probelight.objectives.classification import Multiclass
from probelight.objectives.objective import MADE_BY_STEP, Objective
from probelight.objectives.task import Chooser, Task, are_whole, checked_classes


@dataclass(frozen=True)
class Tagging(Task):
    """A class for each token. The first whose class is neither ignored nor 0 is explained."""

    feed: Feed = field(default_factory=lambda: Feed(()))
    has_labels: bool = False
    ahead: int | None = 0  # how far a position's token lies ahead in the input. None where it is in another text.

    name = "tagging"
    score_name = "logit at the first tagged token"

    @property
    def classes(self) -> int:
        return self.shape[self.axis - 1]

    def fits(self, labels: Tensor) -> bool:
        return labels.shape[1:] == (self.shape[2 - self.axis],) and are_whole(labels)

    def labels_in(self, call: Call, labels: Tensor | None) -> Tensor | None:
        """Without labels, every token but the padding has one that is out of range, and so is unknown."""
        mask = self.feed.mask(call) if labels is None and self.ahead is not None else None
        return labels if mask is None or not self.fits(mask) else torch.where(mask, self.classes, NO_LABEL)

    def read(self, logits: Tensor, labels: Tensor | None, choose: Chooser) -> Outcome:
        logits = logits.movedim(self.axis, 2)
        labels = logits.new_full(logits.shape[:2], self.classes, dtype=torch.long) if labels is None else labels.long()
        rows, position = torch.arange(len(logits), device=logits.device), self._position(logits, labels)
        label = labels[rows, position] if self.has_labels else None
        outcome = Multiclass((self.classes,)).read(logits[rows, position], label, choose)
        span = None if self.ahead is None else (position + self.ahead)[:, None].repeat(1, 2)
        return replace(outcome, region=position, span=span)

    def score(self, logits: Tensor, outcome: Outcome) -> Tensor:
        return logits.movedim(self.axis, 2)[
            torch.arange(len(logits), device=logits.device), outcome.region, outcome.target
        ]

    def _position(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A text without a tagged token is explained at its first one that is not ignored."""
        tags = labels if self.has_labels else logits.argmax(2)
        return ((labels >= 0) * (1 + (tags > 0))).argmax(1)


@dataclass(frozen=True)
class LanguageModelling(Tagging):
    """The classes are tokens. The last that has a label is explained."""

    shifts: bool = False  # the labels are the text itself, and each position predicts the next

    name = "language modelling"
    score_name = "logit at the last labelled token"

    def labels_in(self, call: Call, labels: Tensor | None) -> Tensor | None:
        if labels is not None and self.shifts:
            labels = torch.cat([labels[:, 1:], torch.full_like(labels[:, :1], NO_LABEL)], 1)
        mask = self.feed.mask(call)
        if labels is None or mask is None or self.ahead is None:
            return super().labels_in(call, labels)
        # Labels that are a copy of the text also hold its padding, which is no token to explain.
        is_real = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)[:, self.ahead : self.ahead + labels.shape[1]]
        return labels.to(is_real.device).where(is_real, NO_LABEL)

    def named(self, naming: Naming, outcome: Outcome) -> Naming:
        known = [x for x in (outcome.label, outcome.prediction, outcome.target) if x is not None]
        ids = [number for number in torch.cat(known).unique().tolist() if number != NO_LABEL]
        return replace(
            naming, classes=naming.classes or {n: x.strip() or "␣" for n, x in zip(ids, naming.words(ids), strict=True)}
        )

    def _position(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((labels >= 0) * torch.arange(1, labels.shape[1] + 1, device=labels.device)).argmax(1)


def token_objective(call: Call, feed: Tokens, readout: Readout, config: Config) -> Objective:
    """The objective for logits with an axis of positions."""
    ids, task = feed.given(call), Tagging(readout.shape, readout.axis, feed)
    labels, path = call.labels, None
    from_step = labels is not None and config.label is None and task.fits(labels)
    if labels is not None and from_step:
        path = next((path for path, x in call.batch.tensors.items() if same_numbers(labels, x)), MADE_BY_STEP)
    else:
        fields = label_fields(call.batch, config.label, lambda _: False).items()
        path, labels = next(((path, x) for path, x in fields if task.fits(x)), (None, None))
    translates = names.has_decoder(call.module, chain(*map(call.names_of, call.arguments.fields)))
    is_aligned = readout.shape[2 - readout.axis] == ids.shape[1] and not translates
    task = replace(task, has_labels=labels is not None, ahead=0 if is_aligned else None)
    vocabulary: Any = call.module.get_submodule(feed.embedding).num_embeddings
    if translates or (0.9 * vocabulary <= task.classes and task.classes > ids.max()):
        shifts = labels is not None and not from_step and not translates and _are_tokens(labels, ids)
        is_causal = labels is None or shifts or _are_tokens(labels[:, : ids.shape[1] - 1], ids[:, 1:])
        ahead = 1 if is_causal and not translates else task.ahead
        task = LanguageModelling(readout.shape, readout.axis, feed, task.has_labels, ahead, shifts)
    target: Any = config.target
    target = checked_classes(target, task, call.size) if isinstance(target, int | Tensor) else target
    return Objective(task, readout, path, target, from_step)


def _are_tokens(labels: Tensor, ids: Tensor) -> bool:
    return labels.shape == ids.shape and bool(((labels == ids.to(labels.device)) | (labels < 0)).all())
