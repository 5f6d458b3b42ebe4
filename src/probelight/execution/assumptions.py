"""What passes take to be true of values on the device, so that the host need not wait for them."""

import torch
from torch import Tensor


class Assumptions:
    """Conditions that are read together after the passes. If one has failed, those are made again, `careful`ly."""

    def __init__(self, careful: bool = True) -> None:
        self.careful = careful
        self._conditions: list[Tensor] = []

    def holds(self, condition: Tensor) -> bool:
        if self.careful:
            return bool(condition)
        self._conditions.append(condition)
        return True

    def held(self) -> Tensor:
        """Whether all were right."""
        return torch.stack(self._conditions).all() if self._conditions else torch.tensor(True, device="cpu")
