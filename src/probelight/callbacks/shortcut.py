"""The callback that warns when predictions depend on something that they should not."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import torch
from PIL import Image
from torch import Tensor

from probelight.callbacks.options import SharedOptions
from probelight.callbacks.probe import Probe
from probelight.callbacks.probing import ProbingCallback, Run
from probelight.engine.attribution import Attribution
from probelight.engine.call import Call
from probelight.engine.given import loaded
from probelight.engine.inputs import ImageList
from probelight.engine.passes import Passes
from probelight.engine.plan import Plan, Survey
from probelight.engine.regions import RegionSpec, regions_in
from probelight.engine.tasks import Multiclass
from probelight.messages import ArgumentError, ProbelightError, require_count, unknown
from probelight.render.scene import Scene
from probelight.render.sheets import Sheets
from probelight.render.tables import feature_names
from probelight.shortcuts.inquiry import Verdict, inquire
from probelight.writers.record import Picture

FEWEST_SAMPLES = 24
MOST_IN_CHECKPOINT = 12


@dataclass(frozen=True)
class Finding:
    epoch: int
    step: int
    region: str
    """In words."""
    where: dict[str, Any]
    """`box` (start and stop on each axis), `column` and `name`, `tokens` and `ids`, or `outside`."""
    effect: float
    """The share of the right class's probability that the swap takes away, beyond what the controls do."""
    uncertainty: float
    """Half the width of the effect's 99% interval."""
    samples: int
    picture: Image.Image | None = field(default=None, repr=False, compare=False)
    """The evidence. Checkpoints hold no samples, so a finding from before a resume has none."""

    def __str__(self) -> str:
        return (
            f"Epoch {self.epoch}: predictions depend on {self.region}. Taking it from a sample of another class "
            f"removes {self.effect:.0%} ± {self.uncertainty:.1%} of the right class's probability, beyond the controls "
            f"({self.samples} samples, 99% interval). This shows reliance, not guilt: look at the evidence, and if the "
            "model should use this, declare it with `expected=`."
        )

    def is_like(self, where: dict[str, Any]) -> bool:
        if "box" in where and "box" in self.where:
            return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(where["box"], self.where["box"], strict=True))
        return where == self.where or bool(set(where.get("ids", [])) & set(self.where.get("ids", [])))


@dataclass(frozen=True)
class Share:
    verdict: Verdict | None


class ShortcutDetector(ProbingCallback[Share]):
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

    def measure(self, run: Run, call: Call) -> Share:
        run.track.plan = run.track.plan or self._plan(call)
        plan = run.track.plan
        passes = self.passes_for(call, plan, self.seed + self.validations)
        naming = self.naming_for(run)
        columns = feature_names(naming, plan.layout.grid(passes.inputs)[0])
        tokens = naming.tokens or (lambda ids: [str(number) for number in ids])
        expected = self._expected(passes, columns, tokens)
        if run.record.stage == "before":  # the arguments have been checked, and there is nothing yet to accuse
            return Share(None)
        return Share(self.chunker.attempt(partial(inquire, passes, plan.objective.task, expected, columns, tokens)))

    def report(self, run: Run, parts: list[Share]) -> None:
        verdict, prefix, record = parts[0].verdict, run.track.prefix, run.record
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
            self.findings.append(Finding(record.epoch, record.step, verdict.region, verdict.where, *measured, picture))
            # W&B uploads the console, and a finding may quote tokens.
            text = (
                "a possible shortcut was found. See the callback's `findings`."
                if self.private
                else str(self.findings[-1])
            )
            record.texts[f"{prefix}/findings"] = "\n\n".join(map(str, self.findings))
            record.alerts.append(("probelight: a possible shortcut", text))
            self.faults.note(f"finding {len(self.findings)}", text)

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

    def _expected(
        self, passes: Passes, columns: Sequence[str], tokens: Callable[[list[int]], list[str]]
    ) -> Tensor | None:
        given, kind = self.expected, passes.layout.kind
        if given is None:
            return None
        if kind not in ("table", "text") or isinstance(given, Tensor) or callable(given):
            if isinstance(given, list | tuple | set):
                raise ArgumentError(
                    f"For {kind} data, `expected` takes a field with masks or boxes, a function or a tensor."
                )
            return regions_in(passes.call.batch, given, passes.layout.grid(passes.inputs), "expected")
        wanted = [given] if isinstance(given, str | int) else list(given)
        if kind == "text":
            ids = passes.plan.feed.given(passes.call).cpu()
            present = ids.unique().tolist()
            if (
                self.naming.tokens is None
                and tokens(present) == list(map(str, present))
                and any(isinstance(x, str) for x in wanted)
            ):
                raise ArgumentError(
                    "`expected` names tokens, and no tokenizer was found. Pass `tokenizer=`, or token ids."
                )
            chosen = [
                number
                for number, word in zip(present, tokens(present), strict=True)
                if number in wanted or word.strip() in wanted
            ]
            return torch.isin(ids, torch.tensor(chosen, dtype=ids.dtype))
        for column in wanted:
            if column not in (columns if isinstance(column, str) else range(len(columns))):
                raise unknown("`expected` column", str(column), columns)
        return torch.tensor([[number in wanted or name in wanted for number, name in enumerate(columns)]])

    def _picture(self, run: Run, verdict: Verdict, when: str) -> Image.Image:
        evidence, index = verdict.evidence, run.samples.index or range(run.samples.size)
        names = [f"{index[row]}{' swapped' * (place % 2)}" for place, row in enumerate(evidence.rows)]
        scene = Scene(
            evidence.inputs, evidence.mask, run.track.plan.layout, evidence.outcome, names, self.naming_for(run)
        )
        subtitle = (
            f"Swapping it removes {verdict.effect:.0%} ± {verdict.uncertainty:.1%} of the right class's probability."
        )
        maps = {"region": Attribution(evidence.marks, evidence.marks)}
        return Sheets(scene, maps, when, subtitle).comparison(verdict.region)
