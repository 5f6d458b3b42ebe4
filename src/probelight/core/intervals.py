"""Confidence intervals from Student's t distribution, which torch has no quantiles for."""

import math

from torch import Tensor


def half_width(values: Tensor, level: float) -> float:
    """Half the width of the two-sided confidence interval for the mean of `values`."""
    return critical_t(level, len(values) - 1) * float(values.std()) / math.sqrt(len(values))


def critical_t(level: float, degrees: int) -> float:
    """The t that a fraction `level` of the distribution lies within, found by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _mass_within(angle, degrees) < level else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _mass_within(angle: float, degrees: int) -> float:
    """The probability that |t| < sqrt(degrees) x tan(angle). For whole degrees of freedom it is a finite series."""
    odd, cosine = degrees % 2, math.cos(angle)
    term, total = math.sin(angle) * cosine**odd, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + total) * 2 / math.pi if odd else total
