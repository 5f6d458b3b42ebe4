"""Follows the real steps of a validation for one probe: checks against them, and copies samples from them."""

from dataclasses import dataclass

import torch
from torch import nn

from probelight.core.batch import Batch
from probelight.core.config import Config
from probelight.data.samples import Form, Samples
from probelight.data.source import Source
from probelight.inspection.step.checked import CheckedStep, Wish
from probelight.monitor.faults import Faults
from probelight.monitor.loop import Loop
from probelight.monitor.observing import IDLE, OPAQUE, REFUSED, RealStep, StepCheck, check_real_step
from probelight.monitor.probe_state import ProbeState


@dataclass(frozen=True)
class Follower:
    """Hands the real steps to one probe's source, and keeps their check in its state."""

    state: ProbeState
    source: Source
    config: Config
    wish: Wish
    faults: Faults

    def wants(self, first: bool, last: bool) -> Form | None:
        """What it needs of a batch, if anything: a copy ("step"), or a recording too ("model")."""
        if self.config.forward is None and (first or last or self._awaits_model):
            return "model"
        return "step" if first else self.source.wanted_form

    def observe(self, model: nn.Module, loop: Loop, real: RealStep) -> None:
        """Sets the state's `check`. After a fault, that is a refusal."""
        if self.state.check is REFUSED and not real.first:
            return
        check, checks_now = self.state.check, real.first or self._awaits_model
        self.state.check = REFUSED
        with self.faults.guard(f"The run{self.state.label}"):
            if real.first and loop.ranks.rank == 0:
                self._check_source(model, loop, real)
            if checks_now and self.config.forward is None:
                found = self._check_step(model, loop, real)
                check = check if found is IDLE and not real.first else found
            elif real.last and real.recording and check and check.step:
                check.step.require_same_modules(real.recording)
            if loop.ranks.rank == 0:
                self._offer(model, loop, check.step if check else None, real)
            self.state.check = check

    @property
    def _awaits_model(self) -> bool:
        """Whether the steps so far have skipped their batches."""
        return self.state.check is IDLE or self.state.check is OPAQUE

    def _check_source(self, model: nn.Module, loop: Loop, real: RealStep) -> None:
        def transform(batch: Batch) -> Batch:
            with loop.isolated(model, self.config.seed), loop.ranks.alone():
                return loop.as_step_gets_it(model, Samples(batch, batch.size, None), self.source.probe.loader)

        loader = self.source.loader_among(loop.loaders(self.config.seed))
        self.source.check(loader, real.batch, transform, real.edited)

    def _check_step(self, model: nn.Module, loop: Loop, real: RealStep) -> StepCheck | None:
        probe = self.source.probe
        if (step := loop.step_of(model, probe.loader)) is None:
            return None
        # The other ranks cannot know where rank zero finds chosen samples, so those are collected in one process only.
        can_collect = real.first and (self.source.can_collect if loop.ranks.count == 1 else not probe.is_explicit)
        with loop.isolated(model, self.config.seed), loop.ranks.alone(), loop.precision(model, real.batch):
            return check_real_step(step, real, self.wish, can_collect)

    def _offer(self, model: nn.Module, loop: Loop, checked: CheckedStep | None, real: RealStep) -> None:
        source = self.source
        if checked and checked.way == "real steps":
            source.collect_from_model(sorts=checked.program.may_reorder)
        source.offer(real.batch, "step", real.first, real.whole_validation)
        if checked and real.recording and source.collects == "model" and (real.first or source.wanted_form):
            if not real.recording.calls_model:
                source.keeps_order = False  # the step has skipped this batch
                return
            with loop.isolated(model, self.config.seed), loop.ranks.alone(), torch.no_grad():
                prepared = checked.prepared_in(real.recording)
            source.offer(prepared, "model", real.first, real.whole_validation)
