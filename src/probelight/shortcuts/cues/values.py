"""Exact values that give a class away: one in a table's column, or tokens anywhere in a text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.rows import sent
from probelight.shortcuts.cues.cue import Cue, Description, Sides, Sign, Swap
from probelight.shortcuts.cues.length import is_live, live_range
from probelight.shortcuts.cues.pictures import FixedPlace

MOST_TOKENS = 1024
MOST_NAMED = 10
_MISSING = torch.finfo(torch.float32).max  # stands for NaN, which equals nothing


class CommonValue(Cue):
    """Each column's most common value. In a column of measurements, it is what stands for a missing one."""

    name = "column"
    limit = 0.65

    def __init__(self, samples: Tensor, columns: Sequence[str]) -> None:
        self.columns, self.values = columns, samples[:, 0].nan_to_num(_MISSING).cpu().mode(0).values

    def signs(self, samples: Tensor) -> list[Sign]:
        has = (samples[:, 0].nan_to_num(_MISSING) == sent(self.values, samples.device)).float()
        values = ["NaN" if value == _MISSING else f"{value:.4g}" for value in self.values.tolist()]
        pairs = list(zip(self.columns, values, strict=True))
        return [
            Sign([f'column "{column}" being {value}' for column, value in pairs], has, usual=0.5),
            Sign([f'column "{column}" not being {value}' for column, value in pairs], 1 - has),
        ]

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        return FixedPlace(torch.arange(len(self.columns)) == sides.variant)

    def describe(self, swap: Swap, sides: Sides) -> Description:
        return Description(self.name, sides.name, {"column": sides.variant, "name": self.columns[sides.variant]})


class Boilerplate(Cue):
    """Tokens that nearly all texts of one class have, and hardly any others."""

    name = "token"
    limit = 0.65
    has_opposite = False

    def __init__(self, samples: Tensor, words: Callable[[list[int]], list[str]]) -> None:
        ids = samples[:, 0].cpu().sort().values
        tokens, texts = ids[ids.diff(prepend=ids[:, :1] - 1) > 0].unique(return_counts=True)
        self.tokens, self.words = tokens[texts.topk(min(MOST_TOKENS, len(tokens))).indices].sort().values, words

    def signs(self, samples: Tensor) -> list[Sign]:
        return [Sign([""] * len(self.tokens), self._held_by(samples))]

    def swap_for(self, samples: Tensor, sides: Sides) -> Swap:
        own, other = (self._held_by(samples[rows]).mean(0).cpu() for rows in (sides.carriers, sides.others))
        telling = (own > 0.8) & (other < 0.15)
        telling[sides.variant] = True
        example = dict.fromkeys(samples[sides.carriers[0], 0].tolist())  # so that they are named in their order
        return TokenSwap(tuple(token for token in example if token in self.tokens[telling]))

    def describe(self, swap: "TokenSwap", sides: Sides) -> Description:
        return described_tokens(list(swap.ids), self.words)

    def _held_by(self, samples: Tensor) -> Tensor:
        """Whether each text has each token. Padding is no token."""
        ids, tokens = samples[:, 0].contiguous(), sent(self.tokens, samples.device)
        places = torch.searchsorted(tokens, ids).clamp(max=len(tokens) - 1)
        found = ((tokens[places] == ids) & is_live(samples)[:, 0]).float()
        return found.new_zeros(len(ids), len(tokens)).scatter_reduce(1, places, found, "amax")


def described_tokens(ids: list[int], words: Callable[[list[int]], list[str]]) -> Description:
    tokens = words(ids)
    region = f"the token{'s' * (len(tokens) > 1)} " + ", ".join(f'"{token}"' for token in tokens[:MOST_NAMED])
    return Description("token", region, {"tokens": tokens, "ids": ids})


@dataclass(frozen=True)
class TokenSwap:
    """Takes these tokens out of each recipient, and writes its donor's over it. No text changes its length."""

    ids: tuple[int, ...]

    def __call__(self, recipients: Tensor, donors: Tensor) -> Tensor:
        own, given, live = recipients[:, 0], donors[:, 0], is_live(recipients)[:, 0]
        steps, ids = torch.arange(own.shape[1], device=own.device), own.new_tensor(self.ids)
        held, offered = torch.isin(own, ids), torch.isin(given, ids)
        # The text's other tokens, in turn, fill the gaps. Its first and last may be special ones.
        start, stop = (x[:, None] for x in live_range(recipients))
        spare = ~held & (steps > start) & (steps < stop - 1)
        turn = (held.cumsum(1) - 1) % spare.sum(1, keepdim=True).clamp(min=1)
        own = own.where(~held, own.gather(1, (~spare).int().argsort(dim=1, stable=True).gather(1, turn)))
        # The donor's tokens keep their places, or move up together to stand before the recipient's last.
        source = steps + ((offered * steps).amax(1, keepdim=True) - (stop - 2)).clamp(min=0)
        inside, source = source < len(steps), source.clamp(max=len(steps) - 1)
        return torch.where(offered.gather(1, source) & inside & live, given.gather(1, source), own)[:, None]
