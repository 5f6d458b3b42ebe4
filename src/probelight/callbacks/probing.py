"""The steps of a run that every callback shares: take the samples, measure them in isolation, gather, write."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch

from probelight.callbacks.faults import Faults
from probelight.callbacks.loaders import loaders_of, step_of
from probelight.callbacks.monitors import publish
from probelight.callbacks.probe import Probe
from probelight.callbacks.ranks import Ranks, why_unsupported
from probelight.callbacks.route import by_signature, find_route
from probelight.callbacks.samples import Request, Samples
from probelight.callbacks.sandbox import as_step_gets_it, precision, sandbox
from probelight.callbacks.schedule import ScheduledCallback, has_validation, loaders_in
from probelight.callbacks.track import Track
from probelight.engine.call import Call, Forward
from probelight.messages import ArgumentError, unknown
from probelight.methods.base import checked_name
from probelight.writers.record import Record
from probelight.writers.routing import writers_for

Part = TypeVar("Part")

STATE_VERSION = 1
SECTIONS = ("shortcut", "representation")


@dataclass(frozen=True)
class Run:
    """One probe in one run."""

    trainer: Any
    ranks: Ranks
    track: Track
    loader: Any
    samples: Samples
    before_training: bool


class ProbingCallback(ScheduledCallback, Generic[Part]):
    """A subclass measures its rank's share of a probe, and reports on the shares of all ranks."""

    section: ClassVar[str] = ""  # of the logged keys, after the prefix

    def __init__(
        self,
        probes: Mapping[str, Probe],
        *,
        background: int,
        forward: Forward | None,
        label: str | int | None,
        every_n_validations: int,
        sharded: bool,
        on_error: Literal["warn", "raise"],
        name: str,
        seed: int,
        fresh: bool = False,
    ) -> None:
        for part in name.split("/") if isinstance(name, str) else [name]:
            checked_name("`name`", part)
        super().__init__(name, every_n_validations)
        if on_error not in ("warn", "raise"):
            raise unknown("`on_error`", str(on_error), ("warn", "raise"))
        if forward is not None and not callable(forward):
            raise ArgumentError(f"`forward` must be a function (module, batch) -> output, not {forward!r}.")
        self.requests = {key: Request(probe, background, label, seed, fresh) for key, probe in probes.items()}
        self.forward, self.sharded, self.seed = forward, sharded, seed
        self.faults = Faults(self.messages, raise_all=on_error == "raise")
        self._tracks: list[Track] = []
        self._published: set[str] = set()
        self._fingerprints: dict[str, str] = {}

    def measure(self, run: Run, call: Call) -> Part:
        """Runs in isolation, on every rank. `call` holds the probe and then the background."""
        raise NotImplementedError

    def report(self, run: Run, parts: list[Part], record: Record) -> None:
        """Runs on every rank. Rank zero's record is written."""
        raise NotImplementedError

    def owns(self, key: str) -> bool:
        rest = key.removeprefix(f"{self.name}/")
        section = rest.removeprefix("test/").partition("/")[0]
        return rest != key and (section if section in SECTIONS else "") == self.section

    def forget(self, track: Track) -> None:
        """The probe has changed, so earlier runs cannot be compared with later ones."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.messages.silent = not trainer.is_global_zero
        self.faults.training_has_begun = False
        reason = why_unsupported(trainer.strategy, self.sharded)
        self.enabled = reason is None
        if reason is not None and stage != "predict":
            self.messages.warn(f"switched off. {reason}")
        self._prefix = "/".join(filter(None, [self.name, "test" if stage == "test" else "", self.section]))
        self._tracks = [Track(self._prefix, key, request) for key, request in self.requests.items()]
        if stage == "fit":  # a checkpoint's state is loaded after this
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
        ranks, record = Ranks(trainer), _new_record(trainer, before_training)
        with torch.inference_mode(False):
            loaders = []
            with self.faults.guard("Taking the probe"):
                loaders = loaders_of(trainer, module, self.seed)
            for track in self._tracks:
                self._run_track(trainer, module, ranks, track, loaders, record, before_training)
            if ranks.rank == 0 and record.scalars:
                record.scalars[f"{self._prefix}/seconds"] = time.perf_counter() - started
                for destination, write in writers_for(trainer.loggers, trainer.default_root_dir):
                    with self.faults.guard(f"Writing to {destination}"):
                        write(record)
            results = [result for result in ranks.gather((record.scalars, self.faults.found)) if result]
            self.faults.settle([fault for _, faults in results for fault in faults])
            if not before_training:
                publish(trainer, self.owns, self._published, results[0][0], self.messages)

    def _run_track(
        self,
        trainer: Any,
        module: Any,
        ranks: Ranks,
        track: Track,
        loaders: list[Any],
        record: Record,
        before_training: bool,
    ) -> None:
        samples = None
        if ranks.rank == 0:
            with self.faults.guard("Taking the probe"):
                samples = track.read(loaders, self.validations)
        samples = ranks.from_first(samples, self.faults)
        if samples is None:
            return
        run = Run(trainer, ranks, track, track.loader_among(loaders), samples, before_training)
        part = None
        with self.faults.guard(f"The run{track.label}"), sandbox(trainer, module, self.seed):
            batch = as_step_gets_it(trainer, module, samples, track.probe.loader)
            with precision(trainer, module, batch):
                with ranks.alone():
                    call = self._call(run, module, batch)
                part = self.measure(run, call)
        parts = ranks.gather(part, self.faults)[: 1 if ranks.sharded else None]
        if any(part is None for part in parts):
            track.start_afresh()
            return
        with self.faults.guard(f"Reporting{track.label}"):
            self.report(run, [part for part in parts if part is not None], record)

    def _call(self, run: Run, module: Any, batch: Any) -> Call:
        track = run.track
        track.follow_model(module)
        if self.forward is not None:
            call = Call.through(module, self.forward, batch)
        else:
            if track.route is None:  # looked for again at each run: the step may need what validation sets up
                track.route = find_route(module, step_of(run.trainer), batch, track.probe.loader, self.messages)
                track.plan = None
            call = (track.route or by_signature)(module, batch)
        shapes = [tensor.shape[1:] for tensor in call.arguments.tensors.values()]
        fingerprint = f"{'' if track.fresh else run.samples.fingerprint}-{sum(shape.numel() for shape in shapes)}"
        if self._fingerprints.setdefault(track.prefix, fingerprint) != fingerprint:
            self._fingerprints[track.prefix] = fingerprint
            if not track.fresh:
                self.messages.announce(
                    f"the data or the input size has changed, so the probe{track.label} was taken again at epoch "
                    f"{run.trainer.current_epoch}. Maps from before are not compared with later ones."
                )
            track.plan = None
            self.forget(track)
        return call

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


def _new_record(trainer: Any, before_training: bool) -> Record:
    # Lightning logs the user's metrics at this count, which differs from `global_step`.
    step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    when = f"Epoch {trainer.current_epoch}, step {step}"
    if before_training:
        when = f"Resumed at step {step}" if step else "Before training"
    elif trainer.state.fn != "fit":
        when = f"{'Test' if trainer.testing else 'Validation'} at step {step}"
    return Record(
        step, trainer.current_epoch, when, "start" if before_training and not step else str(trainer.current_epoch)
    )
