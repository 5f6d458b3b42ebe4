"""Whether our numbers are the real step's, within the precision in use."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from probelight.inspection.step.recording import Event

Sketches = Mapping[Any, Tensor]

REPEATS = 8  # of a pass that disagrees, to see how much it differs from itself
NOISE_ALLOWANCE = 4.0


def epsilon_of(events: Iterable[Event], device: torch.device) -> float:
    """The rounding step of the coarsest arithmetic in these events."""
    types = {x.dtype for event in events for x in event.results if x.dtype and x.floating}
    types |= {event.autocast for event in events if event.autocast} | {torch.float32}
    if device.type != "cpu" or torch.get_float32_matmul_precision() != "highest":
        types.add(torch.float16)  # TF32 keeps as many digits
    return max(torch.finfo(kind).eps for kind in types)


def distance(ours: Sketches, real: Sketches, epsilon: float) -> float:
    """The mean relative difference over the rows that both have, in the tensor that differs most."""
    worst = 0.0
    for key in real:
        if key not in ours or ours[key].shape[1:] != real[key].shape[1:]:
            return math.inf
        rows = min(len(ours[key]), len(real[key]))
        own, other = (sketch[:rows].cpu().double() for sketch in (ours[key], real[key]))
        own, other = own[other.isfinite()], other[other.isfinite()]
        if len(other):
            scale = other.abs() + other.abs().median() + 4 * math.sqrt(epsilon)
            worst = max(worst, float(((own - other).abs() / scale).nan_to_num(1).clamp(max=1).mean()))
    return worst


def compare(compute: Callable[[], Sketches], real: Sketches, epsilon: float) -> Literal["equal", "noisy", "other"]:
    """Holds `compute()` against the real numbers. "noisy" where they differ no more than its own results do."""
    first, tolerance = compute(), math.sqrt(epsilon) / 2
    gap = distance(first, real, epsilon)
    if gap <= tolerance or gap == math.inf:
        return "equal" if gap <= tolerance else "other"
    noise = 0.0
    for _ in range(REPEATS):
        again = compute()
        noise = max(noise, distance(again, first, epsilon))
        if noise == 0:
            break
        if min(gap, distance(again, real, epsilon)) <= NOISE_ALLOWANCE * noise:
            return "noisy"
    return "other"
