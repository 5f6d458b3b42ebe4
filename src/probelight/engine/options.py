"""The arguments that overrule what the engine would work out by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from probelight.engine.layout import GRID_AXES, Kind
from probelight.engine.tasks import TASKS
from probelight.messages import ArgumentError, require_count, unknown

Target = Literal["auto", "label", "predicted"] | int | Callable[[Any, Any], Any] | Tensor


@dataclass(frozen=True)
class Options:
    target: Target = "auto"
    input: str | int | None = None
    output: str | int | None = None
    label: str | int | None = None
    task: str | None = None
    kind: Kind | None = None
    chunk_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        named = {"target": ("auto", "label", "predicted"), "task": tuple(TASKS), "kind": tuple(GRID_AXES)}
        for option, choices in named.items():
            value = getattr(self, option)
            if isinstance(value, str) and value not in choices:
                raise unknown(f"`{option}`", value, choices)
        if isinstance(self.target, int):
            require_count("target", self.target, least=0)
        elif not isinstance(self.target, str | Tensor) and not callable(self.target):
            raise ArgumentError(
                '`target` must be "auto", "label", "predicted", a class, a tensor of classes or a function '
                f"(output, batch) -> one score per sample, not {self.target!r}."
            )
        if self.chunk_size is not None:
            require_count("chunk_size", self.chunk_size)
        require_count("seed", self.seed, least=0)
