"""Methods that add up gradients at many points."""

import torch
from torch import Tensor

from probelight.engine.attribution import Attribution
from probelight.engine.passes import Passes
from probelight.engine.plan import Needs
from probelight.engine.randomness import private_generator
from probelight.engine.sampling import along_paths, completeness_error, sum_gradients
from probelight.messages import ArgumentError, require_count
from probelight.methods.base import Method


class BaselineMethod(Method):
    """A method that explains the change in the score from some baselines `(n, *input shape)` to the sample."""

    def __init__(self, baselines: Tensor | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if baselines is not None and (not isinstance(baselines, Tensor) or baselines.ndim < 2):
            raise ArgumentError(f"`baselines` must be a tensor of shape (n, *input shape), not {baselines!r}.")
        self.baselines = baselines


class GradientSHAP(BaselineMethod):
    """Expected gradients (Erion et al., arXiv 1906.10670), with `samples` gradients for each sample.

    The draws are stratified: they take the midpoints of equal intervals of the path, and the baselines in turn.
    """

    default_name = "shap"

    def __init__(self, samples: int = 32, baselines: Tensor | None = None, *, name: str | None = None) -> None:
        super().__init__(baselines, name=name)
        self.samples = require_count("samples", samples)

    @property
    def uses_background(self) -> bool:
        return self.baselines is None

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        baselines = passes.baselines(self.baselines, real=True)
        if len(baselines) > self.samples:
            baselines = baselines[
                torch.randperm(len(baselines), generator=private_generator(passes.seed))[: self.samples]
            ]
        # Sorted by baseline, so that neighbouring draws lie on one path and their difference shows the error.
        which, steps = (torch.arange(self.samples) % len(baselines)).sort(stable=True)
        weights = 1 / (len(baselines) * which.bincount()[which].double())
        same_path = which.diff(prepend=torch.tensor([-1])) == 0
        neighbours = same_path if same_path.any() else steps > 0
        points = along_paths(passes, baselines, which, (steps.double() + 0.5) / self.samples)
        estimate = sum_gradients(passes, points, weights, neighbours)
        error = completeness_error(passes, estimate.values, baselines)
        return passes.signed(estimate.values, completeness_error=error, sampling_error=estimate.error)
