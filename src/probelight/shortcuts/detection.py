"""One search for shortcuts. A third of the samples propose places, and the data's own signs propose cues."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from probelight.core.outcome import NO_LABEL
from probelight.isolation.randomness import private_generator
from probelight.shortcuts.cues.choice import cues_for
from probelight.shortcuts.cues.cue import Swap
from probelight.shortcuts.patches import Patches
from probelight.shortcuts.places import Places
from probelight.shortcuts.reliance import verdict_on_lead, verdict_on_suspects
from probelight.shortcuts.survey import Clue, Survey
from probelight.shortcuts.swapping import Intervention, pair_up
from probelight.shortcuts.users_swaps import verdict_on_swap
from probelight.shortcuts.verdict import Verdict
from probelight.shortcuts.words import Words

PROPOSING_SHARE = 1 / 3
FEWEST_PAIRS = 8
FRAME_FIRST = 0.15  # a bar is also a mark that recurs, and a frame is the better name for it


def detect(
    intervention: Intervention,
    expected: Tensor | None,
    columns: Sequence[str],
    words: Callable[[list[int]], list[str]],
    swaps: Mapping[str, Swap],
) -> list[Verdict]:
    """A verdict on each cue that was tested. There are none if too few samples, or one class only, are right."""
    classes, kind = intervention.classes, intervention.passes.layout.kind
    usable = classes == intervention.prediction
    generator = private_generator(intervention.passes.seed)
    order = torch.randperm(len(classes), generator=generator)
    order = order[classes[order] != NO_LABEL]
    cut = int(len(order) * PROPOSING_SHARE)
    if cut < FEWEST_PAIRS:
        return []
    proposing, testing = (pair_up(half, classes, usable, generator) for half in (order[:cut], order[cut:]))
    if len(proposing) < FEWEST_PAIRS / 2 or len(testing) < FEWEST_PAIRS:
        return []

    if kind == "text":
        texts = Words(intervention, expected)
        survey, suspects, patches = Survey(intervention, texts.outside), texts.suspects(proposing, words), None
    else:
        places = Places(intervention, expected)
        survey, maps = Survey(intervention, places.outside), places.attributions(proposing)
        suspects = places.suspects(maps, columns)
        patches = None if kind == "table" else Patches(survey, proposing, maps)
    cues = cues_for(intervention.form, intervention.samples, columns, words)
    clues = [clue for cue in cues for clue in survey.clues(cue)] + (patches.clues() if patches else [])
    verdicts = _one_for_each_cause(survey, [(clue, verdict_on_lead(intervention, survey.lead(clue))) for clue in clues])
    place = verdict_on_suspects(intervention, suspects, proposing, testing)
    verdicts = _with_place(verdicts, place)
    if patches and not any(one.description.cue == "patch" for one in verdicts):
        explained = any(one.alerts for one in verdicts)  # a part of a bar or a noisy patch wins samples over too
        leads = [replace(lead, suspicion=0) if explained else lead for lead in patches.leads(order[cut:])]
        verdicts += [verdict_on_lead(intervention, lead) for lead in leads]
    return verdicts + [
        verdict_on_swap(intervention, name, swap, proposing, order[cut:]) for name, swap in swaps.items()
    ]


def _one_for_each_cause(survey: Survey, tested: list[tuple[Clue, Verdict]]) -> list[Verdict]:
    """Silences the side effects of a class's clearest cue: those that are far weaker, or that go when it does."""

    def clearness(pair: tuple[Clue, Verdict]) -> float:
        clue, verdict = pair
        return clue.separation.strength + verdict.effect / 2 + FRAME_FIRST * (clue.cue.name == "frame")

    causes: list[tuple[Clue, Verdict]] = []
    verdicts = []
    for clue, verdict in sorted(tested, key=clearness, reverse=True):
        of_two = len(survey.labels) == 2 and clue.cue.has_opposite
        related = [(cause, known) for cause, known in causes if known.label == verdict.label or of_two]
        if verdict.alerts and any(
            verdict.effect < x.effect / 2 or survey.explains(cause, clue) for cause, x in related
        ):
            verdict = _silenced(verdict)
        causes += [(clue, verdict)] * verdict.alerts
        verdicts.append(verdict)
    return verdicts


def _with_place(verdicts: list[Verdict], place: Verdict) -> list[Verdict]:
    """Adds the verdict on a place. One class's cue in that place says more than it, and several say less."""
    found = [one for one in verdicts if one.alerts]
    there = [one for one in found if one.description.overlaps(place.description.where)]
    if place.alerts and len(there) > 1:
        return [place, *(_silenced(one) if any(one is other for other in there) else one for one in verdicts)]
    in_frame = place.description.cue == "region" and any(one.description.cue == "frame" for one in found)
    return [*verdicts, _silenced(place) if there or in_frame else place]


def _silenced(verdict: Verdict) -> Verdict:
    return replace(verdict, suspicion=0, evidence=None)
