"""The augmentation that unties a cue from its class."""

from typing import Any

import torch
from torch import Tensor

from probelight.core.batch import plain
from probelight.core.messages import ArgumentError
from probelight.shortcuts.cues.cue import Swap

FEWEST_DONORS = 8


class Remedy:
    """Gives each sample of a batch the cue of another one, whatever their classes. It draws from torch's generator.

    No sample is left as it is: even an eighth of them keeps the shortcut worth learning. Small batches also take
    donors from the batches before them.
    """

    def __init__(self, swap: Swap, axes: int, moves_mask: bool = False) -> None:
        self.swap, self.axes, self.moves_mask = swap, axes, moves_mask
        self._earlier = torch.empty(0)

    @torch.no_grad()
    def __call__(self, inputs: Tensor, mask: Tensor | None = None) -> Any:
        """The changed inputs. A remedy that changes the lengths of texts takes their `mask` too, and returns both."""
        if self.moves_mask and mask is None:
            raise ArgumentError(
                "This remedy changes each text's length, and the model reads a mask of that. Call it as "
                "`ids, attention_mask = remedy(ids, attention_mask)`."
            )
        if not isinstance(inputs, Tensor) or inputs.ndim != self.axes:
            found = f"shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
            raise ArgumentError(
                f"The remedy takes a batch of inputs with {self.axes} axes, as the model gets it, not {found}. "
                "Call it in `training_step`, on the inputs alone."
            )
        pool = inputs = plain(inputs)
        if len(inputs) < FEWEST_DONORS and not self.moves_mask:
            earlier = [self._earlier.to(inputs)] * (self._earlier.shape[1:] == inputs.shape[1:])
            pool = self._earlier = torch.cat([inputs, *earlier])[:FEWEST_DONORS]
        if len(pool) < 2 or not len(inputs):
            return inputs if mask is None else (inputs, mask)
        donors = (torch.arange(len(inputs)) + torch.randint(1, len(pool), (len(inputs),))) % len(pool)
        changed = self.swap(inputs.clone(), pool[donors]).to(inputs)
        return changed if mask is None else (changed, mask[donors] if self.moves_mask else mask)
