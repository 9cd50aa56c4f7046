"""The result of `dump`."""

from dataclasses import dataclass
from typing import Literal

from qanalyze.results.base import Result, Skipped

BatchJoining = Literal["samples", "stacked", "apart", "once"]
"""How batches were joined: along axis 0, along a new one, not at all, or there was one value."""


@dataclass(frozen=True, kw_only=True)
class Member:
    """One array of the archive."""

    name: str
    dtype: str
    shape: list[int]
    bytes: int
    joined: BatchJoining


@dataclass(frozen=True, kw_only=True, repr=False)
class DumpResult(Result):
    """What was written."""

    kind: str = "dump"
    path: str
    samples: int
    bytes: int
    tensors: list[Member]
    skipped: list[Skipped]
    _table = "tensors"
