"""The question to the model: does its answer follow a cue when that is swapped between classes?"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probelight.core.intervals import half_width
from probelight.core.outcome import Outcome
from probelight.core.rows import spaced
from probelight.isolation.randomness import private_generator
from probelight.shortcuts.cues.cue import Description, Sides, Swap
from probelight.shortcuts.swapping import Intervention, Pairs, RowSwap, Suspect
from probelight.shortcuts.verdict import Evidence, Tally, Verdict

LEVEL = 0.99
PAIRS = 48  # in each direction
PAIRS_TO_FOLLOW = 12  # for a cue that cannot alert, and is only logged
EXAMPLES = 3


@dataclass(frozen=True)
class Lead:
    """A cue that one class seems to have, and how to test it."""

    description: Description
    sides: Sides
    swap: RowSwap
    remedy: Swap | None
    threshold: float
    suspicion: float = 1
    elsewhere: float | None = None  # where the carriers were counted: the share of the other classes with the cue
    moves_padding: bool = False
    control: RowSwap | None = (
        None  # in the place of the same swap within one side. The cue is then tested by giving it.
    )


@dataclass(frozen=True)
class _Trial:
    """Some samples after a swap."""

    change: str
    swap: RowSwap
    rows: Tensor
    donors: Tensor
    probabilities: Tensor
    effects: Tensor
    as_donors: bool = False


def verdict_on_lead(intervention: Intervention, lead: Lead) -> Verdict:
    """Takes the cue from its carriers and gives it to the others. The clearer of the two effects counts."""
    label, generator = lead.sides.label, private_generator(intervention.passes.seed)
    count = PAIRS if lead.suspicion >= 1 else PAIRS_TO_FOLLOW
    carriers, others = (
        rows[torch.randperm(len(rows), generator=generator)[:count]]
        for rows in (lead.sides.carriers, lead.sides.others)
    )

    def trial(change: str, rows: Tensor, side: Tensor, scale: float) -> _Trial:
        donors = side[torch.arange(len(rows)) % len(side)]
        after = intervention.probabilities(lead.swap, rows, donors, lead.moves_padding)
        control = (lead.control, rows, donors) if lead.control else (lead.swap, rows, rows.roll(1))
        effects = (after - intervention.probabilities(*control, lead.moves_padding))[:, label] / scale
        return _Trial(change, lead.swap, rows, donors, after, effects.nan_to_num(0), lead.moves_padding)

    taken = trial("without", carriers, others, -float(intervention.confidence[carriers].mean()))
    given = trial("with", others, carriers, 1)
    clearer = given if lead.control else max(taken, given, key=lambda one: sum(_interval(one.effects, -1)))
    right, right_without, lured = (
        float((answers == label).float().mean())
        for answers in (intervention.prediction[carriers], taken.probabilities.argmax(1), given.probabilities.argmax(1))
    )
    tally = Tally(right, right_without, lured)
    if lead.elsewhere is not None:
        size = int((intervention.classes == label).sum())
        tally = replace(tally, carried=len(lead.sides.carriers), of=size, elsewhere=lead.elsewhere)
    measured = (*_interval(clearer.effects), len(clearer.rows), lead.threshold)
    verdict = Verdict(
        lead.description, label, lead.sides.carriers, *measured, tally, lead.remedy, lead.suspicion, lead.moves_padding
    )
    return replace(verdict, evidence=_evidence(intervention, [taken, given], EXAMPLES)) if verdict.alerts else verdict


def _likeliest(intervention: Intervention, suspects: list[Suspect], pairs: Pairs) -> tuple[Suspect, bool]:
    """The suspect that is furthest past its threshold, or a smaller one that is nearly as far, and if it may alert."""
    losses = [intervention.losses(suspect.swap, pairs.rows, pairs.other) for suspect in suspects]
    excess = [float(lost.mean()) - one.threshold(pairs, lost) for one, lost in zip(suspects, losses, strict=True)]
    near = max(excess) - 0.1 * max(max(excess), 0)
    best = next((number for number, own in enumerate(excess) if own >= near), 0)
    return suspects[best], excess[best] + _interval(losses[best])[1] > 0


def verdict_on_suspects(intervention: Intervention, suspects: list[Suspect], proposing: Pairs, pairs: Pairs) -> Verdict:
    """Measures the effect of the likeliest part that is no one class's own, beyond the strongest control."""
    suspect, may_alert = _likeliest(intervention, suspects, proposing)
    pairs = pairs if may_alert else pairs.first(2 * PAIRS_TO_FOLLOW)
    after, classes = intervention.probabilities(suspect.swap, pairs.rows, pairs.other), intervention.classes[pairs.rows]
    lost = intervention.lost(after, pairs.rows)
    # The controls: a donor of the same class, for the swap's seams, and a swap elsewhere, for any change at all.
    controls = [intervention.losses(suspect.swap, pairs.rows, pairs.same), torch.zeros_like(lost)]
    if suspect.elsewhere is not None:
        controls.append(intervention.losses(suspect.elsewhere, pairs.rows, pairs.other))
    effects = lost - max(controls, key=lambda losses: float(losses.mean()))
    carriers = pairs.rows[effects.argsort(descending=True)[: max(int((effects > effects.mean() / 2).sum()), 1)]]
    tally = Tally(1, float((after.argmax(1) == classes).float().mean()))
    measured = (*_interval(effects), len(pairs), suspect.threshold(pairs, lost))
    verdict = Verdict(suspect.description, None, carriers, *measured, tally, suspect.remedy)
    trial = _Trial("swapped", suspect.swap, pairs.rows, pairs.other, after, effects)
    return replace(verdict, evidence=_evidence(intervention, [trial], 2 * EXAMPLES)) if verdict.alerts else verdict


def _interval(effects: Tensor, side: int = 1) -> tuple[float, float]:
    """The mean, and the distance to one end of its interval."""
    return float(effects.mean()), side * (half_width(effects, LEVEL) if len(effects) > 1 else 1)


def _evidence(intervention: Intervention, trials: list[_Trial], count: int) -> Evidence:
    """Of each trial, some of the samples in the half that changed more."""
    rows, changes, inputs, padded_as, predictions, confidences = [], [], [], [], [], []
    for trial in trials:
        upper = trial.effects.argsort(descending=True)[: max(len(trial.rows) // 2, count)]
        shown = upper[spaced(len(upper), count)]
        own, donors, after = trial.rows[shown], trial.donors[shown], trial.probabilities[shown].max(1)
        rows.append((own, own))
        changes += ["", trial.change] * len(own)
        inputs.append((intervention.given[own].cpu(), trial.swap(own, donors).to("cpu", intervention.given.dtype)))
        padded_as.append((own, donors if trial.as_donors else own))
        predictions.append((intervention.prediction[own], after.indices))
        confidences.append((intervention.confidence[own], after.values))

    def in_turn(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        return torch.cat([torch.stack(pair, 1).flatten(0, 1) for pair in pairs])

    label, prediction, mask = intervention.classes[in_turn(rows)], in_turn(predictions), intervention.passes.mask
    outcome = Outcome(label, label, prediction, in_turn(confidences), label != prediction)
    mask = None if mask is None else mask[in_turn(padded_as)].cpu()
    return Evidence(in_turn(rows).tolist(), changes, in_turn(inputs), mask, outcome)
