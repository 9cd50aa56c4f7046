"""What a codec can be told, and what it remembers between the steps of a stream."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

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
class Memory:
    """One tensor's state in a stream. A lone `encode` starts from a fresh one."""

    steps: int = 0
    stages: int | None = None
    achieved: tuple[float, ...] = ()
    """Kept over asked, for each step since the stage count was last reviewed."""
    basis: Array | None = None
    """The power iteration's last Q."""


@dataclass(frozen=True)
class Rule:
    """How one option is read from text."""

    wanted: str
    convert: Callable[[str], Any]
    holds: Callable[[Any], bool]


def whole(least: int, most: int) -> Rule:
    return Rule(f"a whole number from {least} to {most}", int, lambda n: least <= n <= most)


RATIO = Rule("a share above 0 and at most 1, such as 0.01", float, lambda r: 0 < r <= 1)
STAGE_RATIO = Rule("a share above 0 and at most 0.9, such as 0.25", float, lambda r: 0 < r <= 0.9)
DECIBELS = Rule("a figure in dB, such as 30", float, math.isfinite)
FIT = Rule(f"one of {', '.join(FITS)}", str, FITS.__contains__)
STAGES = Rule(
    "a whole number from 1 to 64, or auto",
    lambda text: None if text == "auto" else int(text),
    lambda n: n is None or 1 <= n <= 64,
)
