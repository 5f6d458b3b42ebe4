"""The search for shortcuts: the work of `ShortcutDetector`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from probelight.core.arguments import listed, loaded
from probelight.core.config import Config
from probelight.core.messages import ProbelightError, unknown
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.panels import EvidencePanel
from probelight.core.results.results import Results
from probelight.execution.plan import Plan, TracedModel
from probelight.inspection import names
from probelight.inspection.call import Call
from probelight.inspection.inputs import ImageList
from probelight.inspection.regions import RegionSpec
from probelight.monitor.run import Analysis, Run
from probelight.objectives.classification import Multiclass
from probelight.output.pictures.panels import draw_panel
from probelight.shortcuts.account import account_of
from probelight.shortcuts.cues.choice import NAMES, names_for
from probelight.shortcuts.cues.cue import Description, Swap
from probelight.shortcuts.detection import detect
from probelight.shortcuts.expected import expected_in
from probelight.shortcuts.finding import Finding
from probelight.shortcuts.remedy import Remedy
from probelight.shortcuts.separation import FEWEST, testable
from probelight.shortcuts.swapping import Intervention
from probelight.shortcuts.users_swaps import checked_swaps, swapped
from probelight.shortcuts.verdict import Verdict

FEWEST_SAMPLES = 24
MOST_IN_CHECKPOINT = 12
MOST_CARRIERS = 32


@dataclass(frozen=True)
class Alert:
    """A finding as rank zero sends it to the others. It lacks its picture, and a swap of the user's."""

    finding: Finding
    description: Description
    panel: EvidencePanel


@dataclass(frozen=True)
class Search:
    """What one run found."""

    scalars: dict[str, float] = field(default_factory=dict)
    alerts: list[Alert] = field(default_factory=list)  # the strongest first
    axes: int = 0  # of a batch of inputs


class Shortcuts(Analysis[Search]):
    """Looks for shortcuts in fresh samples, and keeps the findings."""

    section = "shortcut"
    splits = False  # each step of the search needs the whole of the one before
    fresh = True

    def __init__(
        self,
        expected: RegionSpec | Sequence[str | int] | None = None,
        stop: bool = False,
        interventions: Mapping[str, Swap] | None = None,
        allow: str | Sequence[str] = (),
    ) -> None:
        self.expected: Any = loaded("expected", expected)
        self.stop, self.swaps, self.allowed = stop, checked_swaps(interventions), listed(allow)
        for name in self.allowed:
            if name not in (*NAMES, *self.swaps):
                raise unknown("cue in `allow`", str(name), (*NAMES, *self.swaps))
        self.findings: list[Finding] = []

    def begin(self) -> None:
        self.findings = []

    def measure(self, run: Run, call: Call) -> Search:
        plan = run.state.plan = run.state.plan or self._plan(run, call)
        task: Any = plan.objective.task
        passes, naming = run.passes(call, plan, run.config.seed + run.number), run.naming()
        columns, given = naming.columns(plan.layout.grid(passes.inputs)[0]), plan.feed.given(call)
        expected = expected_in(passes, self.expected, columns, naming.tokens)
        if run.moment.stage == "before":  # there is nothing yet to accuse, and the arguments can be checked
            for name, swap in self.swaps.items():
                swapped(name, swap, given[:2].clone(), given[2:4].clone())
            return Search()
        intervention = run.chunker.attempt(partial(Intervention, passes, task))
        if intervention.has_labels and len(testable(intervention.labels)) < 2:
            run.messages.warn(
                f"fewer than two classes have {FEWEST} of the {call.size} samples, so most cues cannot be tested. "
                f"Pass `samples=` at least {3 * FEWEST} times the number of classes, and validate on that many."
            )
        with torch.no_grad():
            verdicts = run.chunker.attempt(partial(detect, intervention, expected, columns, naming.words, self.swaps))
        counted = sorted((one for one in verdicts if one.description.cue not in self.allowed), key=lambda x: -x.score)
        scalars = {"score": counted[0].score if counted else 0.0}
        for cue in [*names_for(plan.layout.kind, expected is not None), *self.swaps]:
            scalars[cue] = max([0.0, *(one.effect for one in verdicts if one.description.cue == cue)])
        alerts = [_alert(run, intervention, one) for one in counted if one.alerts]
        return Search(scalars, alerts, given.ndim)

    def conclude(self, run: Run, parts: list[Search]) -> Results:
        search = parts[0]
        results = Results(dict(search.scalars), stop_training=self.stop and bool(search.alerts))
        for alert in search.alerts:
            self._keep(run, alert, search.axes, results)
        return results

    def state_dict(self, config: Config) -> dict[str, Any]:
        findings = [] if config.private else self.findings[:MOST_IN_CHECKPOINT]  # they may quote tokens
        return {"findings": [found.to_state() for found in findings]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.findings = [Finding.from_state(found) for found in state["findings"]]

    def _plan(self, run: Run, call: Call) -> Plan:
        traced = TracedModel(call, run.config, run.messages)
        if not isinstance(traced.plan.objective.task, Multiclass) or isinstance(traced.plan.feed, ImageList):
            raise ProbelightError("It tests classifiers whose inputs all have one size. Leave it out for this model.")
        if not traced.trace.differentiable:
            raise ProbelightError("The output has no gradient for the input. Pass a differentiable `forward=`.")
        if call.size < FEWEST_SAMPLES:
            raise ProbelightError(
                f"It needs {FEWEST_SAMPLES} validation samples, and has {call.size}. Validate on more."
            )
        return traced.plan

    def _keep(self, run: Run, alert: Alert, axes: int, results: Results) -> None:
        """Announces a new finding. One from a checkpoint gets its remedy back."""
        finding, panel = alert.finding, alert.panel
        if finding.cue in self.swaps:
            finding = replace(finding, cure=Remedy(self.swaps[finding.cue], axes))
        known = next((at for at, x in enumerate(self.findings) if x.is_like(alert.description, finding.label)), None)
        if run.loop.ranks.rank == 0 and (known is None or not results.panels):
            results.panels["evidence"] = panel
        if known is not None:
            self.findings[known] = replace(self.findings[known], cure=self.findings[known].cure or finding.cure)
            return
        with run.faults.guard("Drawing the evidence"):
            finding = replace(finding, picture=draw_panel(panel, str(run.moment)) if run.loop.ranks.rank == 0 else None)
        self.findings.append(finding)
        # W&B uploads the console, and a finding may quote tokens.
        hidden = "a possible shortcut was found. See the callback's `findings`."
        text = hidden if run.config.private else str(finding)
        results.texts["findings"] = "\n\n".join(map(str, self.findings))
        results.alerts.append(("probelight: a possible shortcut", text))
        run.faults.note(f"finding {len(self.findings)}", text)


def _alert(run: Run, intervention: Intervention, verdict: Verdict) -> Alert:
    panel, about, index = _evidence(run, verdict), verdict.description, run.samples.index
    name = None if verdict.label is None else panel.samples.name_of(torch.tensor(verdict.label))
    call = intervention.passes.call
    has_mask = any(names.PADDING_MASK in call.names_of(path) for path in call.arguments.fields)
    finding = Finding(
        run.moment.epoch,
        run.moment.step,
        about.region,
        about.where,
        verdict.effect,
        verdict.uncertainty,
        verdict.samples,
        cue=about.cue,
        label=verdict.label,
        carriers=[index[row] for row in verdict.carriers[:MOST_CARRIERS].tolist()] if index else [],
        account=account_of(verdict.tally, name, intervention.has_labels),
        cure=verdict.remedy and Remedy(verdict.remedy, intervention.given.ndim, verdict.moves_padding and has_mask),
    )
    return Alert(finding, about, panel)


def _evidence(run: Run, verdict: Verdict) -> EvidencePanel:
    evidence, index = verdict.evidence, run.samples.index or range(run.samples.size)
    assert evidence is not None
    captions = [f"{index[row]} {change}".strip() for row, change in zip(evidence.rows, evidence.changes, strict=True)]
    layout, labels = run.state.plan.layout, evidence.outcome.label if run.state.plan.objective.label_path else None
    naming = run.naming(run.state.plan, labels, run.samples.index and [index[row] for row in evidence.rows])
    samples = AnnotatedSamples(evidence.inputs, evidence.mask, layout, evidence.outcome, captions, naming)
    return EvidencePanel(verdict.description.region, verdict.effect, verdict.uncertainty, samples)
