"""The intervention: a part of each sample is taken from a donor, and the probability of its class is measured."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.outcome import NO_LABEL
from probelight.core.rows import select, widened
from probelight.execution.passes import Passes
from probelight.objectives.classification import Multiclass
from probelight.shortcuts.cues.choice import form_of
from probelight.shortcuts.cues.cue import Description, Swap

PATH_STEPS = 4

# (rows, their donors' rows) -> the changed samples, as the model's input is given
RowSwap = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Pairs:
    """Samples, each with a donor of another class and one of its own, all from one half of the data."""

    rows: Tensor
    other: Tensor
    same: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def first(self, count: int) -> "Pairs":
        return Pairs(self.rows[:count], self.other[:count], self.same[:count])


@dataclass(frozen=True)
class Suspect:
    """A part of the input that may be a shortcut, and how to test it."""

    description: Description
    swap: RowSwap
    elsewhere: RowSwap | None  # a control: the same kind of change, at other places
    threshold: Callable[[Pairs, Tensor], float]  # the effect that alerts, given what each sample lost
    remedy: Swap | None  # the same swap for any inputs, where there is one


def pair_up(half: Tensor, classes: Tensor, usable: Tensor, generator: torch.Generator) -> Pairs:
    """Draws donors from `half` for each of its `usable` samples. The others can only be donors."""
    alike = classes[half, None] == classes[half]
    draws = (torch.rand(alike.shape, generator=generator, dtype=torch.float32) + 1).fill_diagonal_(0)
    other, same = (draws * ~alike).max(1), (draws * alike).max(1)
    keep = usable[half] & (other.values > 0) & (same.values > 0)
    return Pairs(half[keep], half[other.indices[keep]], half[same.indices[keep]])


class Intervention:
    """Runs the model on changed samples. Row numbers live on the CPU."""

    def __init__(self, passes: Passes, task: Multiclass) -> None:
        outcome = passes.shared.outcome.cpu()
        assert outcome.prediction is not None
        assert outcome.confidence is not None
        self.passes, self.task, self.prediction, self.confidence = passes, task, outcome.prediction, outcome.confidence
        # Pair by label, so that a part unrelated to the label has no effect even if an untrained model uses it.
        self.labels = outcome.prediction if outcome.label is None else outcome.label
        self.classes = self.labels.where(self.confidence.isfinite(), NO_LABEL)  # as a donor, it would spoil others
        self.has_labels = outcome.label is not None
        self.given: Tensor = passes.plan.feed.given(passes.call)
        self.form = form_of(passes.layout, self.given)
        self.samples = self.form.standard(self.given)

    def by_rows(self, swap: Swap) -> RowSwap:
        return lambda rows, donors: swap(select(self.given, rows.tolist()), select(self.given, donors.tolist()))

    @torch.no_grad()
    def probabilities(self, swap: RowSwap, rows: Tensor, donors: Tensor, as_donors: bool = False) -> Tensor:
        """The class probabilities of the samples after the swap. `as_donors` gives them their donors' other inputs."""
        results, others = [], donors if as_donors else rows
        for part, _ in self.passes.blocks(samples=len(rows)):
            inputs = self.passes.plan.feed.convert(self.passes.call, swap(rows[part], donors[part]))
            results.append(self.task.probabilities(self.passes.runner.logits_of(inputs, others[part].tolist())))
        return torch.cat(results).cpu()

    def losses(self, swap: RowSwap, rows: Tensor, donors: Tensor) -> Tensor:
        """The fraction of its class's probability that each sample loses by the swap."""
        return self.lost(self.probabilities(swap, rows, donors), rows)

    def lost(self, probabilities: Tensor, rows: Tensor) -> Tensor:
        return 1 - probabilities.gather(1, self.classes[rows, None])[:, 0] / self.confidence[rows]

    @torch.enable_grad()
    def attributions(self, pairs: Pairs, from_donor: bool) -> Tensor:
        """Normalised maps `(pairs, *grid)` of why a sample has its class and not its donor's.

        They are integrated gradients of the difference between the two logits, from the donor or from zeros.
        """
        passes, results = self.passes, []
        for part, _ in passes.blocks(samples=len(pairs)):
            rows, donors = pairs.rows[part], pairs.other[part]
            start = widened(passes.inputs[donors]) * from_donor
            change, total = passes.inputs[rows] - start, torch.zeros_like(start)
            contest = torch.stack([self.classes[rows], self.classes[donors]], 1).to(start.device)
            for step in range(PATH_STEPS):
                point = (start + (step + 0.5) / PATH_STEPS * change).requires_grad_()
                with passes.runner.lean(len(point)):
                    logits = passes.runner.logits_of(point, rows.tolist())
                own, rival = self.task.by_class(logits).gather(1, contest).unbind(1)
                total += passes.runner.backward(own - rival, [point])[0]
            results.append(passes.layout.channels_first(total * change).sum(1))
        values = torch.cat(results).float().cpu().nan_to_num(0, 0, 0)
        sizes = values.abs().sum(tuple(range(1, values.ndim)), keepdim=True)
        return (values / sizes).nan_to_num(0)  # every sample has one vote
