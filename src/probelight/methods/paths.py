"""Methods that add up gradients at many points."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from probelight.core.arguments import TensorSpec
from probelight.core.attribution import Attribution
from probelight.core.messages import require_count, require_size
from probelight.core.rows import widened
from probelight.execution.baselines import baselines_for, checked_baselines
from probelight.execution.passes import Passes
from probelight.execution.paths import Paths, side_baselines
from probelight.execution.plan import Needs
from probelight.execution.sampling import along_paths, completeness_error, sum_gradients
from probelight.isolation.randomness import draws_like
from probelight.methods.base import Method

MOST_SAMPLES = 2**20
MOST_STEPS = 4096  # finding the nodes takes time that grows with the cube of their number


class BaselineMethod(Method):
    """A method that explains the change in the score from baselines `(n, *input shape)` to the sample."""

    real_baselines: ClassVar[bool] = False  # whether the default is the background, where there is one

    def __init__(self, baselines: TensorSpec | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.baselines = checked_baselines(baselines)

    @property
    def uses_background(self) -> bool:
        return self.real_baselines and self.baselines is None

    def baselines_in(self, passes: Passes) -> Tensor:
        return baselines_for(passes, self.baselines, self.real_baselines)

    def sides_in(self, passes: Passes, rows: list[int]) -> list[Tensor]:
        """The other inputs of these baselines. Beside the user's own baselines, they stay as the sample has them."""
        return [] if self.baselines is not None else side_baselines(passes, self.real_baselines, rows)


class IntegratedGradients(BaselineMethod):
    """The gradient integrated along the line from each baseline (Sundararajan et al., arXiv 1703.01365).

    `steps` is the number of Gauss-Legendre nodes on a line. The default baseline is zeros.
    """

    default_name = "integrated_gradients"

    def __init__(self, steps: int = 50, baselines: TensorSpec | None = None, *, name: str | None = None) -> None:
        super().__init__(baselines, name=name)
        self.steps = require_count("steps", steps, most=MOST_STEPS)

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        baselines = self.baselines_in(passes)
        nodes, weights = (torch.tensor(x).repeat(len(baselines)) for x in np.polynomial.legendre.leggauss(self.steps))
        which = torch.arange(len(baselines)).repeat_interleave(self.steps)
        paths = Paths.of(passes, baselines, self.sides_in(passes, [0]))
        points = along_paths(paths.passes, paths.baselines, which, (nodes + 1) / 2)
        total = sum_gradients(paths.passes, points, weights / 2 / len(baselines)).values
        (values, sides), error = paths.split(total), completeness_error(paths.passes, total, paths.baselines)
        return passes.heatmaps.signed(values, completeness_error=error, others=passes.of_sides(sides))


class SmoothGrad(Method):
    """The mean gradient under Gaussian noise (Smilkov et al., arXiv 1706.03825), drawn as saliency is.

    `noise` is the standard deviation, as a fraction of each sample's range. All samples get the same draws.
    """

    default_name = "smoothgrad"

    def __init__(self, samples: int = 32, noise: float = 0.15, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.samples = require_count("samples", samples, most=MOST_SAMPLES)
        self.noise = require_size("noise", noise)

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        inputs = widened(passes.inputs)
        axes = tuple(range(1, inputs.ndim))
        deviation = self.noise * (inputs.amax(axes, keepdim=True) - inputs.amin(axes, keepdim=True))

        def noisy(rows: slice, draws: slice) -> tuple[Tensor, None]:
            return inputs[rows] + deviation[rows] * draws_like(inputs, torch.randn, passes.seed, draws), None

        weights = torch.full((self.samples,), 1 / self.samples, dtype=torch.float64)
        estimate = sum_gradients(passes, noisy, weights, neighbours=torch.arange(self.samples) > 0)
        return passes.heatmaps.unsigned(estimate.values, sampling_error=estimate.error)
