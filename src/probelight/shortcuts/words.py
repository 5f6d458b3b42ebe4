"""Suspects in text: the token with the most evidence for each class, at any position."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from probelight.isolation.randomness import private_generator
from probelight.shortcuts import thresholds
from probelight.shortcuts.cues.cue import InForm
from probelight.shortcuts.cues.values import TokenSwap, described_tokens
from probelight.shortcuts.swapping import Intervention, Pairs, RowSwap, Suspect


class Words:
    """Proposes tokens as suspects. Positions that `expected` marks are neither suspected nor overwritten."""

    def __init__(self, intervention: Intervention, expected: Tensor | None) -> None:
        self.intervention, self.declared = intervention, expected is not None
        self.expected = None if expected is None else expected.expand_as(intervention.given)
        passes = intervention.passes
        self.ids = intervention.given.cpu()
        self.free = torch.ones_like(self.ids, dtype=torch.bool) if passes.mask is None else passes.mask.cpu().clone()
        # A token that every text has, such as a class token, cannot reveal the label.
        common = [token for token in self.ids[0].unique() if (self.ids == token).any(1).all()]
        self.free &= ~torch.isin(self.ids, torch.tensor(common, dtype=self.ids.dtype))
        if expected is not None:
            self.free &= ~expected
        draws = torch.rand(self.ids.shape, generator=private_generator(passes.seed), dtype=torch.float32)
        self.spare = (draws * self.free).argmax(1)  # a random position in each text

    def suspects(self, proposing: Pairs, name: Callable[[list[int]], list[str]]) -> list[Suspect]:
        votes = self.intervention.attributions(proposing, from_donor=False) * self.free[proposing.rows]
        classes, best = self.intervention.classes[proposing.rows], {}
        for one in classes.unique():
            totals = self.ids[proposing.rows][classes == one].flatten().bincount(votes[classes == one].flatten())
            best[int(totals.argmax())] = float(totals.max() / (classes == one).sum())
        tokens = sorted(
            (token for token in best if best[token] > max(best.values()) / 4), key=lambda token: -best[token]
        )
        held = torch.isin(self.ids, torch.tensor(tokens, dtype=self.ids.dtype)) & self.free
        elsewhere = None if self.declared else partial(self._swap, torch.zeros_like(held))
        threshold = thresholds.DECLARED if self.declared else thresholds.TOKENS
        remedy = InForm(self.intervention.form, TokenSwap(tuple(tokens)))
        return [
            Suspect(described_tokens(tokens, name), partial(self._swap, held), elsewhere, lambda *_: threshold, remedy)
        ]

    def outside(self, swap: RowSwap) -> RowSwap:
        """The same swap, but for what is expected."""

        def restricted(rows: Tensor, donors: Tensor) -> Tensor:
            assert self.expected is not None
            kept = (self.expected[rows] | self.expected[donors]).to(self.intervention.given.device)
            return torch.where(kept, self.intervention.given[rows], swap(rows, donors))

        return restricted if self.declared else swap

    def _places(self, held: Tensor, rows: Tensor) -> Tensor:
        """Marks the suspect tokens in each text, or one random position if it has none."""
        spare = (torch.arange(held.shape[1]) == self.spare[rows, None]) & self.free[rows]
        return torch.where(held[rows].any(1, keepdim=True), held[rows], spare)

    def _swap(self, held: Tensor, rows: Tensor, donors: Tensor) -> Tensor:
        offered = self._places(held, donors)
        given = self.ids[donors].gather(1, offered.int().argmax(1, keepdim=True))
        places = self._places(held, rows) & offered.any(1, keepdim=True)
        return torch.where(places, given, self.ids[rows]).to(self.intervention.passes.inputs.device)
