"""A mean over elements, with an interval that takes each sample as one observation."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.metrics.merging import Mergeable
from qanalyze.metrics.task import Interval, Z, effective_count, share_interval


@dataclass(eq=False)
class RunningMean(Mergeable):
    """Sums of each sample's total t and count c: of 1, c, t, c², ct and t². Two of them merge."""

    sums: Array = field(default_factory=lambda: np.zeros(6))

    @classmethod
    def of(cls, totals: Array, counts: Array) -> Self:
        """The sums of these samples."""
        mean = cls()
        mean.add(totals, counts)
        return mean

    def add(self, totals: Array, counts: Array) -> None:
        """Add samples."""
        t, c = (np.asarray(part, np.float64)[np.asarray(counts) > 0] for part in (totals, counts))
        self.sums += [c.size, c.sum(), t.sum(), c @ c, c @ t, t @ t]

    @property
    def mean(self) -> float | None:
        """None without elements."""
        return float(self.sums[2] / self.sums[1]) if self.sums[1] else None

    def interval(self, z: float = Z) -> Interval | None:
        """The mean, less and plus `z` standard errors. None with one sample."""
        mean, variance = self.mean, self._variance()
        if mean is None or self.sums[0] < 2 or not math.isfinite(variance):
            return None
        return mean - z * math.sqrt(variance), mean + z * math.sqrt(variance)

    def share_interval(self, z: float = Z) -> Interval:
        """Wilson's, for as many independent elements as would give the same variance."""
        share = self.mean or 0.0
        count = effective_count(share, self._variance(), *self.sums[:2].tolist())
        return share_interval(share * count, count, z)

    def _variance(self) -> float:
        samples, elements, _, cc, ct, tt = self.sums.tolist()
        if samples < 2:
            return 0.0
        mean = self.mean or 0.0
        spread = tt - 2 * mean * ct + mean * mean * cc
        return float(max(spread, 0) / elements**2 * samples / (samples - 1))
