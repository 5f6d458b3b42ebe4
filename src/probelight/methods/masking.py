"""Methods that replace groups of the input by a baseline and watch the score. They need no gradient."""

import torch
from torch import Tensor

from probelight.core.arguments import TensorSpec, as_tensor, is_file
from probelight.core.attribution import Attribution
from probelight.core.messages import ArgumentError, require_count, unknown
from probelight.core.rows import sent_like, widest
from probelight.execution.groups import PATCHES, Groups, groups_of, masked_scores, require_few
from probelight.execution.passes import Passes
from probelight.execution.plan import Needs, TracedModel
from probelight.execution.sampling import gap
from probelight.isolation.randomness import private_generator
from probelight.methods.coalitions.design import design
from probelight.methods.paths import BaselineMethod

MOST_PASSES = 2**20  # for one sample
MOST_DESIGN = 2**25  # passes x groups
Figures = dict[str, Tensor]  # fields of one sample's Attribution


class MaskingMethod(BaselineMethod):
    """A method that scores the sample with some of its groups replaced by a baseline.

    `groups` is "auto" (patches, tokens or columns), "superpixels", or integer ids that broadcast to one sample. The
    default baseline is the mean of the background in a callback, and zeros in `explain`. The cost grows in proportion
    to the number of baselines.
    """

    real_baselines = True

    def __init__(
        self, groups: TensorSpec = "auto", baselines: TensorSpec | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(baselines, name=name)
        if isinstance(groups, str) and not is_file(groups):
            if groups not in ("auto", "superpixels"):
                raise unknown("`groups`", groups, ("auto", "superpixels"))
        else:
            groups = as_tensor("groups", groups, '"auto", "superpixels" or integer ids')
            if groups.is_floating_point():
                raise ArgumentError(f"`groups` must hold integer ids, not {groups.dtype}.")
            require_few(len(groups.unique()))
        self.groups = groups
        self.patches = PATCHES

    def needs(self, traced: TracedModel) -> Needs:
        return Needs()

    def attribute(self, passes: Passes, needs: Needs) -> Attribution:
        baselines = self.baselines_in(passes)
        baselines = baselines.mean(0, keepdim=True) if self.baselines is None else baselines
        parts = []
        for row, groups in enumerate(groups_of(passes, self.groups, self.patches)):
            kept = self.masks(passes, groups)
            values, figures = self.estimate(passes, kept, masked_scores(passes, row, groups, kept, baselines))
            parts.append(passes.heatmaps.signed(groups.spread(values, passes.inputs[row])[None], **figures))
        return Attribution.concatenate(parts)

    def masks(self, passes: Passes, groups: Groups) -> Tensor:
        """The masks to evaluate, as `(masks, groups)`. True keeps a group."""
        raise NotImplementedError

    def estimate(self, passes: Passes, kept: Tensor, scores: Tensor) -> tuple[Tensor, Figures]:
        """Each group's value from the masks' scores, and any further fields of the `Attribution`."""
        raise NotImplementedError


class Occlusion(MaskingMethod):
    """The fall in the score when one group alone is replaced (Zeiler and Fergus, arXiv 1311.2901)."""

    default_name = "occlusion"

    def masks(self, passes: Passes, groups: Groups) -> Tensor:
        return torch.arange(-1, groups.count)[:, None] != torch.arange(groups.count)

    def estimate(self, passes: Passes, kept: Tensor, scores: Tensor) -> tuple[Tensor, Figures]:
        return scores[0] - scores[1:], {}


class SampledMasks(MaskingMethod):
    """A method that draws `samples` masks for each sample: by default 512, or 8 for each group if that is more."""

    def __init__(
        self,
        samples: int | None = None,
        groups: TensorSpec = "auto",
        baselines: TensorSpec | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(groups, baselines, name=name)
        self.samples = None if samples is None else require_count("samples", samples, least=2)
        if samples is not None:
            self.patches = max(min(PATCHES, samples // 4), 2)
        if isinstance(self.groups, Tensor):
            self.budget(len(self.groups.unique()))

    def budget(self, groups: int) -> int:
        """The number of masks for this many groups. Raises if it is past the limits."""
        budget = self.wanted(groups)
        if budget > MOST_PASSES or budget * groups > MOST_DESIGN:
            most = min(MOST_PASSES, MOST_DESIGN // groups)
            raise ArgumentError(
                f"For {groups:,} groups the limit is {most:,} passes a sample. Lower `samples=` or merge `groups=`."
            )
        return budget

    def wanted(self, groups: int) -> int:
        return self.samples or max(512, min(8 * groups, MOST_DESIGN // max(groups, 1)))

    def require_enough(self, passes: Passes, groups: int, least: int) -> None:
        if self.budget(groups) < least:
            passes.messages.warn(
                f"{self.name} has {self.budget(groups)} masks for {groups} groups, too few to tell them apart. "
                f"Pass `samples=` of at least {least}, or coarser `groups=`.",
                topic=f"{self.name} budget",
            )


class KernelSHAP(SampledMasks):
    """Shapley values of the groups (Lundberg and Lee, arXiv 1705.07874).

    They always sum to the change in the score, and are exact when `samples` covers all 2^groups coalitions.
    """

    default_name = "kernel_shap"

    def wanted(self, groups: int) -> int:
        return min(super().wanted(groups), 2**groups)

    def masks(self, passes: Passes, groups: Groups) -> Tensor:
        self.require_enough(passes, groups.count, 2 * (groups.count - 1))
        return design(groups.count, self.budget(groups.count), passes.seed).coalitions

    def estimate(self, passes: Passes, kept: Tensor, scores: Tensor) -> tuple[Tensor, Figures]:
        chosen = design(kept.shape[1], self.budget(kept.shape[1]), passes.seed)
        values = chosen.shapley_values(scores)
        return values, {"completeness_error": gap(values[None], chosen.leads(scores)[:1])}


class LIME(SampledMasks):
    """The coefficients of a linear proxy, fitted near the sample (Ribeiro et al., arXiv 1602.04938).

    Each group is kept with probability one half. A mask's weight falls with its cosine distance from the full one.
    """

    default_name = "lime"
    KERNEL_WIDTH = 0.25

    def masks(self, passes: Passes, groups: Groups) -> Tensor:
        self.require_enough(passes, groups.count, groups.count + 2)
        kept = torch.rand(self.budget(groups.count), groups.count, generator=private_generator(passes.seed)) < 0.5
        kept[0] = True
        return kept

    def estimate(self, passes: Passes, kept: Tensor, scores: Tensor) -> tuple[Tensor, Figures]:
        masks = kept.double()
        distance = 1 - masks.mean(1).sqrt()
        weights = torch.exp(-((distance / self.KERNEL_WIDTH) ** 2) / 2)
        weights /= weights.sum()
        masks = (masks - weights @ masks) * weights.sqrt()[:, None]
        solver, observed = torch.linalg.pinv(masks.T @ masks, hermitian=True) @ masks.T, widest(scores)
        masks, weights, solver = (sent_like(matrix, observed) for matrix in (masks, weights, solver))
        observed = (observed - weights @ observed) * weights.sqrt()
        coefficients = solver @ observed
        unexplained = (observed - masks @ coefficients).square().sum() / observed.square().sum()
        return coefficients.to(scores), {"r_squared": (1 - unexplained).to(scores)[None]}
