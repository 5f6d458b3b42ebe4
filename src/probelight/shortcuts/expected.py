"""Turns the detector's `expected` argument into a mask over the input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from probelight.core.arguments import listed
from probelight.core.messages import ArgumentError, unknown
from probelight.execution.passes import Passes
from probelight.inspection.regions import regions_in

Decoder = Callable[[list[int]], list[str]]


def expected_in(passes: Passes, given: Any, columns: Sequence[str], tokens: Decoder | None) -> Tensor | None:
    """The mask `(samples or 1, *grid)` of what the model should use, or None if nothing is declared."""
    kind = passes.layout.kind
    if given is None:
        return None
    if kind in ("table", "text") and not isinstance(given, Tensor) and not callable(given):
        return _columns(listed(given), columns) if kind == "table" else _tokens(passes, listed(given), tokens)
    if isinstance(given, list | tuple | set):
        raise ArgumentError(f"For {kind} data, `expected` takes a field with masks or boxes, a function or a tensor.")
    return regions_in(passes.call.batch, given, passes.layout.grid(passes.inputs), "expected")


def _columns(wanted: list[str | int], columns: Sequence[str]) -> Tensor:
    for column in wanted:
        if column not in (columns if isinstance(column, str) else range(len(columns))):
            raise unknown("`expected` column", str(column), columns)
    return torch.tensor([[number in wanted or name in wanted for number, name in enumerate(columns)]])


def _tokens(passes: Passes, wanted: list[str | int], tokens: Decoder | None) -> Tensor:
    ids = passes.plan.feed.given(passes.call).cpu()
    chosen = [one for one in wanted if not isinstance(one, str)]
    if len(chosen) < len(wanted):
        if tokens is None:
            raise ArgumentError("`expected` names tokens, and no tokenizer was found. Pass `tokenizer=`, or token ids.")
        present = ids.unique().tolist()
        chosen += [number for number, word in zip(present, tokens(present), strict=True) if word.strip() in wanted]
    return torch.isin(ids, torch.tensor(chosen, dtype=ids.dtype))
