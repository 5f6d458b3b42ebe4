"""Parsing of users' arguments. A tensor may also be a nested list or a `.pt` file's path, as YAML has no tensors."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probelight.core.messages import ArgumentError

TensorSpec = Tensor | list[Any] | str


def listed(given: Any) -> list[Any]:
    """`given` as a list, whether it is None, one item or several."""
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping | nn.Module)
    return [] if given is None else list(given) if several else [given]


def is_file(value: object) -> bool:
    return isinstance(value, str) and value.endswith(".pt")


def loaded(option: str, value: Any) -> Any:
    """The contents of the file if `value` is a `.pt` path, else `value` itself."""
    try:
        return torch.load(value, map_location="cpu", weights_only=True) if is_file(value) else value
    except Exception as error:
        raise ArgumentError(f"`{option}` cannot be read from {value}: {error}. Save it with `torch.save`.") from None


def as_tensor(option: str, value: object, form: str, least_axes: int = 1) -> Tensor:
    """Converts the argument named `option` to a tensor. `form` describes the expected value, for the error message."""
    value = loaded(option, value)
    tensor = value
    if isinstance(value, list | np.ndarray):
        with suppress(TypeError, ValueError):  # words, or rows of several lengths
            tensor = torch.tensor(value)
    if not isinstance(tensor, Tensor) or tensor.ndim < least_axes or not tensor.numel():
        raise ArgumentError(f"`{option}` must be {form}, as a tensor, a list or a .pt file, not {value!r:.60}.")
    return tensor
