"""Maps of the class that a model chose, where that is the wrong one."""

from dataclasses import replace

import torch

from probelight.core.attribution import Attribution
from probelight.core.rows import indices
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs
from probelight.methods.base import Method


def explains_labels(passes: Passes) -> bool:
    target = passes.plan.objective.target
    return isinstance(target, str) and target != "predicted" and passes.shared.outcome.mistaken is not None


def maps_of_predictions(method: Method, needs: Needs, passes: Passes, of_labels: Attribution) -> Attribution:
    """The heatmaps for the predicted classes, with a row for each sample. Those of right predictions are not used."""
    mistaken, evidence = passes.shared.outcome.mistaken, torch.zeros_like(of_labels.evidence)
    assert mistaken is not None
    # To know which they are, the host would have to wait for a GPU.
    rows = mistaken.nonzero()[:, 0].tolist() if mistaken.is_cpu else list(range(len(passes)))
    if rows:
        plan = replace(passes.plan, objective=replace(passes.plan.objective, target="predicted"))
        positions = [passes.positions[row] for row in rows]
        others = Passes(
            passes.call.take(rows),
            plan,
            passes.chunker,
            passes.seed,
            passes.messages,
            [needs],
            positions,
            passes.background,
            passes.assumptions,
        ).begin()
        found = others.heatmaps.completed(method.attribute(others, needs), others.shared.outcome)
        evidence[indices(rows, evidence.device)] = found.evidence
    return Attribution.of_evidence(evidence, signed=of_labels.signed_heatmap is not None)
