"""A metric as a function of the samples, with its intervals."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.metrics.figures import Array
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.task import (
    Z_BOUND,
    Estimator,
    Interval,
    Z,
    bootstrap,
    effective_count,
    resampled,
    share_interval,
    student_bound,
)
from qanalyze.results.metrics import Score

SIDES = ("reference", "candidate")
FEW_RESAMPLES = 200
"""The bootstrap resamples for a metric that is slow to compute, or for just a variance."""


@dataclass(frozen=True)
class TaskMetric:
    """One metric for both models. Each is a function of the samples' weights, for the bootstrap."""

    name: str
    samples: int
    reference: Estimator
    candidate: Estimator
    higher_is_better: bool = True
    k: int | None = None
    spread: Callable[[float], Interval | None] | None = None
    """Takes a number of standard errors, and gives the interval of the change. If this is None, the
    interval comes from a bootstrap."""
    resamples: int = 1000
    is_binomial: bool = False
    """Whether each sample is one hit or one miss, so that the variance needs no estimate."""

    def score(self, seed: int | None = None) -> Score:
        """Score both models on all the samples. With a `seed`, add the change's 95% interval."""
        once = np.ones(self.samples, np.int64)
        before, after = self.reference(once), self.candidate(once)
        interval = None
        if seed is not None and math.isfinite(after - before):
            if self.spread is not None:
                interval = self.spread(Z)
            else:
                interval = bootstrap(self._change, self.samples, self.resamples, seed)
        low, high = interval or (None, None)
        return Score(
            name=self.name,
            reference=before,
            candidate=after,
            change=after - before,
            low=low,
            high=high,
            higher_is_better=self.higher_is_better,
            k=self.k,
        )

    def bounds(self) -> Interval | None:
        """The lower and the upper one-sided 95% bound of a metric that compares the two models."""
        if self.spread is None or self.samples < 2:
            return None
        ends = self.spread(Z_BOUND if self.is_binomial else student_bound(self.samples))
        ideal = self.reference(np.ones(self.samples, np.int64))
        return ends and (ideal + ends[0], ideal + ends[1])

    def _change(self, weights: Array) -> float:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.candidate(weights) - self.reference(weights)
        except (ValueError, ZeroDivisionError):  # a user's metric may refuse a draw of one class
            return math.nan


def ratio(totals: Array, counts: Array, power: float = 1) -> Estimator:
    """Make an estimator of (the sum of the samples' totals / the sum of their counts) ** power."""
    terms, sizes = totals.astype(np.float64), counts.astype(np.float64)

    def statistic(weights: Array) -> float:
        size = float(weights @ sizes)
        with np.errstate(invalid="ignore"):
            return (float(weights @ terms) / size) ** power if size else math.nan

    return statistic


def fixed(value: float) -> Estimator:
    """Make an estimator with a constant value, such as the float model's agreement with itself."""
    return lambda weights: value


def both_ratios(
    columns: Columns, name: str, counts: Array, power: float = 1
) -> tuple[Estimator, Estimator]:
    """Make a `ratio` for each of the columns reference_NAME and candidate_NAME."""
    before, after = (ratio(columns[f"{side}_{name}"], counts, power) for side in SIDES)
    return before, after


def mean_metric(
    name: str, totals: Array, counts: Array, span: Interval, ideal: float
) -> TaskMetric:
    """A mean that compares the two models. It lies within `span`, and is best at `ideal`."""

    def spread(z: float) -> Interval | None:
        ends = RunningMean.of(totals, counts).interval(z)
        return ends and (max(ends[0], span[0]) - ideal, min(ends[1], span[1]) - ideal)

    statistic = ratio(totals, counts)
    return TaskMetric(name, len(totals), fixed(ideal), statistic, ideal == span[1], spread=spread)


def share_metric(name: str, hits: Array, counts: Array, ideal: float = 1.0) -> TaskMetric:
    """A share that compares the two models, such as that of the answers that are kept."""

    def spread(z: float) -> Interval | None:
        mean = RunningMean.of(hits, counts)
        # An error rate can exceed 1, as a transcript may gain more characters than it had.
        ends = mean.share_interval(z) if (mean.mean or 0) <= 1 else mean.interval(z)
        return ends and (max(ends[0], 0) - ideal, ends[1] - ideal)

    return TaskMetric(
        name,
        len(hits),
        fixed(ideal),
        ratio(hits, counts),
        higher_is_better=ideal == 1,
        spread=spread,
        is_binomial=bool((counts <= 1).all()),
    )


def pooled_share(
    name: str, samples: int, statistic: Estimator, elements: float, variance: float | None = None
) -> TaskMetric:
    """Make a metric for a share that is not a plain ratio of sums, such as a mean IoU.

    `elements` is the number of things that it counts. Without a `variance`, that is bootstrapped.
    """

    def spread(z: float) -> Interval | None:
        found = _resampled_variance(statistic, samples) if variance is None else variance
        if found is None or samples < 2:
            return None
        share = statistic(np.ones(samples, np.int64))
        count = effective_count(share, found, samples, elements)
        low, high = share_interval(share * count, count, z)
        return low - 1, high - 1

    return TaskMetric(name, samples, fixed(1.0), statistic, spread=spread)


def _resampled_variance(statistic: Estimator, samples: int) -> float | None:
    figures = resampled(statistic, samples, FEW_RESAMPLES, 0)
    return None if figures is None else float(figures.var())
