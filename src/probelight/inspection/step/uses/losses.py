"""The losses that we know, and catching one in a pass."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from probelight.core.messages import ProbelightError
from probelight.inspection.call import Family
from probelight.inspection.operations import Interceptor, Operation

FAMILIES: dict[str, Family] = {
    **dict.fromkeys("cross_entropy nll_loss multi_margin_loss kl_div".split(), "classes"),
    **dict.fromkeys(
        "binary_cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss".split(), "binary"
    ),
    **dict.fromkeys("mse_loss l1_loss smooth_l1_loss huber_loss gaussian_nll_loss poisson_nll_loss".split(), "values"),
}
# What is done to embeddings, and not to scores.
COMPARISONS = set(
    """normalize cosine_similarity cdist pdist pairwise_distance cosine_embedding_loss triplet_margin_loss
    triplet_margin_with_distance_loss""".split()
)


class Stop(BaseException):
    """Ends the user's code early. It is no Exception, so that an `except Exception` there lets it through."""


class LossCatcher(Interceptor):
    """Keeps the known losses of a pass, and stops it before the one with the number `until`."""

    def __init__(self, until: int | None = None) -> None:
        super().__init__()
        self.losses: list[Operation] = []
        self.compares = False
        self._until = until

    def intercept(self, operation: Operation) -> Any:
        self.compares |= operation.name in COMPARISONS
        if operation.name in FAMILIES:
            self.losses.append(operation)
            if len(self.losses) - 1 == self._until:
                raise Stop
        return operation.run()


@dataclass(frozen=True)
class LossSite:
    """A loss by its number among the known ones of some code. `swapped` where it gets the labels first."""

    number: int
    swapped: bool = False

    def catch(self, code: Callable[[], object]) -> tuple[Tensor, Tensor]:
        """Runs `code` up to the loss, and returns the loss's scores and labels."""
        catcher = LossCatcher(self.number)
        with suppress(Stop), catcher:
            code()
        if len(catcher.losses) <= self.number:
            raise ProbelightError("The step does not reach its loss on these samples.")
        first, second = operands(catcher.losses[-1])
        return (second, first) if self.swapped else (first, second)


def operands(loss: Operation) -> tuple[Tensor, Tensor]:
    return loss.input, loss.argument(1, "target")
