"""The result of `compare` on a folder: every quantized variant that it holds."""

from dataclasses import dataclass
from typing import Self

from qanalyze.results.base import Result
from qanalyze.results.verdict import Grade, Verdict


@dataclass(frozen=True, kw_only=True)
class VariantRow:
    """One variant beside the float model."""

    name: str
    """Its file inside the folder."""
    grade: Grade
    bytes: int
    size_ratio: float | None
    speedup: float | None
    qsnr: float | None
    verdict: Verdict
    """A variant that does not load or run is broken, and the verdict's `reason` says why."""

    @classmethod
    def of(cls, name: str, size: int, verdict: Verdict) -> Self:
        """The row that repeats a verdict's main figures."""
        return cls(
            name=name,
            grade=verdict.grade,
            bytes=size,
            size_ratio=verdict.size_ratio,
            speedup=verdict.speedup,
            qsnr=verdict.qsnr,
            verdict=verdict,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class VariantsResult(Result):
    """The variants of one float model, the smallest first."""

    kind: str = "variants"
    samples: int
    bytes_before: int
    variants: list[VariantRow]
    target_met: bool | None = None
    """With `fail_below`: whether every variant passes that gate."""
    _table = "variants"
