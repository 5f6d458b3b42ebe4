"""A fault of ours never ends a run: it becomes one warning that names the cause and the cure."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from probelight.core.messages import ArgumentError, Messages, ProbelightError, is_out_of_memory

SEE_TRACEBACK = 'Pass `on_error="raise"` to see the traceback.'


@dataclass(frozen=True)
class Fault:
    """Something that went wrong, as text that can be sent to other ranks. Each `topic` warns once."""

    topic: str
    text: str
    fatal: bool = False


class Faults:
    """Collects the faults of a run. They are raised or reported at its end, once all ranks have heard of them."""

    def __init__(self, messages: Messages, raise_all: bool) -> None:
        self.messages = messages
        self.raise_all = raise_all
        self.training_has_begun = False  # until then, an argument that does not fit is worth stopping for
        self.found: list[Fault] = []
        self._fatal: Exception | None = None

    @contextmanager
    def guard(self, activity: str, cure: str = SEE_TRACEBACK) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fatal = self.raise_all or (isinstance(error, ArgumentError) and not self.training_has_begun)
            text = f"{activity} failed{'' if fatal else ', and training goes on'}. {_describe(error, cure)}"
            self.found.append(Fault(f"{activity}: {type(error).__name__}", text, fatal))
            if fatal:  # others are not kept, because a traceback holds on to tensors
                self._fatal = self._fatal or error

    def note(self, topic: str, text: str) -> None:
        self.found.append(Fault(topic, text))

    def settle(self, everyone: Sequence[Fault]) -> None:
        fatal, self._fatal, self.found = self._fatal, None, []
        if fatal is not None:
            raise fatal
        for fault in everyone:
            if fault.fatal:
                raise ProbelightError(f"On another rank: {fault.text}")
        for fault in everyone:
            self.messages.warn(fault.text, fault.topic)


def _describe(error: Exception, cure: str) -> str:
    if isinstance(error, ProbelightError):
        return str(error)
    if is_out_of_memory(error):
        cure = (
            "Memory ran out even for the smallest chunk. Free some memory, or use a smaller `probe` or fewer `methods`."
        )
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cure = "Free some disk space; writing is tried again at each run."
    return f"{type(error).__name__}: {str(error).rstrip('.')[:500]}. {cure}"
