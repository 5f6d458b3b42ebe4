"""Several inputs as one flat tensor, so that the same passes give the gradients of all."""

from typing import Any

import torch
from torch import Tensor

from probelight.core.rows import widened
from probelight.execution.runner import Beside, Runner
from probelight.inspection.operations import Squash


class JointRunner(Runner):
    """Runs the model with other versions of the `main` runner's input and of the plan's `sides`."""

    def __init__(self, main: Runner) -> None:
        self.sides = {side.name: side.feed.read(main.call).detach() for side in main.plan.sides}
        self._main, self._likes = main, [main.inputs, *self.sides.values()]
        super().__init__(main.call, main.plan, joined(self._likes))

    def split(self, values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The main input's part of flat values, and each side's, in their own shapes."""
        parts = values.split([like[0].numel() for like in self._likes], 1)
        main, *sides = (part.view(len(part), *like.shape[1:]) for part, like in zip(parts, self._likes, strict=True))
        return main, dict(zip(self.sides, sides, strict=True))

    def forward(self, inputs: Tensor, samples: list[int], beside: Beside = ()) -> tuple[Any, list[Squash]]:
        main, sides = self.split(inputs)
        fed = [(side.feed, sides[side.name].to(self.sides[side.name].dtype, copy=True)) for side in self.plan.sides]
        return self._main.forward(main, samples, fed)

    def backward(self, scores: Tensor, sources: Any) -> list[Tensor]:
        return self._main.backward(scores, sources)


def joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([widened(part).flatten(1) for part in parts], 1)
