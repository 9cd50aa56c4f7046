"""95% confidence intervals for figures that two models earn on the same samples."""

import math
from collections.abc import Callable

import numpy as np

from qanalyze.metrics.figures import Array

CONFIDENCE = 0.95
_Z = 1.959963984540054
Interval = tuple[float, float]
Estimator = Callable[[Array], float]
"""A figure, given how many times each sample counts."""


def share_interval(hits: int, count: int) -> Interval:
    """Wilson's interval for a share."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return 0.0 if hits == 0 else centre - half, 1.0 if hits == count else centre + half


def paired_interval(gained: int, lost: int, count: int) -> Interval:
    """Bonett and Price's interval for a change in accuracy.

    Unlike a bootstrap's, it has a width even when no sample changed.
    """
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def bootstrap(statistic: Estimator, count: int, resamples: int, seed: int) -> Interval | None:
    """The percentile interval over resampled samples. None where most draws give no figure."""
    if count < 2:
        return None
    generator = np.random.default_rng(seed)
    draws = (generator.integers(count, size=count) for _ in range(resamples))
    figures = np.array([statistic(np.bincount(draw, minlength=count)) for draw in draws])
    figures = figures[np.isfinite(figures)]
    if 2 * len(figures) < resamples:
        return None
    low, high = np.quantile(figures, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
