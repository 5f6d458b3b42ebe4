"""Runs drawing and writing beside the training thread, one job at a time and in order.

A process that is forked while another thread holds a lock, as a loader's workers are at each epoch, can wait for that
lock for ever. So a fork first waits until the job is at a `pause_for_forks`.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

FORK_PATIENCE = 10.0  # seconds. A job may be waiting for a slow server.
BETWEEN_FORKS = 0.05  # seconds, within which the next of a loader's workers is expected


class _Turns:
    """The jobs of one process, and their turn-taking with its forks."""

    def __init__(self) -> None:
        self.busy = threading.RLock()
        self.latest: list[Future[Any]] = []
        self.worker: threading.Thread | None = None
        self.quiet_until = 0.0

    def take(self) -> None:
        while self.quiet_until > time.monotonic():
            time.sleep(BETWEEN_FORKS / 5)
        self.busy.acquire()


_turns = _Turns()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts `work` once all earlier jobs are done. Python does not exit before it has ended."""
    future, turns, earlier = Future[T](), _turns, _turns.latest

    def run() -> None:
        wait(earlier)
        turns.take()
        turns.worker = threading.current_thread()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            turns.busy.release()

    threading.Thread(target=run, name="probelight", daemon=False).start()
    turns.latest = [future]  # only now: no job may wait for one that failed to start
    return future


def pause_for_forks() -> None:
    """Lets a waiting fork happen. A job calls it where it is inside no library."""
    if _turns.worker is threading.current_thread() and _turns.quiet_until > time.monotonic():
        _turns.busy.release()
        _turns.take()


def _before_fork() -> None:
    _turns.quiet_until = time.monotonic() + FORK_PATIENCE
    _turns.busy.acquire(timeout=FORK_PATIENCE)


def _in_parent() -> None:
    _turns.quiet_until = time.monotonic() + BETWEEN_FORKS
    with suppress(RuntimeError):  # the patience ran out
        _turns.busy.release()


def _in_child() -> None:
    global _turns
    _turns = _Turns()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
