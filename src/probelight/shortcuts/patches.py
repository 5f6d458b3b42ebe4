"""Looks for marks where the attributions point: each sample's strongest patch is pasted into another class."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from probelight.core.layout import Shape
from probelight.core.rows import sent, spaced
from probelight.isolation.randomness import private_generator
from probelight.shortcuts import thresholds
from probelight.shortcuts.cues.cue import Description, InForm, Sides
from probelight.shortcuts.cues.frame import are_on_blank
from probelight.shortcuts.cues.marks import ALIGNED, Mark, Stamping
from probelight.shortcuts.cues.templates import boxes_at, cut_out, features_of, least_of, recurring, shrinkage, shrunk
from probelight.shortcuts.reliance import Lead
from probelight.shortcuts.survey import Clue, Survey
from probelight.shortcuts.swapping import Pairs, RowSwap

SHARE = 0.05  # of a sample
LARGEST = 0.4  # what recurs over more of it is the scene, as in registered scans
LEAST_GAIN = 0.08  # of a class's patches, for a pattern to be looked for
MISTAKEN = 0.15  # of the other classes, at most, may be taken for one whose patches are suspect
SEEDS = 6  # patches of a class that may become its pattern
# Small objects, such as digits, recur too. But then other classes have patches of their own, and none is exact.
RIVAL_GAIN, RIVAL_SEPARATION = 0.3, 0.35
EXACT = 0.88
EXACT_AND_TELLING = 1.15  # without a rival, exactness and separation need only sum to this


class Patches:
    """The strongest patch of each proposing sample, and the two classes whose patches win most samples over."""

    def __init__(self, survey: Survey, proposing: Pairs, maps: Tensor) -> None:
        self.survey, self.samples, self.rows = survey, survey.samples, proposing.rows
        self.classes, self.factor = survey.intervention.classes, shrinkage(survey.samples.shape[2:])
        self.size, self.corners = self._heaviest_boxes(maps)
        self.gains = self._gains(proposing.other)
        own = {label: self.gains[self.classes[self.rows] == label] for label in survey.labels}
        ranked = sorted(((float(gains.mean()), label) for label, gains in own.items() if len(gains)), reverse=True)
        self.best = {label: gain for gain, label in ranked[:2]}
        self.found: dict[int, Clue] = {}
        for label, gain in self.best.items():
            is_rival = self.gain >= thresholds.PASTED or any(x.suspicion >= 1 for x in self.found.values())
            if gain >= LEAST_GAIN or is_rival:
                mark = self._mark_of(label)
                self.found |= {one.sides.label: Clue(mark, one) for one in survey.separations(mark, [label])}

    def clues(self) -> list[Clue]:
        """The marks that recur in those two classes."""
        clues = []
        for label, clue in self.found.items():
            if clue.suspicion >= 1 and isinstance(mark := clue.cue, Mark):
                sides = clue.separation.sides
                needed = EXACT_AND_TELLING - clue.separation.strength if self._is_alone(label) else EXACT
                doubt = min(mark.exactness(self.samples, sides) / needed, LARGEST / mark.share(self.samples, sides))
                clues.append(replace(clue, doubt=doubt))
        return clues

    @property
    def gain(self) -> float:
        return max(self.best.values(), default=0)

    def leads(self, testing: Tensor) -> list[Lead]:
        """The best class's patches as they are. They need not be alike, if they decide the answer."""
        label = next(iter(self.best), None)
        if label is None or not len(others := testing[self.classes[testing] != label]):
            return []
        own = self._strongest_of(label)
        # If other classes had such patches too, the model would take many of their samples for this one.
        are_own = (self.survey.intervention.prediction[others] == label).float().mean() < MISTAKEN
        is_suspect = bool(are_own) and len(own) >= SEEDS and (self.gain < thresholds.PASTED or self._is_alone(label))
        suspicion = min(max(self.gain, 0) / thresholds.PASTED, 1) * is_suspect
        size = tuple(side * self.factor for side in self.size)
        stamps = cut_out(self.samples[own], sent(self.corners[own] * self.factor, self.samples.device), size)
        remedy, (paste, cover) = InForm(self.survey.intervention.form, Stamping(stamps.cpu())), self._swaps()
        description, sides = Description("patch", "a small patch", {}), Sides(label, own, others, "")
        return [Lead(description, sides, paste, remedy, thresholds.PASTED, suspicion, control=cover)]

    def _heaviest_boxes(self, maps: Tensor) -> tuple[Shape, Tensor]:
        """The patches' size, and a corner for each sample, both after shrinking."""
        in_time_only = self.survey.intervention.form.channels_are_rows
        maps = maps[:, None].expand(-1, *self.samples.shape[2:]) if in_time_only else maps
        weights = shrunk(maps[:, None], self.factor)[:, 0]
        shares = (1, SHARE) if in_time_only else (SHARE ** (1 / (maps.ndim - 1)),) * (maps.ndim - 1)
        size = tuple(max(round(side * share), 1) for side, share in zip(weights.shape[1:], shares, strict=True))
        for axis, side in enumerate(size, start=1):
            weights = weights.unfold(axis, side, 1).sum(-1)
        corners = torch.zeros(len(self.samples), len(size), dtype=torch.long)
        corners[self.rows] = least_of(-weights)[1]
        return size, corners

    def _gains(self, rivals: Tensor) -> Tensor:
        """What each patch wins for its class. It goes into another sample than the rival that its map was made against.

        In that one, it would lie on the rival's own mark.
        """
        intervention = self.survey.intervention
        alike = (self.classes[rivals, None] == self.classes[rivals]) & (rivals[:, None] != rivals)
        draws = torch.rand(alike.shape, generator=private_generator(intervention.passes.seed), dtype=torch.float32)
        recipients = rivals[(draws * alike).fill_diagonal_(1e-6).argmax(1)]
        pasted, covered = (intervention.probabilities(swap, recipients, self.rows) for swap in self._swaps())
        return (pasted - covered).gather(1, self.classes[self.rows, None])[:, 0].nan_to_num(0)

    def _is_alone(self, label: int) -> bool:
        """Whether no other class has patches that win samples over, that recur, or that it cannot do without."""
        gaining = {other for other, gain in self.best.items() if gain >= RIVAL_GAIN}
        repeating = {other for other, one in self.found.items() if one.separation.strength >= RIVAL_SEPARATION}
        if are_on_blank(self.samples) or not gaining | repeating <= {label}:
            return False
        return bool(self._lost_without_patch[self.classes[self.rows] != label].mean() < RIVAL_GAIN)

    @cached_property
    def _lost_without_patch(self) -> Tensor:
        return self.survey.intervention.losses(self._swaps()[1], self.rows, self.rows)

    def _strongest_of(self, label: int) -> Tensor:
        rows = self.rows[self.gains.argsort(descending=True)]
        return rows[self.classes[rows] == label]

    def _mark_of(self, label: int) -> Mark:
        seeds = self._strongest_of(label)[:SEEDS]
        rows = list(dict.fromkeys(seeds.tolist() + (self.classes == label).nonzero()[:, 0].tolist()))[:ALIGNED]
        others = (self.classes != label).nonzero()[:, 0]
        others = others[spaced(len(others), ALIGNED // 2)]
        features = features_of(self.samples[rows], self.factor)
        boxes = cut_out(features[: len(seeds)], sent(self.corners[seeds], features.device), self.size)
        template = recurring(features, features_of(self.samples[others], self.factor), boxes)
        return Mark(template, self.factor, self.survey.intervention.form.channels_are_rows)

    def _swaps(self) -> tuple[RowSwap, RowSwap]:
        """Pasting, and its control: the same place covered with another part of the sample itself."""
        grid, form, given = self.samples.shape[2:], self.survey.intervention.form, self.survey.intervention.given

        def with_patch(source: Tensor, rows: Tensor, donors: Tensor) -> Tensor:
            owners = donors.where(torch.isin(donors, self.rows), rows)  # only the proposing samples have a patch
            corners = sent(self.corners[owners] * self.factor, source.device)
            boxes = boxes_at(corners, tuple(side * self.factor for side in self.size), grid)
            return form.given(torch.where(boxes, source, self.samples[rows]), given[rows])

        def paste(rows: Tensor, donors: Tensor) -> Tensor:
            return with_patch(self.samples[donors], rows, donors)

        def cover(rows: Tensor, donors: Tensor) -> Tensor:
            return with_patch(self.samples[rows].roll(grid[-1] // 2, -1), rows, donors)

        return self.survey.outside(paste), self.survey.outside(cover)
