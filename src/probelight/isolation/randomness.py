"""Lending random generators: seeded while we use them, and put back as they were."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probelight.core.libraries import is_framework
from probelight.core.rows import sent
from probelight.isolation.patches import DrawSwitch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_OUTERMOST = threading.Lock()  # held by the block that diverts the other threads


def borrow_generator(generator: Any, seed: int, undo: ExitStack) -> None:
    """Seeds a generator of the user's, until `undo` puts it back."""
    if isinstance(generator, random.SystemRandom) or generator is torch.default_generator:
        return  # the one has no state, and the other is borrowed already
    if isinstance(generator, torch.Generator):
        undo.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        undo.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        undo.callback(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed)
    else:
        undo.callback(generator.setstate, generator.getstate())
        generator.seed(seed)


@contextmanager
def borrowed_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators of Python, NumPy, the CPU and `device`, and wakes no other device.

    Other threads go on with the user's sequence of draws, and afterwards the generators stand where those left off.
    """
    with ExitStack() as undo:
        switch = DrawSwitch()
        if _OUTERMOST.acquire(blocking=False):
            undo.callback(_OUTERMOST.release)
            undo.enter_context(switch.installed())
        with switch.lock:
            switch.python.setstate(random.getstate())
            switch.numpy.set_state(np.random.get_state(legacy=False))
            switch.cpu.set_state(torch.get_rng_state())
            switch.on = True
            undo.callback(_hand_back, switch)
            for generator in (random, np.random):
                generator.seed(seed)
            torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            # Setting the state would make cuDNN seed its RNNs' dropout again. Swapping the generator does not.
            own = torch.cuda.default_generators[device.index]
            undo.callback(own.graphsafe_set_state, own.graphsafe_get_state())
            own.graphsafe_set_state(torch.Generator(device).manual_seed(seed))
        elif device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def _hand_back(switch: DrawSwitch) -> None:
    with switch.lock:
        random.setstate(switch.python.getstate())
        np.random.set_state(switch.numpy.get_state(legacy=False))
        torch.set_rng_state(switch.cpu.get_state())
        switch.on = False


def generators_named_by(functions: Iterable[FunctionType]) -> list[Any]:
    """The generators that these functions, or those that they call, find in a module's globals or a closure."""
    found, pending, seen = [], list(functions), set[FunctionType]()
    while pending:
        function = pending.pop()
        if function not in seen and not is_framework(function.__module__ or ""):
            seen.add(function)
            used = _names_in(function.__code__)
            values = [function.__globals__.get(name) for name in used]
            values += [vars(x).get(name) for x in values if _is_users_module(x) for name in used]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    values.append(cell.cell_contents)
            found += [value for value in values if issubclass(type(value), GENERATORS)]
            pending += [value for value in values if type(value) is FunctionType]
    return found


def _is_users_module(value: object) -> bool:
    return type(value) is ModuleType and not is_framework(value.__name__)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def draws_like(inputs: Tensor, distribution: Callable[..., Tensor], seed: int, draws: slice) -> Tensor:
    """Noise `(draws, 1, *one input's shape)`. Each draw has its own generator, so it is the same in any chunk."""
    generators = (private_generator(seed, draw) for draw in range(draws.start, draws.stop))
    noise = [distribution(inputs[:1].shape, generator=one, dtype=torch.float32) for one in generators]
    return sent(torch.stack(noise), inputs.device)


def private_generator(*key: int) -> torch.Generator:
    """A CPU generator that depends on `key` alone, so its draws are the same on every device and rank."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
