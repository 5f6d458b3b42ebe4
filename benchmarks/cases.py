"""Timing one piece of work beside its bare passes and its peer."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.measuring import medians, print_table, relative_error, run_seconds
from benchmarks.subjects import bare_passes

SMALL, LARGE = (4, 128), (16, 224)  # photos, and their size. The second is a default probe.


@dataclass
class Case:
    ours: Callable  # through a kept `Explainer`, or a statistic's class
    callback: Callable  # makes a callback that does this work
    forwards: float = 0  # the passes that it needs, for each sample
    gradients: float = 0
    peer: str = ""
    theirs: Callable | None = None
    agrees: bool = False  # whether the two compute the same values
    once: Callable | None = None  # through `explain`

    def row(self, model, inputs, labels):
        assert not self.agrees or relative_error(self.ours(), self.theirs()) < 0.02, self
        work = {
            "ours": self.ours,
            "once": self.once,
            "peer": self.theirs,
            "bare": bare_passes(model, inputs, self.forwards, self.gradients),
        }
        passes = len(inputs) * inputs[0].numel() * (self.forwards + 2 * self.gradients)
        seconds = medians({name: one for name, one in work.items() if one}, repeats=7 if passes < 2e7 else 2)
        against_peer = seconds["peer"] / seconds["ours"] if self.theirs else ""
        in_callback = run_seconds(self.callback(), model, inputs, labels, runs=1, pause=1)
        against_bare = seconds["ours"] / seconds["bare"] if passes else ""
        return [seconds["ours"], against_bare, self.peer, against_peer, seconds.get("once", ""), in_callback]


def print_cases(title, cases, model, inputs, labels):
    print_table(
        [title, "Seconds", "Ours / bare passes", "Peer", "Theirs / ours", "`explain`, s", "Whole callback, s"],
        ([name, *case.row(model, inputs, labels)] for name, case in cases.items()),
    )
    print()
