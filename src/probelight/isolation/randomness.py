"""Lending random generators: seeded while we use them, and put back as they were."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def borrow_generator(generator: Any, seed: int, undo: ExitStack) -> None:
    if isinstance(generator, random.SystemRandom):
        return  # it has no state
    if isinstance(generator, torch.Generator):
        undo.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        undo.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        undo.callback(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed)
    else:
        undo.callback(generator.setstate, generator.getstate())
        generator.seed(seed)


@contextmanager
def borrowed_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Covers the global generators of Python, NumPy, the CPU and `device`, and wakes no other device."""
    with ExitStack() as undo:
        for generator in (random, np.random, torch.default_generator):
            borrow_generator(generator, seed, undo)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def draws_like(inputs: Tensor, distribution: Callable[..., Tensor], seed: int, draws: slice) -> Tensor:
    """`(draws, 1, *one input's shape)`. Each draw has its own generator, so it is the same in any chunk."""
    generators = (private_generator(seed, draw) for draw in range(draws.start, draws.stop))
    noise = [distribution(inputs[:1].shape, generator=one, dtype=torch.float32) for one in generators]
    return torch.stack(noise).to(inputs.device, non_blocking=True)


def private_generator(*key: int) -> torch.Generator:
    """A CPU generator that depends on `key` alone, so its draws are the same on every device and rank."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
