"""What the model made of some samples."""

from dataclasses import dataclass

from torch import Tensor

from probelight.core.rows import Rows

NO_LABEL = -1


@dataclass(frozen=True)
class Outcome(Rows):
    """What the model made of the unchanged samples. It fixes what the scores of all later passes refer to."""

    target: Tensor | None = None
    label: Tensor | None = None
    prediction: Tensor | None = None
    confidence: Tensor | None = None
    mistaken: Tensor | None = None
    region: Tensor | None = None  # the pixels, or the box, that the score is about
    loss: Tensor | None = None  # cross-entropy, or a regression's absolute error
    probability: Tensor | None = None  # of the target
    span: Tensor | None = None  # the first and last of a text's tokens that the score is about
    series: Tensor | None = None  # a forecast, and then the truth if that is known
    variables: Tensor | None = None  # how many are forecast
