"""The callback that warns when predictions depend on something that they should not."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Unpack

from PIL import Image

from probelight.callbacks.options import SharedOptions
from probelight.callbacks.probe import Probe
from probelight.callbacks.probing import ProbingCallback, Run
from probelight.engine.attribution import Attribution
from probelight.engine.call import Call
from probelight.engine.given import loaded
from probelight.engine.inputs import ImageList
from probelight.engine.plan import Plan, Survey
from probelight.engine.regions import RegionSpec
from probelight.engine.tasks import Multiclass
from probelight.messages import ProbelightError, require_count
from probelight.render.scene import Scene
from probelight.render.sheets import Sheets
from probelight.shortcuts.expected import expected_in
from probelight.shortcuts.finding import Finding
from probelight.shortcuts.inquiry import Verdict, inquire
from probelight.writers.record import Picture

FEWEST_SAMPLES = 24
MOST_IN_CHECKPOINT = 12


class ShortcutDetector(ProbingCallback[Verdict | None]):
    """At each validation, tests by intervention whether predictions depend on one region, column or token.

    Args:
        expected: what the model is meant to use. For images, masks or boxes: a field of the batch by name or position,
            a function of the batch, or one mask for all. For a table or a text, a list of columns or tokens, by name or
            number. Reliance on these never alerts, and reliance on anything else does.
        samples: how many fresh validation samples each run takes.
        stop: end training at the first finding.
        loader: which of several validation loaders the samples come from.
        options: those that all callbacks share.

    Attributes:
        findings: one for each region that has alerted.
    """

    section = "shortcut"
    splits = False  # each step of an inquiry needs the whole of the one before

    def __init__(
        self,
        expected: RegionSpec | Sequence[str | int] | None = None,
        *,
        samples: int = 256,
        stop: bool = False,
        loader: int = 0,
        **options: Unpack[SharedOptions],
    ) -> None:
        probe = Probe(require_count("samples", samples, FEWEST_SAMPLES, 8192), loader=loader)
        super().__init__({"": probe}, "auto", 0, True, **options)
        self.expected: Any = loaded("expected", expected)
        self.stop = stop
        self.findings: list[Finding] = []

    def begin(self) -> None:
        self.findings = []

    def measure(self, run: Run, call: Call) -> Verdict | None:
        plan = run.track.prepared = run.track.prepared or self._plan(call)
        task: Any = plan.objective.task
        passes, naming = self.passes_for(call, plan, self.seed + self.validations), self.naming_for(run)
        columns = naming.columns(plan.layout.grid(passes.inputs)[0])
        expected = expected_in(passes, self.expected, columns, naming.tokens)
        if run.record.stage == "before":  # the arguments have been checked, and there is nothing yet to accuse
            return None
        return self.chunker.attempt(partial(inquire, passes, task, expected, columns, naming.words))

    def report(self, run: Run, parts: list[Verdict | None]) -> None:
        verdict, prefix, record = parts[0], run.track.prefix, run.record
        if run.record.stage == "before":
            return
        record.scalars[f"{prefix}/score"] = 0.0 if verdict is None else verdict.effect
        if verdict is None or not verdict.alerts:
            return
        run.trainer.should_stop |= self.stop
        picture = None
        if run.ranks.rank == 0:
            with self.faults.guard("Drawing the evidence"):
                picture = self._picture(run, verdict, record.when)
                record.pictures[f"{prefix}/evidence"] = Picture(picture)
        if not any(found.is_like(verdict.where) for found in self.findings):
            measured = (verdict.effect, verdict.uncertainty, verdict.samples)
            self._announce(Finding(record.epoch, record.step, verdict.region, verdict.where, *measured, picture), run)

    def state_dict(self) -> dict[str, Any]:
        findings = [] if self.private else self.findings[:MOST_IN_CHECKPOINT]  # they may quote tokens
        return super().state_dict() | {"findings": [asdict(replace(found, picture=None)) for found in findings]}

    def restore(self, state: dict[str, Any]) -> None:
        self.findings = [Finding(**found) for found in state["findings"]]

    def _plan(self, call: Call) -> Plan:
        survey = Survey(call, self.options, self.messages)
        if not isinstance(survey.plan.objective.task, Multiclass) or isinstance(survey.plan.feed, ImageList):
            raise ProbelightError("It tests classifiers whose inputs all have one size. Leave it out for this model.")
        if not survey.trace.differentiable:
            raise ProbelightError("The output has no gradient for the input. Pass a differentiable `forward=`.")
        if call.size < FEWEST_SAMPLES:
            raise ProbelightError(
                f"It needs {FEWEST_SAMPLES} validation samples, and has {call.size}. Validate on more."
            )
        return survey.plan

    def _announce(self, finding: Finding, run: Run) -> None:
        self.findings.append(finding)
        # W&B uploads the console, and a finding may quote tokens.
        text = "a possible shortcut was found. See the callback's `findings`." if self.private else str(finding)
        run.record.texts[f"{run.track.prefix}/findings"] = "\n\n".join(map(str, self.findings))
        run.record.alerts.append(("probelight: a possible shortcut", text))
        self.faults.note(f"finding {len(self.findings)}", text)

    def _picture(self, run: Run, verdict: Verdict, when: str) -> Image.Image:
        evidence, index = verdict.evidence, run.samples.index or range(run.samples.size)
        names = [f"{index[row]}{' swapped' * (place % 2)}" for place, row in enumerate(evidence.rows)]
        scene = Scene(
            evidence.inputs, evidence.mask, run.track.prepared.layout, evidence.outcome, names, self.naming_for(run)
        )
        subtitle = (
            f"Swapping it removes {verdict.effect:.0%} ± {verdict.uncertainty:.1%} of the right class's probability."
        )
        maps = {"region": Attribution(evidence.marks, evidence.marks)}
        return Sheets(scene, maps, when, subtitle).comparison(verdict.region)
