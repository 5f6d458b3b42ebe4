"""Detects a shortcut: a third of the samples propose a suspect, and the rest test it against controls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probelight.core.intervals import half_width
from probelight.core.outcome import NO_LABEL, Outcome
from probelight.execution.passes import Passes
from probelight.isolation.randomness import private_generator
from probelight.objectives.classification import Multiclass
from probelight.shortcuts.places import Places
from probelight.shortcuts.swapping import Intervention, Pairs, Suspect, pair_up
from probelight.shortcuts.words import Words

PROPOSING_SHARE = 1 / 3
FEWEST_PAIRS = 8
EXAMPLES = 4
LEVEL = 0.99


@dataclass(frozen=True)
class Evidence:
    """Examples to draw: each unchanged sample, followed by its version after the swap."""

    rows: list[int]
    inputs: Tensor
    marks: Tensor
    mask: Tensor | None
    outcome: Outcome


@dataclass(frozen=True)
class Verdict:
    """The result of testing one suspect."""

    region: str
    where: dict[str, Any]
    effect: float  # the fraction of the right class's probability that is lost, beyond the controls
    uncertainty: float  # half the width of its 99% interval
    samples: int
    threshold: float
    evidence: Evidence

    @property
    def alerts(self) -> bool:
        return self.effect - self.uncertainty >= self.threshold


def detect(
    passes: Passes,
    task: Multiclass,
    expected: Tensor | None,
    columns: Sequence[str],
    tokens: Callable[[list[int]], list[str]],
) -> Verdict | None:
    """Proposes and tests one suspect. Returns None if too few samples, or only one class, are predicted right."""
    outcome = passes.shared.outcome.cpu()
    assert outcome.prediction is not None
    assert outcome.confidence is not None
    # Pair by label, so that a part unrelated to the label has no effect even if an untrained model uses it.
    classes = outcome.prediction if outcome.label is None else outcome.label
    usable = (classes == outcome.prediction) & outcome.confidence.isfinite()
    generator = private_generator(passes.seed)
    order = torch.randperm(len(classes), generator=generator)
    order = order[classes[order] != NO_LABEL]
    cut = int(len(order) * PROPOSING_SHARE)
    if cut < FEWEST_PAIRS:
        return None
    proposing, testing = (pair_up(half, classes, usable, generator) for half in (order[:cut], order[cut:]))
    if len(proposing) < FEWEST_PAIRS / 2 or len(testing) < FEWEST_PAIRS:
        return None
    intervention = Intervention(passes, task, classes, outcome.confidence)
    if passes.layout.kind == "text":
        suspects = Words(intervention, expected).suspects(proposing, tokens)
    else:
        suspects = Places(intervention, expected).suspects(proposing, columns)
    return _test(intervention, _likeliest(intervention, suspects, proposing), testing)


def _likeliest(intervention: Intervention, suspects: list[Suspect], pairs: Pairs) -> Suspect:
    """The suspect that is furthest past its threshold, or a smaller one that is nearly as far."""
    if len(suspects) == 1:
        return suspects[0]
    losses = [intervention.losses(suspect.swap, pairs.rows, pairs.other) for suspect in suspects]
    excess = [float(lost.mean()) - one.threshold(pairs, lost) for one, lost in zip(suspects, losses, strict=True)]
    near = max(excess) - 0.1 * max(max(excess), 0)
    return next((suspect for suspect, own in zip(suspects, excess, strict=True) if own >= near), suspects[0])


def _test(intervention: Intervention, suspect: Suspect, pairs: Pairs) -> Verdict:
    """Measures the suspect's effect beyond the strongest control."""
    lost = intervention.losses(suspect.swap, pairs.rows, pairs.other)
    # The controls: a donor of the same class, for the swap's seams, and a swap elsewhere, for any change at all.
    controls = [intervention.losses(suspect.swap, pairs.rows, pairs.same), torch.zeros_like(lost)]
    if suspect.elsewhere is not None:
        controls.append(intervention.losses(suspect.elsewhere, pairs.rows, pairs.other))
    control = max(controls, key=lambda losses: float(losses.mean()))
    effects = lost - control
    uncertainty = half_width(effects, LEVEL)
    strongest = effects.topk(min(EXAMPLES, len(effects))).indices
    evidence = _evidence(intervention, suspect, pairs.rows[strongest], pairs.other[strongest])
    threshold = suspect.threshold(pairs, lost)
    return Verdict(
        suspect.region,
        suspect.where,
        float(effects.mean()),
        uncertainty,
        len(pairs),
        threshold,
        evidence,
    )


def _evidence(intervention: Intervention, suspect: Suspect, rows: Tensor, donors: Tensor) -> Evidence:
    passes, twice = intervention.passes, rows.repeat_interleave(2)
    given = passes.plan.feed.given(passes.call)[rows]
    inputs = torch.stack([given, suspect.swap(rows, donors).to(given.dtype)], 1).flatten(0, 1).cpu()
    after, label = intervention.probabilities(suspect.swap, rows, donors).max(1), intervention.classes[twice]
    prediction = torch.stack([intervention.classes[rows], after.indices], 1).flatten()
    confidence = torch.stack([intervention.confidence[rows], after.values], 1).flatten()
    mask = None if passes.mask is None else passes.mask[twice].cpu()
    outcome = Outcome(label, label, prediction, confidence, label != prediction)
    return Evidence(twice.tolist(), inputs, suspect.marks(twice).float(), mask, outcome)
