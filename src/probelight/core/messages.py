"""Errors, warnings and lines of information."""

import copy
import difflib
import logging
import warnings
from collections.abc import Iterable
from numbers import Integral, Real

import torch


class ProbelightError(ValueError):
    """The model cannot be explained as it stands. The message names the cause and the cure."""


class ArgumentError(ProbelightError):
    """An argument does not fit this model or its data."""


class NotApplicableError(ArgumentError):
    """A method, statistic or view does not apply to this model."""


class ProbelightWarning(UserWarning):
    """Something was left out or is in doubt. Training goes on."""


log = logging.getLogger("probelight")
log.setLevel(logging.INFO)
_console = logging.StreamHandler()
_console.addFilter(lambda _: not logging.root.handlers)  # an application that sets up logging prints it itself
log.addHandler(_console)


class Messages:
    """Logs and warns, without repeating a message in later runs."""

    def __init__(self, speaker: str = "probelight", silent: bool = False) -> None:
        self.speaker = speaker
        self.silent = silent
        self.information: list[str] = []
        self._informs = True
        self._topics: set[str] = set()

    def inform(self, text: str) -> None:
        """Logs a line once, and keeps it in `information`."""
        if self._informs and self._is_new(text):
            self.information.append(text)
            self.announce(text)

    def announce(self, text: str) -> None:
        """Logs a line every time, for events that can recur."""
        if not self.silent:
            log.info("%s: %s", self.speaker, text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Warns once for each text, or once for each `topic` if the text varies."""
        if not self.silent and self._is_new(topic or text):
            warnings.warn(f"{self.speaker}: {text}", ProbelightWarning, stacklevel=2)

    def warnings_only(self) -> "Messages":
        """A copy that ignores `inform`, and shares the record of what was already said."""
        quiet = copy.copy(self)
        quiet._informs = False
        return quiet

    def _is_new(self, topic: str) -> bool:
        new = topic not in self._topics
        self._topics.add(topic)
        return new


def unknown(kind: str, name: str, choices: Iterable[str]) -> ArgumentError:
    """The error for a mistyped name, with its near matches."""
    known = list(choices)
    same_ending = [choice for choice in known if choice.endswith(f".{name}")]
    near = list(dict.fromkeys(same_ending + difflib.get_close_matches(name, known)))[:4]
    if near:
        return ArgumentError(f"Unknown {kind} {name!r}. Did you mean {' or '.join(map(repr, near))}?")
    more = ", ..." if len(known) > 30 else ""
    return ArgumentError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known[:30])}{more}.")


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Returns `value` as an int, or raises `ArgumentError` if it is not a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    if most is not None and int(value) > most:
        raise ArgumentError(f"`{name}` is past the limit of {most:,}. Pass a smaller number.")
    return int(value)


def require_size(name: str, value: object) -> float:
    """Returns `value` as a float, or raises `ArgumentError` if it is negative or not finite."""
    if not isinstance(value, Real) or not 0 <= float(value) < float("inf"):
        raise ArgumentError(f"`{name}` must be a number of at least 0, not {value!r}.")
    return float(value)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
