"""The result of `diff`."""

from dataclasses import dataclass
from typing import Literal

from qanalyze.results.base import Result
from qanalyze.results.figures import Figures, SliceFigures


@dataclass(frozen=True, kw_only=True)
class DiffRow(Figures):
    """One name. A is the reference; samples lie along axis 0."""

    name: str
    name_b: str | None = None
    """Its name in B, where that is spelt differently."""
    only_in: Literal["a", "b"] | None = None
    shape_a: list[int] | None = None
    shape_b: list[int] | None = None
    dtype_a: str | None = None
    dtype_b: str | None = None
    slices: list[SliceFigures] | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class DiffResult(Result):
    """Every name of both sets, in A's order."""

    kind: str = "diff"
    tensors: list[DiffRow]
    target_met: bool | None = None
    """Whether every tensor was compared, and reached `fail_below`."""
    _table = "tensors"
