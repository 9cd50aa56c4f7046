"""A signed streaming histogram whose range grows with the data."""

import copy
import math
from typing import Self

import numpy as np

from qanalyze.jit import kernel
from qanalyze.metrics.figures import Array

BINS = 8192
"""The usual number of bins. The data and zero always span between half of them and all of them."""
_BLOCK = 1024


@kernel
def _count(values: Array, inverse_width: float, start: int, counts: Array) -> int:
    """Add to `counts`, and give the number of zeros.

    The bins of a block are worked out first, in a loop that vectorises. Zeros go to several spare
    bins in turn, as adding to one bin again and again would stall the processor.
    """
    size = counts.size
    bins, block = np.zeros(size + 8, np.int64), np.empty(_BLOCK, np.uint32)
    for first in range(0, values.size, _BLOCK):
        part = values[first : first + _BLOCK]
        for i in range(part.size):
            place = np.int32(np.floor(part[i] * inverse_width)) - start
            block[i] = place if part[i] != 0 else size + (i & 7)
        for i in range(part.size):
            bins[block[i]] += 1
    counts += bins[:size]
    return int(bins[size:].sum())


def finite_range(values: Array) -> tuple[Array, float, float]:
    """The finite ones of `values`, their minimum and their maximum (inf and −inf if none)."""
    low, high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
    if values.size and not (math.isfinite(low) and math.isfinite(high)):
        return finite_range(values[np.isfinite(values)])
    return values, low, high


class Histogram:
    """Counts of finite values. Exact zeros are counted apart from the bins.

    Bin i holds [i·w, (i + 1)·w) for a power of two w, so widening joins whole bins, and the
    counts do not depend on the order in which batches arrive or histograms merge.
    """

    def __init__(self, bins: int = BINS) -> None:
        """`bins` is a power of two. Only histograms with as many bins can merge."""
        self.min = math.inf
        self.max = -math.inf
        self.zeros = 0
        self._exponent = -1000
        self._start = 0
        self._size = bins
        self._counts = np.zeros(bins, np.int64)

    @property
    def total(self) -> int:
        """The number of values added, zeros included."""
        return int(self._counts.sum()) + self.zeros

    @property
    def width(self) -> float:
        """The width of a bin."""
        return math.ldexp(1, self._exponent)

    def add(self, values: Array) -> None:
        """Count the finite ones of `values`."""
        wide = values.dtype not in (np.float32, np.float16)
        flat, low, high = finite_range(np.ravel(values).astype("f8" if wide else "f4", copy=False))
        if flat.size:
            self._cover(low, high)
            flat = flat.view()
            flat.flags.writeable = False
            self.zeros += _count(flat, 1 / self.width, self._start, self._counts)

    def merge(self, other: Self) -> None:
        """Add the counts of another histogram."""
        if other.total:
            self._cover(other.min, other.max)
            self._counts += other._rebinned(self._exponent, self._start)
            self.zeros += other.zeros

    def clipped(self, low: float | None, high: float | None) -> Self:
        """That of the same values, each brought within these limits, which have zero between."""
        edges, counts = self.bins()
        clipped = copy.deepcopy(self)
        clipped.min, clipped.max = np.clip([self.min, self.max], low, high).tolist()
        inside = np.clip(edges[:-1], clipped.min, clipped.max)
        places = np.floor(inside / self.width).astype(np.intp) - self._start
        clipped._counts = np.bincount(places, counts, self._size).astype(np.int64)
        return clipped

    def bins(self) -> tuple[Array, Array]:
        """The edges and counts of the bins from the minimum to the maximum, without the zeros."""
        if not self.total:
            return np.zeros(1), np.zeros(0, np.int64)
        first, last = (math.floor(value / self.width) for value in (self.min, self.max))
        edges = np.arange(first, last + 2) * self.width
        return edges, self._counts[first - self._start : last - self._start + 1]

    def quantile(self, share: float) -> float:
        """The value below which `share` of all values lie, to within a bin."""
        edges, counts = self.bins()
        below = np.concatenate([[0], np.cumsum(counts)])
        rank = share * self.total
        negative = int(counts[edges[:-1] < 0].sum())
        if self.zeros and negative <= rank <= negative + self.zeros:
            return 0.0
        rank -= self.zeros if rank > negative else 0
        return float(np.clip(np.interp(rank, below, edges), self.min, self.max))

    def _cover(self, low: float, high: float) -> None:
        self.min, self.max = min(self.min, low), max(self.max, high)
        low, high = min(self.min, 0.0), max(self.max, 0.0)
        exponent = self._exponent
        if low or high:
            exponent = max(exponent, math.frexp(max(-low, high))[1] - self._size.bit_length())
        while _bin(high, exponent) - _bin(low, exponent) >= self._size:
            exponent += 1
        start = _bin(low, exponent)
        if (exponent, start) != (self._exponent, self._start):
            self._counts = self._rebinned(exponent, start)
            self._exponent, self._start = exponent, start

    def _rebinned(self, exponent: int, start: int) -> Array:
        used = np.flatnonzero(self._counts)
        counts = np.zeros(self._size, np.int64)
        moved = (used + self._start) >> min(exponent - self._exponent, 62)
        np.add.at(counts, moved - start, self._counts[used])
        return counts


def _bin(value: float, exponent: int) -> int:
    return math.floor(math.ldexp(value, -exponent))
