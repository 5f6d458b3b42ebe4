"""Which validations get a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from probelight.core.config import Config
from probelight.core.messages import Messages
from probelight.monitor.ranks import Ranks


class Schedule:
    """Counts validations, and keeps runs to `every_n_validations` and `time_budget`."""

    def __init__(self, config: Config, messages: Messages) -> None:
        self.config, self.messages = config, messages
        self.validations = 0
        self.before_run = 0.0  # seconds spent on the next run so far
        self._began = self._spent = self._last_cost = 0.0

    def start_clock(self) -> None:
        self._began, self._spent = time.perf_counter(), 0.0

    def next_is_due(self, ranks: Ranks) -> bool:
        """Counts a validation, and says whether it gets a run."""
        self.validations += 1
        return (self.validations - 1) % self.config.every_n_validations == 0 and self._fits_budget(ranks)

    @contextmanager
    def charging(self, ends_run: bool = False) -> Iterator[None]:
        """Charges the block to the budget. A run's cost includes the checks and the reading that came before it."""
        started = time.perf_counter()
        yield
        cost = time.perf_counter() - started
        self._spent, self.before_run = self._spent + cost, self.before_run + cost
        if ends_run:
            self._last_cost, self.before_run = self.before_run, 0.0

    def _fits_budget(self, ranks: Ranks) -> bool:
        budget = self.config.time_budget
        if budget is None or self.validations == 1:
            return True
        training = time.perf_counter() - self._began - self._spent
        # By rank zero's clock: ranks that disagreed would wait for each other for ever.
        fits = bool(ranks.from_first(self._spent + self._last_cost <= budget * training))
        if not fits:
            self.messages.inform(f"some validations are skipped, to stay within {budget:.1%} of the training time.")
        return fits
