"""Sends each run's results to the loggers and the history. Only the scalars hold the training thread up."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from probelight.core.config import Config
from probelight.core.results.results import Results
from probelight.monitor.faults import Faults
from probelight.monitor.probe_state import ProbeState
from probelight.output.about import about
from probelight.output.background import in_background, pause_for_forks
from probelight.output.bounded_files import BoundedFiles
from probelight.output.drawing import add_media
from probelight.output.history.writing import HistoryWriter
from probelight.output.loggers.routing import Writer
from probelight.output.record import Record
from probelight.shortcuts.finding import Finding

MOST_WAITING = 4  # jobs. Each holds a run's maps, so training waits where the disk cannot keep up.

Found = list[tuple[ProbeState, Results]]
Remainder = list[tuple[str, Callable[[], None]]]  # what a job leaves to the training thread, each with its activity
Job = Callable[[Faults], Remainder | None]


class Reporter:
    """Draws and writes in the background. `collect` brings faults and remainders back to the training thread."""

    def __init__(self, config: Config, faults: Faults, history: HistoryWriter | None, has_card: bool) -> None:
        self.config, self.faults, self.history, self.has_card = config, faults, history, has_card
        self._card, self._files = "", BoundedFiles()
        self._jobs: deque[tuple[Future[Remainder | None], Faults]] = deque()
        self._saving: list[Future[Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_jobs": deque(), "_saving": []}

    def begin(self) -> None:
        """Forgets an earlier training."""
        self._card, self._files = "", BoundedFiles()
        if (history := self.saved_history()) is not None:
            history.begin()

    def report(self, record: Record, prefix: str, found: Found, writers: list[Writer]) -> None:
        """Logs the record's scalars now, and has the rest follow."""
        record.files, by_probe = self._files, {state.name: results for state, results in found}
        if self.has_card and not self.config.private:
            card = about(self.faults.messages.information, by_probe.values())
            if card != self._card:
                record.texts[f"{prefix}/about"] = self._card = card
        for writer in writers:
            with self.faults.guard(f"Writing to {writer.name}"):
                writer.numbers(record)
        # Copies, because the training thread gives a probe new timelines when its samples change.
        shown = [] if self.config.private else [(replace(state), results) for state, results in found]
        if self.history is not None:  # ahead of the pictures, because a checkpoint waits for it
            if record.moment.stage == "before":
                self._start(partial(_resume_timelines, self.history, shown, record.moment.step))
            self._save(
                partial(self.history.save, record.moment, record.scalars, {} if self.config.private else by_probe)
            )
        self._start(partial(_write_media, record, shown, writers))

    def save_findings(self, findings: Sequence[Finding]) -> None:
        """Adds a detector's findings to the history."""
        if self.history is not None and not self.config.private and findings:
            self._save(partial(self.history.save_findings, [(str(found), found.picture) for found in findings]))
            self.faults.settle(self.faults.found)

    def saved_history(self) -> HistoryWriter | None:
        """The history, once it holds every run so far."""
        wait(self._saving)
        return self.history

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def collect(self, leave: int = MOST_WAITING) -> None:
        """Ends the jobs that are done, and waits until at most `leave` are not."""
        while self._jobs and (len(self._jobs) > leave or self._jobs[0][0].done()):
            wait([self._jobs[0][0]])  # Ctrl-C here leaves the job in its place
            job, faults = self._jobs.popleft()
            self._finish(job.result(), faults)
            faults.settle(faults.found)

    def _start(self, job: Job) -> list[Future[Any]]:
        if self.faults.raise_all:  # the traceback is wanted at once, and on every rank
            self._finish(job(self.faults), self.faults)
            return []
        faults = Faults(self.faults.messages, raise_all=False)
        faults.training_has_begun = True
        self._jobs.append((future := in_background(partial(job, faults)), faults))
        return [future]

    @staticmethod
    def _finish(remainder: Remainder | None, faults: Faults) -> None:
        for activity, work in remainder or ():
            with faults.guard(activity):
                work()

    def _save(self, save: Callable[[], None]) -> None:
        def job(faults: Faults) -> None:
            with faults.guard(f"Saving to {self.history and self.history.path}"):
                save()

        self._saving = self._start(job)


def _resume_timelines(history: HistoryWriter, shown: Found, step: int, faults: Faults) -> None:
    for state, results in shown:
        if state.probe.worst is None and not state.timelines and results.samples is not None:
            with faults.guard("Reading the earlier maps for the timeline"):
                state.timelines.add_saved(history.earlier(state.name, results.samples, step), state.name)


def _write_media(record: Record, shown: Found, writers: list[Writer], faults: Faults) -> Remainder:
    for state, results in shown:
        with faults.guard(f"Drawing{state.label}"):
            add_media(record, state.prefix, results, state.timelines if state.probe.worst is None else None)
    remainder: Remainder = []
    for writer in writers:
        pause_for_forks()
        with faults.guard(activity := f"Writing to {writer.name}"):
            if rest := writer.media(record):
                remainder.append((activity, rest))
    return remainder
