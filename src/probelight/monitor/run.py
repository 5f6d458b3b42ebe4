"""One run on one probe: from a model and samples to plain results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from probelight.core.batch import Batch
from probelight.core.config import Config
from probelight.core.messages import Messages, ProbelightError
from probelight.core.results.moment import Moment
from probelight.core.results.naming import Naming
from probelight.core.results.results import Results
from probelight.data.class_names import Classes
from probelight.data.naming import completed_naming, given_naming
from probelight.data.samples import Samples
from probelight.execution.chunks import Chunker
from probelight.execution.passes import Passes
from probelight.execution.plan import Plan
from probelight.inspection.call import Call
from probelight.inspection.step.checked import Wish
from probelight.inspection.step.dry_run import Step
from probelight.inspection.step.program import PASS_FORWARD
from probelight.inspection.step.signature import by_signature
from probelight.monitor.faults import Faults
from probelight.monitor.loop import Loop
from probelight.monitor.observing import OPAQUE, OWN_FORWARD, REFUSED, UNCHECKED, StepCheck, check_dry_run
from probelight.monitor.probe_state import ProbeState
from probelight.objectives.objective import MADE_BY_STEP

Part = TypeVar("Part")


class Analysis(Generic[Part]):
    """What a run computes. Each rank measures a part, and the parts are then put together."""

    section: ClassVar[str] = ""  # of the logged keys, after the prefix
    splits: ClassVar[bool] = True  # False where rank zero does all the work
    gathers: ClassVar[bool] = True  # False where the other ranks need nothing but the scalars
    fresh: ClassVar[bool] = False  # it takes other samples at every run
    any_size: ClassVar[bool] = False  # it measures a part for each size of sample
    background = 0  # how many samples it needs from outside the probe

    def check(self, model: nn.Module) -> None:
        """Raises for an argument that the model alone, without any data, shows to be wrong."""

    def wish(self, config: Config) -> Wish:
        """What it needs of the step."""
        return Wish(config.output, whole_output=callable(config.target))

    def measure(self, run: "Run", call: Call) -> Part:
        """Makes this rank's passes, in isolation. `call` holds the probe and then the background."""
        raise NotImplementedError

    def conclude(self, run: "Run", parts: list[Part]) -> Results:
        """Puts the parts together, on every rank."""
        raise NotImplementedError

    def begin(self) -> None:
        """Forgets an earlier training."""

    def state_dict(self, config: Config) -> dict[str, Any]:
        """What it adds to a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class Run:
    """A model, some samples and the options. The other fields tie the run to a training, and to the runs before it."""

    model: nn.Module
    samples: Samples
    config: Config
    moment: Moment = field(default_factory=lambda: Moment("validate", 0, 0))
    number: int = 0  # of the validation
    loop: Loop = field(default_factory=Loop)
    loader: Any = None
    state: ProbeState = field(default_factory=ProbeState)
    chunker: Chunker = field(default_factory=Chunker)
    faults: Faults = field(default_factory=lambda: Faults(Messages(), raise_all=True))
    first_row: int = 0  # of its samples in the probe, which is not 0 for those of another size

    @property
    def messages(self) -> Messages:
        return self.faults.messages

    def results(self, analysis: Analysis[Part]) -> Results | None:
        """The analysis's results, or None after a fault on any rank."""
        ranks, state = self.loop.ranks, self.state
        own: list[Part] = []  # stays empty after a fault
        split = analysis.splits and not ranks.sharded
        if split or ranks.sharded or ranks.rank == 0:
            with self.faults.guard(f"The run{state.label}"):
                own = self._measure_in_isolation(analysis)
        gathered = ranks.gather(own, self.faults)[: None if split else 1] if analysis.gathers else [own]
        check, state.check = state.check, None
        if not all(gathered):
            state.forget_model()
            return None
        with self.faults.guard(f"Reporting{state.label}"):
            results = analysis.conclude(self, [part for parts in gathered for part in parts or ()])
            return replace(results, check=check.text if check else UNCHECKED)
        return None

    def naming(
        self, plan: Plan | None = None, labels: Tensor | None = None, index: Sequence[int] | None = None
    ) -> Naming:
        """The user's names, and else those that are found. Class names need the plan, and are held against `labels`."""
        classes = None
        if plan is not None and (task := plan.objective.task) is not None:
            relabelled = plan.objective.label_path == MADE_BY_STEP
            classes = Classes(task.classes, self.model.get_submodule(plan.head), labels, index, relabelled)
        return completed_naming(given_naming(self.config), self.loader, self.model, self.loop.datamodule, classes)

    def passes(self, call: Call, plan: Plan, seed: int) -> Passes:
        """The passes over all the samples of `call`, on this rank."""
        return Passes(call, plan, self.chunker, seed, self.messages)

    def _measure_in_isolation(self, analysis: Analysis[Part]) -> list[Part]:
        """This rank's part for each size of sample."""
        parts, run = [], self
        with self.loop.isolated(self.model, self.config.seed):
            for samples in (self.samples, *self.samples.other_sizes):
                run = replace(run, samples=samples)
                parts += run._measure(analysis)
                run = replace(run, first_row=run.first_row + samples.size)
        return parts

    def _measure(self, analysis: Analysis[Part]) -> list[Part]:
        loop, ranks, loader = self.loop, self.loop.ranks, self.state.probe.loader
        with ranks.alone():
            batch = loop.as_step_gets_it(self.model, self.samples, loader)
        with loop.precision(self.model, batch):
            with ranks.alone():
                call = self._call(loop.step_of(self.model, loader), batch, analysis.wish(self.config))
                if call is not None and ranks.count > 1:  # at every run: a model may begin to talk after a warm-up
                    call.function(call.arguments.take([0, 0]).tree)
            if call is None:
                return []
            if not self.first_row:
                self._notice_change(call, analysis.fresh)
            return [analysis.measure(self, call)]

    def _call(self, step: Step | None, batch: Batch, wish: Wish) -> Call | None:
        """The model bound to the samples. None where the check has failed, or must wait for a real step."""
        state, messages = self.state, self.messages
        state.follow_model(self.model)
        if self.config.forward is not None:
            state.check = StepCheck(None, OWN_FORWARD)
            return Call.through(self.model, self.config.forward, batch)
        if state.check is None:
            try:
                if self.loop.edits_batches:
                    raise ProbelightError("A hook may change each batch, and only a real step shows how.")
                state.check = StepCheck(None, UNCHECKED) if step is None else check_dry_run(step, batch, wish)
            except ProbelightError as error:
                if step is None or step.name != "validation_step" or self.moment.stage != "before":
                    raise
                messages.inform(f"there is no run before training, because it needs a real step. {error}")
                return None
        if state.check is REFUSED:
            return None
        if state.check is OPAQUE:
            raise ProbelightError(
                f"The step gives its batch to no module with parameters that we can see. {PASS_FORWARD}"
            )
        checked = state.check.step
        state.follow_step(checked.outline if checked else None)
        if checked is None:
            messages.inform(f"no step shows how the model is called, so it gets the batch as it is. {PASS_FORWARD}")
            return by_signature(self.model, batch)
        for remark in checked.remarks:
            messages.inform(remark)
        if checked.doubt:
            messages.warn(checked.doubt)
        return checked.call(batch, prepared=self.samples.form == "model")

    def _notice_change(self, call: Call, fresh: bool) -> None:
        size = sum(tensor.shape[1:].numel() for tensor in call.arguments.tensors.values())
        if self.state.follow_samples(f"{'' if fresh else self.samples.fingerprint}-{size}") and not fresh:
            self.messages.announce(
                f"the data or the input size has changed, so the probe{self.state.label} was taken again at epoch "
                f"{self.moment.epoch}. Maps from before are not compared with later ones."
            )
