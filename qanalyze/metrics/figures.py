"""The definitions of QSNR and cosine, from sums. `kernels.py` compiles the scalar ones."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def qsnr_of(signal: float, noise: float) -> float:
    """QSNR in dB from Σx² and Σ(x − y)². No error is +inf; error on no signal is −inf."""
    if noise == 0:
        return math.inf
    if signal == 0 or not math.isfinite(noise):
        return -math.inf
    return 10 * (math.log10(signal) - math.log10(noise))


def qsnr_each(signal: Array, noise: Array) -> Array:
    """`qsnr_of` for arrays of sums."""
    with np.errstate(divide="ignore", invalid="ignore"):
        decibels = 10 * (np.log10(signal) - np.log10(noise))
    return np.where(noise == 0, np.inf, np.where(np.isfinite(noise), decibels, -np.inf))


def cosine_of(xy: float, xx: float, yy: float) -> float:
    """Cosine from Σxy, Σx² and Σy². Two zero vectors give 1, and one gives 0."""
    if xx == 0 or yy == 0:
        return 1.0 if xx == yy else 0.0
    return max(-1.0, min(1.0, xy / (math.sqrt(xx) * math.sqrt(yy))))
