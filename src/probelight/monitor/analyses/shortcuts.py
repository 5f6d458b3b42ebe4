"""The search for shortcuts: the work of `ShortcutDetector`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from probelight.core.arguments import loaded
from probelight.core.config import Config
from probelight.core.messages import ProbelightError
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.panels import EvidencePanel
from probelight.core.results.results import Results
from probelight.execution.plan import Plan, TracedModel
from probelight.inspection.call import Call
from probelight.inspection.inputs import ImageList
from probelight.inspection.regions import RegionSpec
from probelight.monitor.run import Analysis, Run
from probelight.objectives.classification import Multiclass
from probelight.output.pictures.panels import draw_panel
from probelight.shortcuts.detection import Verdict, detect
from probelight.shortcuts.expected import expected_in
from probelight.shortcuts.finding import Finding

FEWEST_SAMPLES = 24
MOST_IN_CHECKPOINT = 12


class Shortcuts(Analysis[Verdict | None]):
    """Looks for a shortcut in fresh samples, and keeps the findings."""

    section = "shortcut"
    splits = False  # each step of the search needs the whole of the one before
    fresh = True

    def __init__(self, expected: RegionSpec | Sequence[str | int] | None = None, stop: bool = False) -> None:
        self.expected: Any = loaded("expected", expected)
        self.stop = stop
        self.findings: list[Finding] = []

    def begin(self) -> None:
        self.findings = []

    def measure(self, run: Run, call: Call) -> Verdict | None:
        plan = run.state.plan = run.state.plan or self._plan(run, call)
        task: Any = plan.objective.task
        passes, naming = run.passes(call, plan, run.config.seed + run.number), run.naming()
        columns = naming.columns(plan.layout.grid(passes.inputs)[0])
        expected = expected_in(passes, self.expected, columns, naming.tokens)
        if run.moment.stage == "before":  # the arguments have been checked, and there is nothing yet to accuse
            return None
        return run.chunker.attempt(partial(detect, passes, task, expected, columns, naming.words))

    def conclude(self, run: Run, parts: list[Verdict | None]) -> Results:
        verdict = parts[0]
        if run.moment.stage == "before":
            return Results()
        results = Results({"score": 0.0 if verdict is None else verdict.effect})
        if verdict is not None and verdict.alerts:
            results.stop_training = self.stop
            if run.loop.ranks.rank == 0:
                results.panels["evidence"] = _evidence(run, verdict)
            if not any(found.is_like(verdict.where) for found in self.findings):
                self._announce(run, verdict, results)
        return results

    def state_dict(self, config: Config) -> dict[str, Any]:
        findings = [] if config.private else self.findings[:MOST_IN_CHECKPOINT]  # they may quote tokens
        return {"findings": [asdict(replace(found, picture=None)) for found in findings]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.findings = [Finding(**found) for found in state["findings"]]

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

    def _announce(self, run: Run, verdict: Verdict, results: Results) -> None:
        picture, moment = None, run.moment
        if "evidence" in results.panels:
            with run.faults.guard("Drawing the evidence"):
                picture = draw_panel(results.panels["evidence"], str(moment))
        measured = (verdict.effect, verdict.uncertainty, verdict.samples)
        self.findings.append(Finding(moment.epoch, moment.step, verdict.region, verdict.where, *measured, picture))
        # W&B uploads the console, and a finding may quote tokens.
        hidden = "a possible shortcut was found. See the callback's `findings`."
        text = hidden if run.config.private else str(self.findings[-1])
        results.texts["findings"] = "\n\n".join(map(str, self.findings))
        results.alerts.append(("probelight: a possible shortcut", text))
        run.faults.note(f"finding {len(self.findings)}", text)


def _evidence(run: Run, verdict: Verdict) -> EvidencePanel:
    evidence, index = verdict.evidence, run.samples.index or range(run.samples.size)
    captions = [f"{index[row]}{' swapped' * (place % 2)}" for place, row in enumerate(evidence.rows)]
    layout, labels = run.state.plan.layout, evidence.outcome.label if run.state.plan.objective.label_path else None
    naming = run.naming(run.state.plan, labels, run.samples.index and [index[row] for row in evidence.rows])
    samples = AnnotatedSamples(evidence.inputs, evidence.mask, layout, evidence.outcome, captions, naming)
    return EvidencePanel(verdict.region, verdict.effect, verdict.uncertainty, samples, evidence.marks)
