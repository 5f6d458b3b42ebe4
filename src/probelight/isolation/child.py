"""Runs the user's code in a forked process, where nothing that it does to its objects or generators can matter."""

import gc
import io
import os
import pickle
import signal
import stat
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from probelight.core.messages import ProbelightError

T = TypeVar("T")

PATIENCE = 60.0  # seconds without a sign of progress


class ChildError(ProbelightError):
    """The process could not be made, failed, or stood still."""


def in_child(work: Callable[[Callable[[], None]], T], patience: float | None = None) -> T:
    """The result of `work(progress)`. It calls `progress` often, or is killed. Our own errors come as they are."""
    if not hasattr(os, "fork"):
        raise ChildError("this system cannot fork a process")
    ours, theirs = Pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), ours:  # for having threads
        with theirs:
            try:
                process = os.fork()
            except OSError as error:
                raise ChildError(f"no process could be forked ({error})") from None
            if process == 0:
                _serve(work, theirs)
        try:
            result: T = _await_result(ours, patience or PATIENCE)
            return result
        finally:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


def _await_result(connection: Connection, patience: float) -> Any:
    try:
        while connection.poll(patience):
            if message := connection.recv_bytes():
                succeeded, result = _Unpickler(message, connection, patience).load()
                if succeeded:
                    return result
                raise result
    except EOFError:
        raise ChildError("its process died") from None
    raise ChildError(f"it made no progress in {patience:.0f} seconds")


def _serve(work: Callable[[Callable[[], None]], Any], connection: Connection) -> NoReturn:
    try:
        gc.disable()  # a finaliser may belong to the parent, as a GPU tensor's does
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        _detach_files(keep=connection.fileno())
        torch.set_num_threads(1)  # the thread pool does not survive a fork
        try:
            _send(connection, (True, work(partial(connection.send_bytes, b""))))
        except ProbelightError as error:
            _send(connection, (False, error))
        except Exception as error:
            _send(connection, (False, ChildError(f"{type(error).__name__}: {str(error).rstrip('.')[:300]}")))
    finally:
        os._exit(0)


def _send(connection: Connection, message: Any) -> None:
    """Tensors follow the pickle as raw bytes, so that neither side holds a second copy of them."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(message)
    connection.send_bytes(pickled.getvalue())
    with open(connection.fileno(), "wb", closefd=False) as file:
        file.writelines(map(_bytes_of, pickler.tensors))


class _Pickler(pickle.Pickler):
    """Leaves plain tensors out, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) is not Tensor or thing.layout != torch.strided or thing.is_quantized:
            return None
        self.tensors.append(thing.detach().resolve_conj().contiguous())
        return tuple(thing.shape), thing.dtype


class _Unpickler(pickle.Unpickler):
    """Reads each tensor from the connection, straight into its place."""

    def __init__(self, message: bytes, connection: Connection, patience: float) -> None:
        super().__init__(io.BytesIO(message))
        self._connection, self._patience = connection, patience

    def persistent_load(self, outline: Any) -> Tensor:
        tensor = torch.empty(outline[0], dtype=outline[1], device="cpu")
        missing = _bytes_of(tensor)
        while missing:
            count = os.readv(self._connection.fileno(), [missing]) if self._connection.poll(self._patience) else 0
            if not count:
                raise EOFError
            missing = missing[count:]
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def _detach_files(keep: int) -> None:
    """Parent and child share the position in each open file, and each connection. The child must disturb neither.

    It gets files anew to read, where the system can do that. Any other read fails, and every write is lost.
    """
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {keep}:
        with suppress(OSError):  # the listing's own is closed by now
            own = None
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and descriptor > 2:
                with suppress(OSError):
                    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            own = os.open(os.devnull, os.O_WRONLY) if own is None else own
            os.dup2(own, descriptor)
            os.close(own)
