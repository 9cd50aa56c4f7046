"""Running moments and per-channel extremes of one tensor."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import Histogram, finite_range
from qanalyze.metrics.region import Region
from qanalyze.metrics.sentinels import NO_SENTINELS, Sentinels


@vector_kernel
def _moments(values: Array) -> tuple[float, float]:
    """The mean and Σ(x − mean)², in two passes so that an offset costs no precision."""
    total = 0.0
    for index in range(values.size):
        total += np.float64(values[index])
    mean = total / values.size
    squares = 0.0
    for index in range(values.size):
        squares += (np.float64(values[index]) - mean) ** 2
    return mean, squares


@dataclass(eq=False)
class RunningMoments:
    """Totals over any number of batches. Two of them merge."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    nonfinite: int = 0
    sentinels: int = 0
    masked: bool = False
    axis: int | None = None
    extremes: Array | None = None
    """[2, channels]: the least and the greatest value of each."""
    per_channel: bool = True
    """False once the channels have changed between batches."""

    def add(self, values: Array, region: Region, sentinels: Sentinels = NO_SENTINELS) -> Array:
        """Add a tensor, and return its finite values that are neither padding nor sentinels."""
        values = np.asarray(values, "f8" if values.dtype == np.float64 else "f4")
        batch = RunningMoments(masked=region.masked, axis=region.axis)
        real = region.select(values)
        if sentinels:
            batch.sentinels = int(sentinels.held(real).sum())
            values = np.where(sentinels.held(values), np.nan, values)
            real = region.select(values)
        kept = finite_range(real)[0]
        batch.nonfinite = real.size - kept.size - batch.sentinels
        kept.flags.writeable = False  # one compiled signature
        if kept.size:
            batch.count, (batch.mean, batch.squares) = kept.size, _moments(kept)
        batch.extremes, batch.per_channel = region.channel_range(values), region.axis is not None
        self.merge(batch)
        return kept

    def merge(self, other: Self) -> None:
        """Add the totals of other batches."""
        if other.count:
            step, share = other.mean - self.mean, other.count / (self.count + other.count)
            self.squares += other.squares + step * share * step * self.count
            self.mean += step * share
            self.count += other.count
        self.nonfinite += other.nonfinite
        self.sentinels += other.sentinels
        self.masked |= other.masked
        self.per_channel &= other.per_channel
        if self.extremes is None:
            self.extremes, self.axis = other.extremes, other.axis
        elif other.extremes is not None:
            same = self.axis == other.axis and self.extremes.shape == other.extremes.shape
            self.per_channel &= same
            if self.per_channel:
                low, high = zip(self.extremes, other.extremes, strict=True)
                self.extremes = np.array([np.minimum(*low), np.maximum(*high)])
        if not self.per_channel:
            self.extremes = self.axis = None

    @property
    def std(self) -> float:
        """The standard deviation of the population."""
        return math.sqrt(self.squares / self.count)

    @property
    def channel_ratio(self) -> float | None:
        """The largest channel peak over the median peak. All-zero channels are left out."""
        if self.extremes is None:
            return None
        peaks = np.abs(self.extremes).max(0)
        peaks = peaks[np.isfinite(peaks) & (peaks > 0)]
        return float(peaks.max() / np.median(peaks)) if peaks.size > 1 else None


def integer_bits(low: float, high: float) -> int:
    """The m of the narrowest Qm.n that holds a range, with the sign: [−2^(m−1), 2^(m−1))."""
    fraction, below = math.frexp(max(-low, 0))
    return 1 + max(0, below - (fraction == 0.5), math.frexp(max(high, 0))[1])


def count_outside(histogram: Histogram, low: float, high: float) -> int:
    """How many values lie outside a range, to within a bin."""
    edges, counts = histogram.bins()
    centres = np.clip((edges[:-1] + edges[1:]) / 2, histogram.min, histogram.max)
    outside = int(counts[(centres < low) | (centres > high)].sum())
    return outside + (0 if low <= 0 <= high else histogram.zeros)


def coarse_bins(histogram: Histogram, most: int) -> tuple[float, float, list[int]]:
    """The first edge, the width and the counts of at most `most` + 1 bins. Zero is an edge."""
    edges, counts = histogram.bins()
    joined = -(-len(counts) // most)
    places = (round(edges[0] / histogram.width) + np.arange(len(counts))) // joined
    sums = np.zeros(places[-1] - places[0] + 1, np.int64)
    np.add.at(sums, places - places[0], counts)
    width = joined * histogram.width
    return float(places[0] * width), width, sums.tolist()
