"""The arguments that overrule what the engine would work out by itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
from torch import Tensor

from probelight.engine.given import as_tensor
from probelight.engine.layout import GRID_AXES, Kind
from probelight.engine.tasks import TASKS
from probelight.messages import ArgumentError, require_count, unknown

Target = Literal["auto", "label", "predicted"] | int | Callable[[Any, Any], Any] | Tensor | Sequence[int]


@dataclass
class Options:
    target: Target = "auto"
    input: str | int | None = None
    output: str | int | None = None
    label: str | int | None = None
    task: str | None = None
    kind: Kind | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        named = {"target": ("auto", "label", "predicted"), "task": tuple(TASKS), "kind": tuple(GRID_AXES)}
        for option, choices in named.items():
            value = getattr(self, option)
            if isinstance(value, str) and value not in choices:
                raise unknown(f"`{option}`", value, choices)
        if isinstance(self.target, Integral):
            self.target = require_count("target", self.target, least=0)
        elif isinstance(self.target, list | tuple | range | np.ndarray):
            self.target = as_tensor("target", np.asarray(self.target), "classes")
        elif not isinstance(self.target, str | Tensor) and not callable(self.target):
            raise ArgumentError(
                '`target` must be "auto", "label", "predicted", a class, a tensor of classes or a function '
                f"(output, batch) -> one score per sample, not {self.target!r}."
            )
        self.seed = require_count("seed", self.seed, least=0)
