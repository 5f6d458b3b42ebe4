"""Runs an analysis again and again in a training: takes the samples, makes the run, and writes its results."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from probelight.core.attribution import Attribution
from probelight.core.batch import Batch
from probelight.core.config import Config
from probelight.core.messages import Messages, ProbelightError
from probelight.core.results.moment import Moment
from probelight.core.results.results import attributions_in
from probelight.data.naming import given_naming
from probelight.data.probe import Probe
from probelight.data.samples import Form, Request
from probelight.data.source import Source
from probelight.execution.chunks import Chunker
from probelight.monitor.faults import Faults
from probelight.monitor.following import Follower
from probelight.monitor.loop import Loop
from probelight.monitor.observing import REFUSED, RealStep
from probelight.monitor.probe_state import ProbeState
from probelight.monitor.progress import showing_progress
from probelight.monitor.ranks import Ranks
from probelight.monitor.reporter import Found, Reporter
from probelight.monitor.run import Analysis, Run
from probelight.monitor.schedule import Schedule
from probelight.output.drawing import add_numbers
from probelight.output.history.writing import HistoryWriter
from probelight.output.record import Record

STATE_VERSION = 1
RAN_OUT = (
    "memory ran out, so passes now take {} samples at a time, with the same results. Pass `chunk_size=` to start there."
)


class Monitor:
    """All that a callback does, without Lightning."""

    def __init__(
        self,
        analysis: Analysis[Any],
        probes: Mapping[str, Probe],
        config: Config,
        messages: Messages,
        history: HistoryWriter | None = None,
    ) -> None:
        given_naming(config)  # refuses wrong names now
        self.analysis, self.probes, self.config = analysis, probes, config
        self.messages = messages
        self.chunker = Chunker(config.chunk_size)
        self.faults = Faults(messages, raise_all=config.on_error == "raise")
        self.schedule = Schedule(config, messages)
        self.reporter = Reporter(config, self.faults, history, has_card=not analysis.section)
        self._maps: dict[str, Attribution] = {}
        self.stop_training = False  # the last run asks for it
        self._states: dict[str, ProbeState] = {}  # by prefix: validation and test each have their own
        self._prefix = ""

    @cached_property
    def latest(self) -> dict[str, Attribution]:
        """The last run's maps. They are a copy, which the user may edit while ours are being written."""
        return {key: found.apply(torch.clone) for key, found in self._maps.items()}

    def begin_training(self) -> None:
        """Forgets an earlier training."""
        self._states, self.schedule.validations = {}, 0
        self.analysis.begin()
        self.reporter.begin()

    def open(self, ranks: Ranks, sampler_of: Callable[[Any], Any], testing: bool = False) -> None:
        """Gets ready for a fit, a validation or a test."""
        self.close()
        self.messages.silent, self.faults.training_has_begun = ranks.rank != 0, False
        self.chunker.lockstep = ranks.sharded
        config, analysis = self.config, self.analysis
        self._prefix = "/".join(filter(None, [config.name, "test" * testing, analysis.section]))
        for name, probe in self.probes.items():
            state = self._state(f"{self._prefix}/{name}".rstrip("/"))
            state.name, state.probe = name, probe
            any_size = analysis.any_size and ranks.count == 1 and probe.worst is None
            request = Request(probe, analysis.background, config.label, config.seed, analysis.fresh, any_size)
            state.source = Source(request, self.messages, sampler_of)

    def flush(self) -> None:
        """Waits until everything is written, and reports what went wrong with that."""
        self.reporter.collect(leave=0)

    def close(self) -> None:
        """Writes what is left, and lets go of loaders, samples and the model."""
        self.flush()
        for state in self._states.values():
            state.source = None
            state.forget_model()

    def do_without_validation(self) -> None:
        """Leaves out the probes that only a validation set could fill."""
        for state, _ in self._open_probes():
            if not state.probe.is_explicit:
                state.source = None
                self.messages.warn(
                    "there is no validation to take a probe from. Add one, or pass `probe=Probe(batch=...)` or "
                    "`Probe(indices=...)` to explain samples of your own or of the training set at each epoch's end."
                )

    def wants(self, ranks: Ranks, loader: int, first: bool, last: bool) -> set[Form]:
        """What the probes need of a batch of this loader."""
        return {form for follower in self._followers(ranks, loader) if (form := follower.wants(first, last))}

    def observe(self, model: nn.Module, loop: Loop, loader: int, real: RealStep) -> None:
        """Shows the probes a real step of a validation or test."""
        with self.schedule.charging(), torch.inference_mode(False):
            for follower in self._followers(loop.ranks, loader):
                follower.observe(model, loop, real)

    def run(self, model: nn.Module, loop: Loop, moment: Moment) -> dict[str, float]:
        """Runs the analysis on every probe and writes the results. Returns the scalars, on every rank."""
        started, record, found = time.perf_counter(), Record(moment), []
        progress = showing_progress(self.chunker, self.messages.speaker, loop.shows_progress)
        self.chunker.in_training = moment.stage in ("before", "fit")
        with self.schedule.charging(ends_run=True), torch.inference_mode(False), progress:
            for run in self._runs(model, loop, moment):
                if (results := run.results(self.analysis)) is not None:
                    found.append((run.state, results))
                    if loop.ranks.rank == 0:
                        add_numbers(record, run.state.prefix, results)
            by_probe = {state.name: results for state, results in found}
            self._maps = attributions_in(by_probe)
            vars(self).pop("latest", None)
            self.stop_training = any(results.stop_training for results in by_probe.values())
            if moment.stage == "before":
                torch.cuda.empty_cache()  # training would reserve its own blocks beside ours
            if self.chunker.ran_out:
                self.faults.note("memory", RAN_OUT.format(self.chunker.size))
            if record.scalars or any(results.panels or results.texts for results in by_probe.values()):
                record.scalars[f"{self._prefix}/seconds"] = time.perf_counter() - started + self.schedule.before_run
                if loop.ranks.rank == 0:
                    self._report(loop, record, found)
            everyone = [heard for heard in loop.ranks.gather((record.scalars, self.faults.found)) if heard]
        self.faults.settle([fault for _, faults in everyone for fault in faults])
        return everyone[0][0]

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint. The seed chooses the samples, so a digest of them is enough."""
        fingerprints = {prefix: state.fingerprint for prefix, state in self._states.items() if state.fingerprint}
        state: dict[str, Any] = {
            "version": STATE_VERSION,
            "validations": self.schedule.validations,
            "fingerprints": fingerprints,
        }
        if (history := self.reporter.saved_history()) is not None:
            state |= {"history": history.run_id, "history_entries": history.entries}
        elif not self.analysis.section:
            state["history"] = None
        return state | self.analysis.state_dict(self.config)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            self.messages.warn(
                f"the checkpoint's state has version {state.get('version')}, which is newer than this probelight "
                "reads, so the count of validations starts again. Upgrade probelight to keep it."
            )
            return
        self.schedule.validations = state["validations"]
        for prefix, fingerprint in state["fingerprints"].items():
            self._state(prefix).fingerprint = fingerprint
        if (history := self.reporter.saved_history()) is not None and state["history"] is not None:
            history.begin(state["history"], state.get("history_entries"))
        self.analysis.load_state_dict(state)

    def _state(self, prefix: str) -> ProbeState:
        return self._states.setdefault(prefix, ProbeState(prefix))

    def _open_probes(self) -> list[tuple[ProbeState, Source]]:
        return [(state, state.source) for state in self._states.values() if state.source is not None]

    def _followers(self, ranks: Ranks, loader: int) -> list[Follower]:
        works_here = self.analysis.splits or ranks.sharded or ranks.rank == 0
        probes = [pair for pair in self._open_probes() if works_here and pair[0].probe.loader == loader]
        return [Follower(*pair, self.config, self.analysis.wish(self.config), self.faults) for pair in probes]

    def _runs(self, model: nn.Module, loop: Loop, moment: Moment) -> Iterator[Run]:
        """A run for each probe that has samples. Rank zero takes those, and sends them to the ranks that need them."""
        ranks, number, loaders = loop.ranks, self.schedule.validations, []
        with self.faults.guard("Taking the probe"):
            loaders = loop.loaders(self.config.seed)
        for state, source in self._open_probes():
            samples = loader = None
            with self.faults.guard("Taking the probe"):
                loader = source.loader_among(loaders)
                if ranks.rank == 0 and state.check is not REFUSED:
                    samples = source.read(loader, number)
                    if source.collects and not loop.validates:
                        raise ProbelightError("The training set cannot be read by us. Pass `probe=Probe(batch=...)`.")
            if self.analysis.splits or ranks.sharded:
                samples = ranks.from_first(samples, self.faults)
            else:
                outline = ranks.from_first(samples and replace(samples, batch=Batch(None, 0, {})))
                samples = samples or outline
            if samples:
                yield Run(model, samples, self.config, moment, number, loop, loader, state, self.chunker, self.faults)
            state.check = None

    def _report(self, loop: Loop, record: Record, found: Found) -> None:
        writers = []
        with self.faults.guard("Finding the loggers"):
            writers = loop.writers()
        with self.faults.guard("Writing"):
            self.reporter.collect()
            self.reporter.report(record, self._prefix, found, writers)
