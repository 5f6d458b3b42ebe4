"""The steps of a run that every callback shares: take the samples, measure them in isolation, gather, write."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch

from probelight.callbacks.faults import Faults
from probelight.callbacks.loaders import loaders_of, step_of
from probelight.callbacks.naming import ClassNames, completed_naming, given_naming
from probelight.callbacks.probe import Probe
from probelight.callbacks.progress import showing_progress
from probelight.callbacks.ranks import Ranks, why_unsupported
from probelight.callbacks.route import by_signature, find_route
from probelight.callbacks.samples import Request, Samples
from probelight.callbacks.sandbox import as_step_gets_it, precision, sandbox
from probelight.callbacks.schedule import ScheduledCallback, has_validation, loaders_in, new_record
from probelight.callbacks.track import Track
from probelight.engine.batch import Batch
from probelight.engine.call import Call, Forward
from probelight.engine.chunks import Chunker
from probelight.engine.layout import Kind
from probelight.engine.options import Options, Target
from probelight.engine.passes import Passes
from probelight.engine.plan import Plan
from probelight.messages import ArgumentError, unknown
from probelight.methods.base import checked_name
from probelight.render.scene import Naming
from probelight.writers.record import Record
from probelight.writers.routing import writers_for

Part = TypeVar("Part")

STATE_VERSION = 1
RAN_OUT = (
    "memory ran out, so passes now take {} samples at a time, with the same results. Pass `chunk_size=` to start there."
)


@dataclass(frozen=True)
class Run:
    """One probe in one run."""

    trainer: Any
    ranks: Ranks
    track: Track
    loader: Any
    samples: Samples
    record: Record  # rank zero's is written


class ProbingCallback(ScheduledCallback, Generic[Part]):
    """A subclass measures its rank's share of a probe, and reports on the shares of all ranks."""

    splits: ClassVar[bool] = True  # False where rank zero does all the work

    def __init__(
        self,
        probes: Mapping[str, Probe],
        target: Target = "auto",
        background: int = 0,
        fresh: bool = False,
        /,
        *,
        forward: Forward | None = None,
        input: str | int | None = None,
        output: str | int | None = None,
        label: str | int | None = None,
        task: str | None = None,
        kind: Kind | None = None,
        class_names: ClassNames | None = None,
        feature_names: Sequence[str] | None = None,
        tokenizer: Any = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        every_n_validations: int = 1,
        time_budget: float | None = None,
        chunk_size: int | None = None,
        private: bool = False,
        sharded: bool = False,
        on_error: Literal["warn", "raise"] = "warn",
        name: str = "xai",
        seed: int = 0,
    ) -> None:
        for part in name.split("/") if isinstance(name, str) else [name]:
            checked_name("`name`", part)
        super().__init__(name, every_n_validations, time_budget)
        if on_error not in ("warn", "raise"):
            raise unknown("`on_error`", str(on_error), ("warn", "raise"))
        if forward is not None and not callable(forward):
            raise ArgumentError(f"`forward` must be a function (module, batch) -> output, not {forward!r}.")
        self.options = Options(target, input, output, label, task, kind, seed)
        self.forward, self.private, self.sharded, self.seed = forward, private, sharded, self.options.seed
        self.requests = {key: Request(probe, background, label, self.seed, fresh) for key, probe in probes.items()}
        self.naming = given_naming(class_names, feature_names, tokenizer, mean, std)
        self.chunker = Chunker(chunk_size)
        self.faults = Faults(self.messages, raise_all=on_error == "raise")
        self._tracks: list[Track] = []
        self._fingerprints: dict[str, str] = {}

    def measure(self, run: Run, call: Call) -> Part:
        """Runs in isolation, on every rank. `call` holds the probe and then the background."""
        raise NotImplementedError

    def report(self, run: Run, parts: list[Part]) -> None:
        """Runs on every rank, and fills in the run's record."""
        raise NotImplementedError

    def begin(self) -> None:
        """A new training begins."""

    def forget(self, track: Track) -> None:
        """The probe has changed, so earlier runs cannot be compared with later ones."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.messages.silent = not trainer.is_global_zero
        self.faults.training_has_begun = False
        reason = why_unsupported(trainer.strategy, self.sharded)
        self.enabled = reason is None
        self.chunker.lockstep = self.enabled and Ranks(trainer).sharded
        if reason is not None and stage != "predict":
            self.messages.warn(f"switched off. {reason}")
        self._prefix = "/".join(filter(None, [self.name, "test" if stage == "test" else "", self.section]))
        self._tracks = [Track(self._prefix, key, request) for key, request in self.requests.items()]
        if stage == "fit" and not trainer.global_step:  # a checkpoint's state is loaded after this
            self.begin()
            self.validations, self._fingerprints = 0, {}
            for track in self._tracks:
                self.forget(track)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._tracks = []  # they hold loaders and samples

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.enabled and not has_validation(trainer):
            if not all(track.probe.is_explicit for track in self._tracks):
                self.messages.warn(
                    "there is no validation to take a probe from. Add one, or pass `probe=Probe(batch=...)` or "
                    "`Probe(indices=...)` to explain samples of your own or of the training set at each epoch's end."
                )
            self._tracks = [track for track in self._tracks if track.probe.is_explicit]
        super().on_train_start(trainer, pl_module)
        self.faults.training_has_begun = True

    def offer(self, trainer: Any, batch: Any, first: bool, loader: int) -> None:
        for track in self._tracks:
            if trainer.is_global_zero and track.probe.loader == loader:
                with self.faults.guard("Taking the probe"):
                    track.offer(
                        loaders_in(trainer._active_loop._combined_loader), batch, first, not trainer.sanity_checking
                    )

    def run(self, trainer: Any, module: Any, before_training: bool = False) -> None:
        started = time.perf_counter()
        ranks, record = Ranks(trainer), new_record(trainer, before_training)
        with torch.inference_mode(False), showing_progress(trainer, self.chunker, self.messages.speaker):
            loaders = []
            with self.faults.guard("Taking the probe"):
                loaders = loaders_of(trainer, module, self.seed)
            for track in self._tracks:
                if samples := self._take_samples(ranks, track, loaders):
                    self._run_track(Run(trainer, ranks, track, track.loader_among(loaders), samples, record), module)
            if self.chunker.ran_out:
                self.faults.note("memory", RAN_OUT.format(self.chunker.size))
            if ranks.rank == 0 and not record.is_empty:
                record.scalars[f"{self._prefix}/seconds"] = time.perf_counter() - started
                self.write(trainer, record)
            results = [result for result in ranks.gather((record.scalars, self.faults.found)) if result]
        self.faults.settle([fault for _, faults in results for fault in faults])
        if not before_training:
            self.publisher.publish(trainer, results[0][0])

    def write(self, trainer: Any, record: Record) -> None:
        for destination, write in writers_for(trainer.loggers, trainer.default_root_dir):
            with self.faults.guard(f"Writing to {destination}"):
                write(record.aggregates() if self.private else record)

    def naming_for(self, run: Run) -> Naming:
        return completed_naming(self.naming, run.loader, run.trainer.lightning_module, run.trainer.datamodule)

    def passes_for(self, call: Call, plan: Plan, seed: int) -> Passes:
        """Over all the samples of `call`, on this rank."""
        return Passes(call, plan, self.chunker, seed, self.messages)

    def _take_samples(self, ranks: Ranks, track: Track, loaders: list[Any]) -> Samples | None:
        samples = None
        if ranks.rank == 0:
            with self.faults.guard("Taking the probe"):
                samples = track.read(loaders, self.validations)
        if self.splits or ranks.sharded:
            return ranks.from_first(samples, self.faults)
        outline = ranks.from_first(samples and replace(samples, batch=Batch(None, 0, {})))
        return samples or outline

    def _run_track(self, run: Run, module: Any) -> None:
        ranks, track = run.ranks, run.track
        own: list[Part] = []  # stays empty after a fault
        split = self.splits and not ranks.sharded
        if split or ranks.sharded or ranks.rank == 0:
            with self.faults.guard(f"The run{track.label}"):
                own.append(self._measure_in_isolation(run, module))
        gathered = ranks.gather(own, self.faults)[: None if split else 1]
        if not all(gathered):
            track.start_afresh()
            return
        with self.faults.guard(f"Reporting{track.label}"):
            self.report(run, [parts[0] for parts in gathered if parts])

    def _measure_in_isolation(self, run: Run, module: Any) -> Part:
        trainer, ranks = run.trainer, run.ranks
        with sandbox(trainer, module, self.seed):
            with ranks.alone():
                batch = as_step_gets_it(trainer, module, run.samples, run.track.probe.loader)
            with precision(trainer, module, batch):
                with ranks.alone():
                    call = self._call(run, module, batch)
                    if ranks.count > 1:  # at every run, because a model may begin to talk after a warm-up
                        call.function(call.arguments.take([0, 0]).tree)
                self._notice_change(run, call)
                return self.measure(run, call)

    def _call(self, run: Run, module: Any, batch: Any) -> Call:
        track = run.track
        track.follow_model(module)
        if self.forward is not None:
            return Call.through(module, self.forward, batch)
        if track.route is None:  # looked for again at each run: the step may need what validation sets up
            track.route = find_route(module, step_of(run.trainer), batch, track.probe.loader, self.messages)
            track.prepared = None
        return (track.route or by_signature)(module, batch)

    def _notice_change(self, run: Run, call: Call) -> None:
        track = run.track
        shapes = [tensor.shape[1:] for tensor in call.arguments.tensors.values()]
        fingerprint = f"{'' if track.fresh else run.samples.fingerprint}-{sum(shape.numel() for shape in shapes)}"
        if self._fingerprints.setdefault(track.prefix, fingerprint) != fingerprint:
            self._fingerprints[track.prefix] = fingerprint
            if not track.fresh:
                self.messages.announce(
                    f"the data or the input size has changed, so the probe{track.label} was taken again at epoch "
                    f"{run.trainer.current_epoch}. Maps from before are not compared with later ones."
                )
            track.prepared = None
            self.forget(track)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.name}]"

    def state_dict(self) -> dict[str, Any]:
        """The seed chooses the samples, so a digest of them is all that a checkpoint needs."""
        return {"version": STATE_VERSION, "validations": self.validations, "fingerprints": dict(self._fingerprints)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            self.messages.warn(
                f"the checkpoint's state has version {state_dict.get('version')}, which is newer than this probelight "
                "reads, so the count of validations starts again. Upgrade probelight to keep it."
            )
            return
        self.validations, self._fingerprints = state_dict["validations"], dict(state_dict["fingerprints"])
        self.restore(state_dict)

    def restore(self, state: dict[str, Any]) -> None:
        """Takes back what a subclass added to `state_dict`."""
