"""Changes that cost next to nothing at run time, and that helped when tried on single nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from qanalyze.analysis.tune.result import Change
from qanalyze.quant.recipe import Recipe

_LEAST_SAVING = 0.05
"""As a share of the noise that was there. Less may be chance."""


@dataclass(frozen=True)
class Proposal:
    """One change, and how to make it."""

    change: Change
    apply: Callable[[Recipe], Recipe]


def helps(before: float, after: float, negligible: float) -> bool:
    """Whether a fall in noise is worth a change."""
    return before - after > max(_LEAST_SAVING * before, negligible)
