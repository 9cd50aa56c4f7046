"""Optimal k-means in one dimension.

Clusters of sorted values are intervals, so the optimum is a dynamic program over cuts. The values
are first gathered into a few thousand bins of about equal squared error, which puts candidate cuts
at a density of p(x)^(1/3), in the tails too. Solving for k clusters solves every smaller count.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from qanalyze.jit import kernel, vector_kernel
from qanalyze.metrics.figures import Array

BINS = 4096
MOST_CLUSTERS = 257
_PREFIXES = 1 << 16
_PIN_WEIGHT = 1e4  # times the weight of all values: enough to hold a centroid at zero


@dataclass(frozen=True)
class Bins:
    """Runs of sorted values, each reduced to its moments."""

    edges: Array
    """Where each bin starts in the sorted values, and where the last one ends."""
    weight: Array
    mean: Array
    spread: Array
    """Weighted squared error about the bin's own mean."""

    @classmethod
    def of_sorted(cls, ordered: Array, most: int = BINS, isolate: float | None = None) -> Self:
        """Bin sorted float32 values. The value `isolate` gets a bin to itself."""
        edges = _choose_edges(ordered, most, isolate)
        return cls(edges, np.diff(edges).astype(np.float64), *_moments(ordered, edges))

    def without(self, value: float) -> Self:
        """These bins less the one that holds only `value`. Edges then count what is left."""
        kept = (self.mean != value) | (self.spread != 0)
        edges = np.append(0, np.cumsum(np.diff(self.edges)[kept]))
        return type(self)(edges, self.weight[kept], self.mean[kept], self.spread[kept])

    def nearest(self, levels: Array) -> Array:
        """For each bin, the index of the nearest of the sorted `levels`."""
        wide = levels.astype(np.float64)
        return np.searchsorted((wide[1:] + wide[:-1]) / 2, self.mean)

    def error(self, levels: Array) -> float:
        """The squared error when every bin moves whole to its nearest level."""
        offset = self.mean - levels[self.nearest(levels)]
        return float(self.spread.sum() + self.weight @ offset**2)


class KMeans:
    """The best clusterings of some bins, for any count up to 257, solved as they are asked for."""

    def __init__(self, bins: Bins, pin_zero: bool = False) -> None:
        """With `pin_zero`, one centroid is exactly 0. Zero must then have a bin to itself."""
        self.bins = bins
        self.most = min(bins.mean.size, MOST_CLUSTERS)
        """More clusters than this would be empty or repeated."""
        weight = bins.weight.copy()
        self._pinned = int(np.argmin(np.abs(bins.mean))) if pin_zero else None
        if self._pinned is not None:
            weight[self._pinned] = _PIN_WEIGHT * weight.sum()
        # Sums run outwards from the median, so that a huge outlier costs the rest no precision.
        middle = int(np.searchsorted(np.cumsum(weight), weight.sum() / 2))
        centred = bins.mean - bins.mean[middle]
        terms = np.stack([weight, weight * centred, weight * centred**2])
        left = -np.cumsum(terms[:, :middle][:, ::-1], axis=1)[:, ::-1]
        right = np.cumsum(terms[:, middle:], axis=1)
        self._sums = np.ascontiguousarray(np.hstack([left, np.zeros((3, 1)), right]))
        total = self._sums[:, 1:] - self._sums[:, :1]
        self._cost = np.append(0.0, total[2] - total[1] ** 2 / np.maximum(total[0], 1e-300))
        self._starts = np.zeros((self.most + 1, bins.mean.size + 1), np.int32)
        self._solved = 1

    def cuts(self, count: int) -> Array:
        """The first bin of each of `count` clusters (capped at `most`), then the bin count."""
        count = min(count, self.most)
        if count > self._solved:
            _solve(self._sums, self._cost, self._starts, self._solved + 1, count)
            self._solved = count
        cuts = [self.bins.mean.size]
        for layer in range(count, 0, -1):
            cuts.append(self._starts.item(layer, cuts[-1]))
        return np.array(cuts[::-1])

    def centroids(self, count: int) -> Array:
        """The sorted float64 centroids of the best `count` clusters (capped at `most`)."""
        bins, cuts = self.bins, self.cuts(count)
        first = bins.mean[cuts[:-1]]
        offset = bins.mean - np.repeat(first, np.diff(cuts))
        weight = np.add.reduceat(bins.weight, cuts[:-1])
        centroids: Array = first + np.add.reduceat(bins.weight * offset, cuts[:-1]) / weight
        if self._pinned is not None:
            centroids[np.searchsorted(cuts, self._pinned, "right") - 1] = 0
        return centroids

    def inertia(self, count: int) -> float:
        """The sum of squared errors of the best `count` clusters."""
        return self.bins.error(self.centroids(count))


def nearest_level(values: Array, levels: Array) -> Array:
    """For each float32 value, the uint16 index of the nearest of up to 512 sorted levels."""
    wide = levels.astype(np.float64)
    bounds = np.append((wide[1:] + wide[:-1]) / 2, np.inf)
    flat = np.ascontiguousarray(values, np.float32).reshape(-1).view()
    if flat.size < _PREFIXES // 4:
        return np.minimum(np.searchsorted(bounds, flat), levels.size - 1).astype(np.uint16)
    flat.flags.writeable = False  # one compiled signature serves mapped and owned arrays
    starts = np.minimum(np.searchsorted(bounds, _least_floats()), levels.size - 1)
    return _search(flat, flat.view(np.uint32), starts.astype(np.uint16), bounds)


@cache
def _least_floats() -> Array:
    """For each value of a float32's upper 16 bits, the least float that has it."""
    prefixes = np.arange(_PREFIXES, dtype=np.uint32)
    least = (prefixes << 16 | (prefixes >> 15) * 0xFFFF).view(np.float32)
    return np.where(np.isnan(least), np.float32(-np.inf), least).astype(np.float64)


def silhouette(ordered: Array, edges: Array) -> float:
    """The exact mean silhouette of sorted float32 values, cut into two or more runs at `edges`."""
    return _silhouette_sum(ordered, edges, _moments(ordered, edges)[0]) / ordered.size


def _choose_edges(ordered: Array, most: int, isolate: float | None) -> Array:
    """Halve the bins of largest count × width² until there are `most`, or each holds one value."""
    edges = np.array([0, ordered.size])
    if isolate is not None:
        value = np.float32(isolate)
        run = [np.searchsorted(ordered, value, "left"), np.searchsorted(ordered, value, "right")]
        edges = np.union1d(edges, run)
    if ordered.size <= most:
        return np.union1d(edges, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)
    while edges.size <= most:
        low, high = ordered[edges[:-1]], ordered[edges[1:] - 1]
        width = high.astype(np.float64) - low
        cost = np.diff(edges) * width**2
        chosen = np.flatnonzero(cost > cost.max() / 8)
        if chosen.size == 0:
            break
        room = most + 1 - edges.size
        if chosen.size > room:
            chosen = chosen[np.argsort(-cost[chosen], kind="stable")[:room]]
        middle = (low[chosen] + width[chosen] / 2).astype(np.float32)
        middle = np.where(middle < high[chosen], middle, low[chosen])
        edges = np.sort(np.concatenate([edges, np.searchsorted(ordered, middle, "right")]))
    return edges


@vector_kernel
def _moments(ordered: Array, edges: Array) -> tuple[Array, Array]:
    mean, spread = np.empty(edges.size - 1), np.empty(edges.size - 1)
    for at in range(edges.size - 1):
        run = ordered[edges[at] : edges[at + 1]]
        base = np.float64(run[0])
        total = squares = 0.0
        for i in range(run.size):
            offset = run[i] - base
            total += offset
            squares += offset * offset
        mean[at] = base + total / run.size
        spread[at] = max(squares - total * total / run.size, 0.0)
    return mean, spread


@vector_kernel
def _solve(sums: Array, cost: Array, starts: Array, first: int, last: int) -> None:
    """Advance `cost` (the best error of each prefix of bins) through the layers `first` to `last`.

    The best start of the last cluster never moves left as the prefix or the count grows. So ends
    are visited at halving strides, each searching only between its solved neighbours' starts.
    """
    size = cost.size - 1
    weight, total, squares = sums[0], sums[1], sums[2]
    before = np.empty(size + 1)
    top = 1
    while top * 2 <= size:
        top *= 2
    for layer in range(first, last + 1):
        for i in range(size + 1):
            before[i] = cost[i] - squares[i]
        row, above = starts[layer], starts[layer - 1]
        stride = top
        while stride:
            for end in range(stride, size + 1, 2 * stride):
                if end < layer:
                    continue
                high = min(row[end + stride], end - 1) if end + stride <= size else end - 1
                low = max(layer - 1, row[end - stride], min(above[end], high))
                best, where = np.inf, low
                for start in range(low, max(low, high) + 1):
                    at = np.uint64(start)
                    part = total[end] - total[at]
                    trial = before[at] - part * part / (weight[end] - weight[at])
                    if trial < best:
                        best, where = trial, start
                cost[end] = best + squares[end]
                row[end] = where
            stride //= 2


@kernel
def _search(values: Array, patterns: Array, starts: Array, bounds: Array) -> Array:
    # A value's upper bits nearly always give its level; a binary search is many times slower.
    found = np.empty(values.size, np.uint16)
    for i in range(values.size):
        at = np.uint64(starts[patterns[i] >> 16])
        while values[i] > bounds[at]:
            at += np.uint64(1)
        found[i] = at
    return found


@kernel
def _silhouette_sum(ordered: Array, edges: Array, means: Array) -> float:
    # Another cluster lies wholly on one side, so the mean distance to it is that to its mean.
    total = 0.0
    for at in range(means.size):
        run = ordered[edges[at] : edges[at + 1]]
        if run.size == 1:
            continue
        below = means[at - 1] if at else -np.inf
        above = means[at + 1] if at + 1 < means.size else np.inf
        passed = 0.0
        for i in range(run.size):
            offset = run[i] - means[at]
            within = (offset * (2 * i - run.size) - 2 * passed) / (run.size - 1)
            other = min(run[i] - below, above - run[i])
            total += (other - within) / max(within, other)
            passed += offset
    return total
