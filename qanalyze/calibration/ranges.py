"""Statistics of a tensor's range: its extremes, those of each channel, and its histogram."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from qanalyze.calibration.calibration import Statistic
from qanalyze.execute.frame import Frame
from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import Histogram, finite_range
from qanalyze.metrics.region import Region, split_shape
from qanalyze.metrics.sentinels import SENTINEL
from qanalyze.recipes.recipe import Range

_SAMPLED_VALUES = 1 << 16  # a `ChannelSample` keeps about this many values in all
_LEAST_ROWS = 128  # but no fewer vectors than this, however many channels there are
_MOST_BATCHES = 128  # those vectors come from no more batches than this, which bounds the memory
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass
class RangeStats:
    """The least and the greatest finite value of a tensor, ignoring its padding."""

    low: float = math.inf
    high: float = -math.inf
    has_sentinels: bool = False
    """Whether any value, even in the padding, was as low as an attention mask's fill value."""

    def merge(self, other: Self) -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.has_sentinels |= other.has_sentinels

    @property
    def range(self) -> Range:
        """The range that clips nothing."""
        return Range(min(self.low, 0.0), max(self.high, 0.0))


class TensorRange(Statistic[RangeStats]):
    """The extremes of a tensor."""

    def start(self) -> RangeStats:
        return RangeStats()

    def update(self, sums: RangeStats, values: Sequence[Any], region: Region, frame: Frame) -> None:
        array = values[0]
        finite, low, high = finite_range(region.select(array))
        least = low if finite.size == array.size else float(array.min())
        sums.merge(RangeStats(low, high, least <= SENTINEL))


class TensorHistogram(Statistic[Histogram]):
    """The histogram of a tensor."""

    def start(self) -> Histogram:
        return Histogram()

    def update(self, sums: Histogram, values: Sequence[Any], region: Region, frame: Frame) -> None:
        sums.add(region.select(values[0]))


@dataclass
class Channels:
    """The extremes of each channel, and some vectors along the channel axis."""

    ends: Array | None = None
    parts: dict[int, Array] = field(default_factory=dict)
    """The vectors, keyed by the first sample of their batch so that they sort in data order."""

    def merge(self, other: Self) -> None:
        known = [ends for ends in (self.ends, other.ends) if ends is not None]
        self.ends = np.max(known, axis=0) if known else None
        self.parts |= other.parts
        # The fractions of the golden ratio's multiples are evenly spread. So the batches that stay
        # are too, and they do not depend on the order of merging.
        while len(self.parts) > _MOST_BATCHES:
            del self.parts[max(self.parts, key=lambda first: first * _GOLDEN_RATIO % 1)]

    @property
    def extremes(self) -> Array | None:
        """[2, channels]: each channel's negated minimum and its maximum, both at least zero.

        None if nothing was seen, or if something is not finite.
        """
        return self.ends if self.ends is not None and np.isfinite(self.ends).all() else None

    @property
    def rows(self) -> Array | None:
        """The sampled vectors as float32 [rows, channels], or None if there are none."""
        parts = [self.parts[first] for first in sorted(self.parts)]
        return np.concatenate(parts) if sum(map(len, parts)) else None


@dataclass(frozen=True)
class ChannelSample(Statistic[Channels]):
    """A tensor's `Channels`, with a few hundred vectors in all."""

    axis: int
    batches: int
    """The number of batches that give those vectors. More batches give more, up to a limit."""

    def start(self) -> Channels:
        return Channels()

    def update(self, sums: Channels, values: Sequence[Any], region: Region, frame: Frame) -> None:
        array, first = values[0], frame.batch.first
        if not array.size:
            return
        axis = self.axis
        if not region.is_whole:
            array, axis = region.rows(array, axis), -1
        split = array.reshape(split_shape(array.shape, axis % array.ndim))
        ends = [-split.min(axis=(0, 2), initial=0), split.max(axis=(0, 2), initial=0)]
        (outer, channels, inner), rng = split.shape, np.random.default_rng(first)
        in_all = max(_SAMPLED_VALUES // channels, _LEAST_ROWS)
        wanted = math.ceil(in_all / min(self.batches, _MOST_BATCHES))
        picked = rng.choice(outer * inner, min(wanted, outer * inner), replace=False)
        rows = split[picked // inner, :, picked % inner].astype(np.float32, copy=False)
        sums.merge(Channels(np.array(ends, np.float64), {first: rows}))


@dataclass
class Squares:
    """The sum of the squares in each channel."""

    total: Array | float = 0.0
    count: int = 0

    def merge(self, other: Self) -> None:
        self.total, self.count = self.total + other.total, self.count + other.count

    @property
    def mean(self) -> Array | None:
        """Each channel's mean square. None if nothing was seen, or if something is not finite."""
        is_sound = self.count and np.isfinite(self.total).all()
        return np.asarray(self.total / self.count) if is_sound else None


@dataclass(frozen=True)
class ChannelPower(Statistic[Squares]):
    """The mean square of each channel of a tensor, ignoring its padding."""

    axis: int

    def start(self) -> Squares:
        return Squares()

    def update(self, sums: Squares, values: Sequence[Any], region: Region, frame: Frame) -> None:
        if values[0].size:
            rows = region.rows(values[0], self.axis)
            sums.merge(Squares(np.square(rows, dtype=np.float64).sum(axis=0), len(rows)))


def ranges_after_dividing(
    known: Mapping[Statistic[Any], Any], divided: Mapping[str, tuple[str, Array]]
) -> dict[Statistic[Any], Any]:
    """Derive the ranges of tensors that are other tensors divided per channel, without a run.

    `divided` gives the source and the divisor of each.
    """
    samples = {(s.tensor, s.axis): s for s in known if isinstance(s, ChannelSample)}
    found: dict[Statistic[Any], Any] = {}
    for name, (source, divisor) in divided.items():
        sample = samples.get((source, -divisor.ndim))
        if sample is None or known[sample].extremes is None:
            continue
        scales = divisor.reshape(-1).astype(np.float32)
        low, high = (known[sample].extremes / scales).max(axis=1).astype(np.float32).tolist()
        found[TensorRange(name)] = RangeStats(-low, high)
    return found


@dataclass
class RunCount:
    """How often a tensor was computed."""

    count: int = 0

    def merge(self, other: Self) -> None:
        self.count += other.count


class Runs(Statistic[RunCount]):
    """Counts how often a tensor is computed, which shows whether the data reaches its branch."""

    def start(self) -> RunCount:
        return RunCount()

    def update(self, sums: RunCount, values: Sequence[Any], region: Region, frame: Frame) -> None:
        sums.count += 1
