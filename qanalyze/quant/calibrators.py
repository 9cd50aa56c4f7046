"""Calibrators: each chooses a tensor's range from its histogram."""

from collections.abc import Sequence

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import Histogram
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import DEFAULT_PERCENTILE, Range, ReadRange

Bounds = tuple[float, float]

_SHARES = np.concatenate([np.linspace(1, 0.5, 26), np.geomspace(0.5, 0.005, 50)[1:]])
"""The shares of the whole range that a search tries, widest first so that a tie clips least."""
_BINS_IN_A_STEP = 4
"""If a step spans fewer bins than this, the histogram cannot tell where in it the values lie."""
_MARGIN_STEPS = 0.55
_MOST_CLIPPED = 0.01
"""The largest share of values that the entropy calibrator may clip. KL divergence ignores distance,
so without a limit it may give up a tensor's whole tail."""


def _percentile(histogram: Histogram, percentile: float) -> Bounds:
    low, high = histogram.quantile(1 - percentile / 100), histogram.quantile(percentile / 100)
    return (low, high) if low or high else (histogram.min, histogram.max)


def squared_errors(histogram: Histogram, format: Format, ranges: Sequence[Bounds]) -> Array:
    """The total squared error of a histogram's values under each of these ranges."""
    centres, counts = _filled(histogram)
    lows, highs = np.transpose(ranges)
    qparams = QuantParams.fit(format, lows, highs, axis=0)
    errors = (centres - qparams.round_trip(np.tile(centres, (len(ranges), 1)))) ** 2
    step = qparams.scale.astype(np.float64)[:, None]
    is_fine = step < _BINS_IN_A_STEP * histogram.width
    if format.type == "int" and is_fine.any():
        ends = ((end - qparams.zero_point[:, None]) * step for end in format.limits)
        beyond = centres - np.clip(centres, *ends)
        errors = np.where(is_fine, np.where(beyond == 0, step**2 / 12, beyond**2), errors)
    return np.asarray((errors * counts).sum(axis=1))


def _mse(histogram: Histogram, format: Format) -> Bounds:
    def best(ranges: Sequence[Bounds]) -> Bounds:
        return ranges[int(squared_errors(histogram, format, ranges).argmin())]

    low, high = best(_narrowed(histogram))
    if not format.symmetric and histogram.min < 0 < histogram.max:
        low, high = best([(low, histogram.max * share) for share in _SHARES])
        low, high = best([(histogram.min * share, high) for share in _SHARES])
    return low, high


def _entropy(histogram: Histogram, format: Format) -> Bounds:
    centres, counts = _filled(histogram)
    whole = (histogram.min, histogram.max)
    if format.type != "int":
        return whole

    def divergence(bounds: Bounds) -> float:
        """The KL divergence of the clipped histogram from its quantized form."""
        qparams = QuantParams.fit(format, *bounds)
        first, last = np.searchsorted(
            centres, qparams.bounds + np.array([-0.5, 0.5]) * qparams.scale
        )
        inside = counts[first:last]
        too_fine = qparams.scale < histogram.width
        if too_fine or inside.sum() < (1 - _MOST_CLIPPED) * counts.sum():
            return np.inf
        wanted = inside.copy()
        wanted[0] += counts[:first].sum()
        wanted[-1] += counts[last:].sum()
        steps = qparams.encode(centres[first:last]).astype(np.intp) - format.limits[0]
        evened = np.bincount(steps, inside)[steps] / np.bincount(steps)[steps]
        p, q = wanted / wanted.sum(), evened / evened.sum()
        return float(p @ np.log(p / q))

    return min(_narrowed(histogram), key=divergence)


def _filled(histogram: Histogram) -> tuple[Array, Array]:
    """The centres and counts of the bins that hold something."""
    edges, counts = histogram.bins()
    centres = np.clip(edges[:-1] + histogram.width / 2, histogram.min, histogram.max)
    return centres[counts > 0], counts[counts > 0].astype(np.float64)


def _narrowed(histogram: Histogram) -> list[Bounds]:
    """Candidate ranges, cut off at ever smaller magnitudes."""
    reach = max(-histogram.min, histogram.max) * _SHARES
    return [(max(histogram.min, -end), min(histogram.max, end)) for end in reach.tolist()]


def choose_range(
    histogram: Histogram, format: Format, calibrator: str, percentile: float = DEFAULT_PERCENTILE
) -> Bounds:
    """The range, with zero in it, that a calibrator gives a tensor in this format."""
    if histogram.total == histogram.zeros:
        return 0.0, 0.0
    low, high = histogram.min, histogram.max
    if calibrator == "percentile":
        low, high = _percentile(histogram, percentile)
    elif calibrator != "minmax":
        low, high = {"mse": _mse, "entropy": _entropy}[calibrator](histogram, format)
    return min(float(low), 0.0), max(float(high), 0.0)


def calibrated_range(
    histogram: Histogram, format: Format, calibrator: str, percentile: float
) -> Range:
    """Choose a range for a recipe. A clipped `Range` also records the unclipped one."""
    whole = min(histogram.min, 0.0), max(histogram.max, 0.0)
    chosen = choose_range(histogram, format, calibrator, percentile)
    return Range(*whole) if chosen == whole else Range(*chosen, format.bits, whole)


def reaching(bounds: Bounds, limits: ReadRange, format: Format) -> Bounds:
    """Move a range's ends to just past `limits`, outside which the tensor's readers see no change.

    Rounding the zero point moves the ends by up to half a step. If one fell short of its limit,
    all the values beyond would get the same error: HardSwish(−2.9) is not 0.
    """
    low, high = (end if limit is None else limit for end, limit in zip(bounds, limits, strict=True))
    margin = _MARGIN_STEPS * (high - low) / (2**format.bits - 1)
    return low - margin * bool(limits[0]), high + margin * bool(limits[1])


def with_headroom(bounds: Range, format: Format) -> Bounds:
    """Double an unclipped range for int16, and leave it as it is for other formats.

    int16 can spare that bit, and a value past the calibrated range would cost it far more.
    """
    low, high = bounds.low, bounds.high
    spare = (high - low) / (2 if low < 0 < high else 1) if format.label == "int16" else 0
    return low - spare * (low < 0), high + spare * (high > 0)
