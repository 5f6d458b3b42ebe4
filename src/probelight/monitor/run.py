"""One run on one probe: from a model and samples to plain results."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from probelight.core.batch import Batch
from probelight.core.config import Config
from probelight.core.messages import Messages
from probelight.core.moment import Moment
from probelight.core.naming import Naming
from probelight.core.results import Results
from probelight.data.naming import completed_naming, given_naming
from probelight.data.samples import Samples
from probelight.execution.chunks import Chunker
from probelight.execution.passes import Passes
from probelight.execution.plan import Plan
from probelight.inspection.call import Call
from probelight.inspection.step.call_path import by_signature, find_call_path
from probelight.monitor.faults import Faults
from probelight.monitor.loop import Loop
from probelight.monitor.probe_state import ProbeState

Part = TypeVar("Part")


class Analysis(Generic[Part]):
    """What a run computes. Each rank measures a part, and the parts are then put together."""

    section: ClassVar[str] = ""  # of the logged keys, after the prefix
    splits: ClassVar[bool] = True  # False where rank zero does all the work
    gathers: ClassVar[bool] = True  # False where the other ranks need nothing but the scalars
    fresh: ClassVar[bool] = False  # it takes other samples at every run
    background = 0  # how many samples it needs from outside the probe

    def check(self, model: nn.Module) -> None:
        """Raises for an argument that the model alone, without any data, shows to be wrong."""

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
                own.append(self._measure_in_isolation(analysis))
        gathered = ranks.gather(own, self.faults)[: None if split else 1] if analysis.gathers else [own]
        if not all(gathered):
            state.forget_model()
            return None
        with self.faults.guard(f"Reporting{state.label}"):
            return analysis.conclude(self, [parts[0] for parts in gathered if parts])
        return None

    def naming(self) -> Naming:
        """The user's names, and else those found in the data set and the model."""
        return completed_naming(given_naming(self.config), self.loader, self.model, self.loop.datamodule)

    def passes(self, call: Call, plan: Plan, seed: int) -> Passes:
        """The passes over all the samples of `call`, on this rank."""
        return Passes(call, plan, self.chunker, seed, self.messages)

    def _measure_in_isolation(self, analysis: Analysis[Part]) -> Part:
        loop, ranks = self.loop, self.loop.ranks
        with loop.isolated(self.model, self.config.seed):
            with ranks.alone():
                batch = loop.as_step_gets_it(self.model, self.samples, self.state.probe.loader)
            with loop.precision(self.model, batch):
                with ranks.alone():
                    call = self._call(batch)
                    if ranks.count > 1:  # at every run, because a model may begin to talk after a warm-up
                        call.function(call.arguments.take([0, 0]).tree)
                self._notice_change(call, analysis.fresh)
                return analysis.measure(self, call)

    def _call(self, batch: Batch) -> Call:
        state = self.state
        state.follow_model(self.model)
        if self.config.forward is not None:
            return Call.through(self.model, self.config.forward, batch)
        if state.call_path is None:  # looked for again at each run: the step may need what validation sets up
            state.call_path = find_call_path(self.model, self.loop.step, batch, state.probe.loader, self.messages)
            state.plan = None
        return (state.call_path or by_signature)(self.model, batch)

    def _notice_change(self, call: Call, fresh: bool) -> None:
        size = sum(tensor.shape[1:].numel() for tensor in call.arguments.tensors.values())
        if self.state.follow_samples(f"{'' if fresh else self.samples.fingerprint}-{size}") and not fresh:
            self.messages.announce(
                f"the data or the input size has changed, so the probe{self.state.label} was taken again at epoch "
                f"{self.moment.epoch}. Maps from before are not compared with later ones."
            )
