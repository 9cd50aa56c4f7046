"""Task metrics and their 95% intervals. Scores have their classes along the last axis."""

import math
from collections.abc import Callable

import numpy as np

from qanalyze.metrics.figures import Array

NO_CLASS = -1
"""The prediction of scores that hold NaN. It is never right."""

_LEAST_PROBABILITY = 1e-12
"""Quantized probabilities round to zero, which would make every divergence infinite."""
_ELEMENTS_AT_ONCE, _TOKENS_AT_ONCE = 1 << 20, 16
CONFIDENCE = 0.95
Z = 1.959963984540054
"""The standard errors to each end of a 95% interval."""
Z_BOUND = 1.6448536269514722
"""The standard errors to a bound that holds with 95% confidence."""
_MOST_INDEPENDENT = 64
"""Where no element differs, at most this many of one sample count as independent evidence."""
Interval = tuple[float, float]
Estimator = Callable[[Array], float]
"""A figure, given how many times each sample counts."""


def predictions(scores: Array) -> Array:
    """The class with the highest score; the first, where several tie."""
    return np.where(np.isnan(scores).any(-1), NO_CLASS, scores.argmax(-1))


def in_top_k(scores: Array, truth: Array, k: int) -> Array:
    """Whether the true class is among the `k` best. Ties fall as in scikit-learn: last first."""
    true_score = np.take_along_axis(scores, truth[..., None], -1)
    later = np.arange(scores.shape[-1]) > truth[..., None]
    ahead = (scores > true_score) | ((scores == true_score) & later)
    return np.asarray((ahead.sum(-1) < k) & ~np.isnan(scores).any(-1))


def are_probabilities(scores: Array) -> bool:
    """Whether every row is a distribution, to within half-precision rounding."""
    return bool((scores >= 0).all() and (np.abs(scores.sum(-1, np.float64) - 1) < 0.01).all())


def two_classes(scores: Array, probabilities: bool) -> Array:
    """The scores of both classes, from the one score of a binary classifier."""
    return np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], -1)


def log_probabilities(scores: Array, probabilities: bool) -> Array:
    """Normalised log-probabilities in float64, from logits or from probabilities."""
    logits = scores.astype(np.float64)
    with np.errstate(invalid="ignore"):
        if probabilities:
            logits = np.log(np.maximum(logits, _LEAST_PROBABILITY))
        logits -= logits.max(-1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits


def divergences(x: Array, y: Array, probabilities: bool) -> Array:
    """KL(x ‖ y) of each pair of rows, in nats. It is infinite where either side is NaN."""
    totals = np.empty(len(x))
    step = max(1, _ELEMENTS_AT_ONCE // x.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(x), step)):
        log_p, log_q = (log_probabilities(side[rows], probabilities) for side in (x, y))
        p = np.exp(log_p)
        with np.errstate(invalid="ignore"):
            totals[rows] = np.where(p == 0, 0, p * (log_p - log_q)).sum(-1)
    return np.where(np.isnan(totals), np.inf, np.maximum(totals, 0))


def unit_rows(vectors: Array) -> Array:
    """Each row at length 1, in float64. A row that is zero or not finite becomes zero."""
    rows = np.where(np.isfinite(vectors).all(-1, keepdims=True), vectors, 0).astype(np.float64)
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return np.asarray(rows / np.where(lengths == 0, 1, lengths))


def row_cosines(x: Array, y: Array) -> Array:
    """The cosine of each pair of rows. Two zero rows give 1, and a row that is not finite 0."""
    cosines = np.clip((unit_rows(x) * unit_rows(y)).sum(-1), -1, 1)
    return np.where((x == y).all(-1) & np.isfinite(x).all(-1), 1.0, cosines)


def neighbour_recall(x: Array, y: Array, queries: Array, k: int) -> Array:
    """For each query, the share of its `k` nearest rows in `x` that are also its nearest in `y`."""
    sides = [unit_rows(side) for side in (x, y)]
    recalls = []
    step = max(1, _ELEMENTS_AT_ONCE // len(x))
    for start in range(0, len(queries), step):
        block = queries[start : start + step]
        nearest = []
        for side in sides:
            distances = -(side[block] @ side.T)
            distances[np.arange(len(block)), block] = np.inf
            nearest.append(np.argpartition(distances, k - 1)[:, :k].copy())
        both = np.sort(np.concatenate(nearest, 1))
        recalls.append((both[:, 1:] == both[:, :-1]).sum(1) / k)
    lost = sides[0][queries].any(1) & ~sides[1][queries].any(1)
    return np.where(lost, 0.0, np.concatenate(recalls))


def macro_f1(truth: Array, predicted: Array, weights: Array) -> float:
    """The mean F1 over the classes that occur, as truth or prediction, with a weight above 0."""
    size = int(max(truth.max(initial=0), predicted.max(initial=0))) + 1
    made = predicted != NO_CLASS
    hits = np.bincount(truth, weights * (truth == predicted), size)
    either = np.bincount(truth, weights, size) + np.bincount(predicted[made], weights[made], size)
    seen = either > 0
    return float(np.mean(2 * hits[seen] / either[seen])) if seen.any() else float("nan")


def student_bound(samples: int) -> float:
    """`Z_BOUND` for a variance that was itself estimated from this many samples."""
    from scipy.special import stdtrit

    return float(stdtrit(max(samples - 1, 1), CONFIDENCE))


def effective_count(share: float, variance: float, samples: float, elements: float) -> float:
    """How many independent elements would give a share with this variance.

    The tokens, pixels or boxes of one sample tend to change together, so it lies between the
    number of samples and that of elements.
    """
    if not 0 < share < 1:
        return min(elements, _MOST_INDEPENDENT * samples)
    return min(max(share * (1 - share) / (variance or 1e-300), samples), elements)


def variance_over_pairs(values: Array, samples: Array) -> float:
    """The variance of a mean over pairs, where `samples` [2, pairs] names the samples of each.

    Two pairs are related only if they share a sample (the dyadic estimate of Fafchamps and Gubert).
    A bootstrap would count the chance in each single pair three times over.
    """
    errors, apart = values - values.mean(), samples[0] != samples[1]
    by_sample = np.bincount(np.r_[samples[0], samples[1, apart]], np.r_[errors, errors[apart]])
    counted_twice = errors[apart] @ errors[apart]
    return max(float(by_sample @ by_sample - counted_twice), 0.0) / len(values) ** 2


def share_interval(hits: float, count: float, z: float = Z) -> Interval:
    """Wilson's interval for a share."""
    centre = (hits + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return 0.0 if hits == 0 else centre - half, 1.0 if hits == count else centre + half


def paired_interval(gained: int, lost: int, count: int, z: float = Z) -> Interval:
    """Bonett and Price's interval for a change in accuracy.

    Unlike a bootstrap's, it has a width even when no sample changed.
    """
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    half = z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def resampled(statistic: Estimator, count: int, resamples: int, seed: int) -> Array | None:
    """A statistic on samples drawn with replacement. None where most draws give no figure."""
    if count < 2:
        return None
    generator = np.random.default_rng(seed)
    draws = (generator.integers(count, size=count) for _ in range(resamples))
    figures = np.array([statistic(np.bincount(draw, minlength=count)) for draw in draws])
    figures = figures[np.isfinite(figures)]
    return None if 2 * len(figures) < resamples else figures


def bootstrap(statistic: Estimator, count: int, resamples: int, seed: int) -> Interval | None:
    """The 95% percentile interval over resampled samples."""
    if (figures := resampled(statistic, count, resamples, seed)) is None:
        return None
    low, high = np.quantile(figures, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def surprisals(tokens: Array, logits: Array, real: Array | None, last: int | None) -> Array:
    """[2, samples]: Σ −log p of each token that follows another, and how many do.

    `real` is False at padding. `last` is a token that follows them all.
    """
    real = np.ones(tokens.shape, bool) if real is None else real[:, -tokens.shape[1] :]
    tokens = np.pad(tokens, ((0, 0), (0, 1)), constant_values=last or 0)
    real = np.pad(real, ((0, 0), (0, 1)), constant_values=last is not None)
    found = np.zeros((2, len(tokens)))
    for sample, (row, scores, keep) in enumerate(zip(tokens, logits, real, strict=True)):
        places = np.flatnonzero(keep[:-1] & keep[1:])
        for part in np.array_split(places, len(places) // _TOKENS_AT_ONCE + 1):
            logs = log_probabilities(scores[part], probabilities=False)
            found[:, sample] += -logs[np.arange(len(part)), row[part + 1]].sum(), len(part)
    return found
