"""Multi-stage thresholds (SIDCo): fit the magnitudes, cut, and fit what is left above the cut."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from qanalyze.codecs.wire import select
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array

FIRST_RATIO = 0.25
REVIEW_STEPS = 5
TOLERANCE = 0.2
_SPARSE_SHARE = 0.4  # with so few survivors, copying them out costs less than passing over all
_PRODUCT_RUN = 512  # mantissas below 2 whose product fits float64


@dataclass(frozen=True)
class Excess:
    """The magnitudes above a threshold, less that threshold."""

    count: int
    """Those that the stage's ratio is a share of. In the first stage, zeros count."""
    nonzero: int
    total: float
    squares: float


@dataclass(frozen=True)
class _Threshold:
    """A threshold, and a subset of the values that includes every one above it."""

    threshold: float
    values: Array
    excess: Excess

    def after(self, ratios: list[float], fit: str) -> _Threshold:
        """The stage that is reached by keeping each of `ratios` in turn."""
        threshold, values, excess = self.threshold, self.values, self.excess
        for ratio in ratios:
            if not excess.nonzero:
                break
            threshold += max(0.0, _cut(fit, excess, ratio, values, threshold))
            excess = _excess(values, threshold)
            if excess.count <= _SPARSE_SHARE * values.size:
                values = select.keys(values[select.above(values, threshold, excess.count)])
        return _Threshold(threshold, values, excess)


def sidco(values: Array, options: Options, state: CodecState) -> Array:
    """The positions above the last stage's threshold."""
    count = options.kept(values.size)
    part = select.fitted_part(values, count)
    first = _excess(part, 0.0, part.size)
    if not math.isfinite(first.squares):
        return select.largest(values, count)
    adaptive = options.stages is None and options.stage_ratio is None
    if adaptive and state.stages is None:
        state.stages = _best_stages(part, options)
    ratios = stage_ratios(options.ratio, options.stages or state.stages, options.stage_ratio)
    threshold = _Threshold(0.0, part, first).after(ratios, options.fit).threshold
    chosen = select.above(values, threshold, 4 * count)
    if not adaptive:
        return chosen if chosen.size else select.largest(values, 1)

    state.achieved += (chosen.size / count,)
    if len(state.achieved) == REVIEW_STEPS:
        if abs(fmean(state.achieved) - 1) > TOLERANCE:
            state.stages = _best_stages(part, options)
        state.achieved = ()
    # Where no stage count suits the data, the step is still held near k.
    if 3 * chosen.size > 4 * count:
        return chosen[select.largest(select.keys(values[chosen]), count)]
    return chosen if 3 * chosen.size >= 2 * count else select.largest(values, count)


def stage_ratios(ratio: float, stages: int | None, stage_ratio: float | None = None) -> list[float]:
    """The share that each stage keeps. Their product is `ratio`."""
    rest = ratio / FIRST_RATIO
    if rest >= 1 or stages == 1:
        return [ratio]
    if stage_ratio is None:
        later = (stages or 2) - 1
        return [FIRST_RATIO, *[rest ** (1 / later)] * later]
    full = max(math.ceil(math.log(rest) / math.log(stage_ratio) - 1e-9) - 1, 0)
    return [FIRST_RATIO, *[stage_ratio] * full, rest / stage_ratio**full]


def _best_stages(values: Array, options: Options) -> int:
    """The fewest stages that keep nearly the asked share of a sample, or else the nearest."""
    sample = select.sample(values, options.kept(values.size))
    wanted = options.kept(sample.size)
    start = _Threshold(0.0, sample, _excess(sample, 0.0, sample.size))
    most = 1 if options.ratio >= FIRST_RATIO else min(math.ceil(-math.log2(options.ratio)), 64)
    misses = {}
    for stages in range(1, most + 1):
        if stages == 2:  # from here on, every count has the same first stage
            start = start.after([FIRST_RATIO], options.fit)
        last = start.after(stage_ratios(options.ratio, stages)[stages > 1 :], options.fit)
        misses[stages] = abs(math.log(max(last.excess.count, 0.5) / wanted))
        if misses[stages] <= 0.75 * TOLERANCE:
            break
    return min(misses, key=misses.__getitem__)


def _cut(fit: str, excess: Excess, ratio: float, values: Array, floor: float) -> float:
    """The excess that the fitted distribution passes with probability `ratio`."""
    mean = excess.total / excess.count
    variance = excess.squares / excess.count - mean * mean
    if fit == "gaussian":  # centred on zero, as the signs are left out
        return math.sqrt(excess.squares / excess.count) * select.normal_tail(ratio)
    if fit == "pareto":
        if variance <= 1e-12 * mean * mean:
            return 0.0
        shape = (mean * mean / variance - 1) / 2
        if abs(shape) > 1e-9:
            return mean * (shape + 1) * -math.expm1(shape * math.log(ratio)) / shape
    if fit == "gamma":
        from scipy.special import gammainccinv

        mean = excess.total / excess.nonzero
        ratio = min(ratio * excess.count / excess.nonzero, 1.0)
        logs = _log_sum(values, float(select.bound(values, floor)))
        skew = math.log(mean) - logs / excess.nonzero if mean else 0.0
        if skew <= 1e-12:
            return 0.0
        shape = (3 - skew + math.sqrt((skew - 3) ** 2 + 24 * skew)) / (12 * skew)
        return mean / shape * float(gammainccinv(shape, ratio))
    return -mean * math.log(ratio)


def _excess(values: Array, threshold: float, count: int | None = None) -> Excess:
    nonzero, total, squares = _excess_sums(values, select.bound(values, threshold))
    return Excess(nonzero if count is None else count, nonzero, total, squares)


@vector_kernel
def _excess_sums(values: Array, floor: np.floating) -> tuple[int, float, float]:
    count, total, squares = 0, 0.0, 0.0
    for i in range(values.size):
        magnitude = abs(values[i])
        count += magnitude > floor
        over = np.float64((floor if magnitude <= floor else magnitude) - floor)  # NaN stays NaN
        total += over
        squares += over * over
    return count, total, squares


@vector_kernel
def _log_sum(values: Array, floor: float) -> float:
    """Σ ln(|x| − floor) above the floor, from a sum of exponents and a product of mantissas."""
    total = 0.0
    for start in range(0, values.size, _PRODUCT_RUN):
        run = values[start : start + _PRODUCT_RUN]
        exponents, product = np.int64(0), 1.0
        for i in range(run.size):
            over = abs(np.float64(run[i])) - floor
            word = np.float64(over if over > 0 else 1.0).view(np.int64)
            exponents += np.int64(np.uint64(word) >> np.uint64(52))
            product *= np.int64(word & (1 << 52) - 1 | 1023 << 52).view(np.float64)
        total += math.log(product) + (exponents - 1023 * run.size) * math.log(2)
    return total
