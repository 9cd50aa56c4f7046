"""Running sums of what varies in a tensor, for each of its parts."""

import math
from dataclasses import dataclass, field

import numpy as np

from qanalyze.metrics.figures import Array, qsnr_each, qsnr_of
from qanalyze.metrics.merging import Mergeable

VARYING, WHOLE, NOISE = range(3)
"""The energies in order: of the signal less its mean, of the whole signal, and of the error."""
_CONSTANT = 1e-12
"""A part that varies by under this share of its energy differs only by float32's rounding."""


def varies(energies: Array) -> Array:
    """Whether each row of energies is that of a part that differs between samples."""
    return np.asarray(energies[..., VARYING] > _CONSTANT * energies[..., WHOLE])


def signals(energies: Array) -> Array:
    """For each row, the energy of what varies; or, where nothing does, of the whole signal."""
    return np.where(varies(energies), energies[..., VARYING], energies[..., WHOLE])


@dataclass(eq=False)
class PartSums(Mergeable):
    """It reads as the `ErrorSums` of the worst part. Two of them merge."""

    energies: Array = field(default_factory=lambda: np.zeros((1, 3)))
    """[parts, 3]."""
    problem: str | None = None

    def add(self, energies: Array) -> None:
        """Add some samples' energies."""
        self.energies = self.energies + energies

    @property
    def worst(self) -> int:
        """The part with the least QSNR."""
        return int(np.argmin(qsnr_each(signals(self.energies), self.energies[:, NOISE])))

    @property
    def signal(self) -> float:
        return float(signals(self.energies)[self.worst])

    @property
    def noise(self) -> float:
        noise = float(self.energies[self.worst, NOISE])
        return noise if math.isfinite(noise) else math.inf

    @property
    def qsnr(self) -> float | None:
        """None if the tensors could not be compared."""
        return None if self.problem else qsnr_of(self.signal, self.noise)
