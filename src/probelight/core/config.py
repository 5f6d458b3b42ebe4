"""The options that the callbacks and `explain` share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
from torch import Tensor

from probelight.core.arguments import as_tensor
from probelight.core.layout import Kind
from probelight.core.messages import ArgumentError, require_count, require_size, unknown

Target = Literal["auto", "label", "predicted"] | int | Callable[[Any, Any], Any] | Tensor | Sequence[int]
Forward = Callable[[Any, Any], Any]
ClassNames = Sequence[str] | Mapping[int, str]

CHOICES = {
    "target": ("auto", "label", "predicted"),
    "task": ("multiclass", "binary", "multilabel", "regression", "segmentation", "detection"),
    "kind": get_args(Kind),
}
# These stand where a method's name does in the logged keys.
RESERVED_NAMES = set("overview seconds shortcut representation test about samples deletion insertion inputs".split())


@dataclass
class Config:
    """The shared options, checked, with their defaults. `SharedOptions` describes each."""

    target: Target = "auto"
    forward: Forward | None = None
    input: str | int | None = None
    output: str | int | None = None
    label: str | int | None = None
    task: str | None = None
    kind: Kind | None = None
    class_names: ClassNames | None = None
    feature_names: Sequence[str] | None = None
    tokenizer: Any = None
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None
    every_n_validations: int = 1
    time_budget: float | None = None
    chunk_size: int | None = None
    private: bool = False
    sharded: bool = False
    on_error: Literal["warn", "raise"] = "warn"
    name: str = "xai"
    seed: int = 0

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            value = getattr(self, option)
            if isinstance(value, str) and value not in choices:
                raise unknown(f"`{option}`", value, choices)
        if self.on_error not in ("warn", "raise"):
            raise unknown("`on_error`", str(self.on_error), ("warn", "raise"))
        if self.forward is not None and not callable(self.forward):
            raise ArgumentError(f"`forward` must be a function (module, batch) -> output, not {self.forward!r}.")
        if self.time_budget is not None and not 0 < require_size("time_budget", self.time_budget) <= 1:
            raise ArgumentError(
                f"`time_budget` is a fraction of the training time, such as 0.05, not {self.time_budget!r}."
            )
        for part in self.name.split("/") if isinstance(self.name, str) else [self.name]:
            checked_name("`name`", part)
        self.target = _checked_target(self.target)
        self.every_n_validations = require_count("every_n_validations", self.every_n_validations)
        self.seed = require_count("seed", self.seed, least=0)


def _checked_target(target: Any) -> Target:
    if isinstance(target, Integral):
        return require_count("target", target, least=0)
    if isinstance(target, list | tuple | range | np.ndarray):
        return as_tensor("target", np.asarray(target), "classes")
    if not isinstance(target, str | Tensor) and not callable(target):
        raise ArgumentError(
            '`target` must be "auto", "label", "predicted", a class, a tensor of classes or a function '
            f"(output, batch) -> one score per sample, not {target!r}."
        )
    checked: Target = target
    return checked


def checked_name(what: str, name: str) -> str:
    """Returns a name that is fit for a logged key, of which W&B makes a file path."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+ -]{0,49}", name):
        raise ArgumentError(f"{what} must be 1 to 50 letters, digits, spaces or `_.+-`, not {name!r}.")
    if name in RESERVED_NAMES:
        raise ArgumentError(f"{what} cannot be {name!r}, which is reserved for other logged keys. Choose another.")
    return name
