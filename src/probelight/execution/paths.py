"""Paths from baselines to the samples, along which all the inputs move together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probelight.core.rows import select
from probelight.execution.joint import JointRunner, joined
from probelight.execution.passes import Passes


@dataclass(frozen=True)
class Paths:
    """The passes and baselines to integrate between. With several inputs, both are flat and hold them all."""

    passes: Passes
    baselines: Tensor

    @classmethod
    def of(cls, passes: Passes, baselines: Tensor, sides: list[Tensor]) -> "Paths":
        return cls(passes.joint(), joined([baselines, *sides])) if sides else cls(passes, baselines)

    def split(self, values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        runner = self.passes.runner
        return runner.split(values) if isinstance(runner, JointRunner) else (values, {})


def side_baselines(passes: Passes, real: bool, rows: list[int]) -> list[Tensor]:
    """The other inputs' baselines: these rows of the background if `real` is set and there is one, else zeros."""
    if real and passes.background is not None:
        return [select(side.feed.read(passes.background), rows) for side in passes.plan.sides]
    return [select(torch.zeros_like(side.feed.read(passes.call)[:1]), rows) for side in passes.plan.sides]
