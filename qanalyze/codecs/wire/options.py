"""The options of the codecs, and the state that they keep between the steps of a stream."""

import math
from dataclasses import dataclass
from decimal import Decimal

from qanalyze.metrics.figures import Array

FITS = ("gaussian", "exponential", "pareto", "gamma")


@dataclass(frozen=True)
class Options:
    """The options of all codecs, with their defaults. Each codec reads only its own."""

    bits: int = 8
    min_qsnr: float | None = None
    ratio: float = 0.01
    seed: int = 0
    fit: str = "exponential"
    stages: int | None = None
    """None stands for `auto`."""
    stage_ratio: float | None = None
    rank: int = 4
    precision: int = 3
    quality: int = 75

    def kept(self, count: int) -> int:
        """k for `count` elements. The ratio counts as written: 0.29 of 100 is 29."""
        return max(math.floor(Decimal(repr(self.ratio)) * count), 1)


@dataclass
class CodecState:
    """One tensor's state in a stream. A lone `encode` starts from a fresh one."""

    steps: int = 0
    stages: int | None = None
    achieved: tuple[float, ...] = ()
    """Kept over asked, for each step since the stage count was last reviewed."""
    basis: Array | None = None
    """The power iteration's last Q."""
