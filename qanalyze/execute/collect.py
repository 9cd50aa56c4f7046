"""Fetching whole tensors, one batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from qanalyze.data import Batch
from qanalyze.execute.frame import Frame
from qanalyze.execute.program import Reference
from qanalyze.execute.walk import Key, Path, Walk


class _Collector:
    def __init__(self, keys: Sequence[Key]) -> None:
        self.taps = [(key,) for key in keys]
        self.values: dict[Key, Any] = {}
        self.frame: Frame | None = None

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        self.values[self.taps[tap][0]] = values[0]
        self.frame = frame

    def fork(self) -> Self:
        return self

    def merge(self, other: Self) -> None:
        """It runs serially, so there is never a twin."""


def collect(
    reference: Reference,
    keys: Sequence[Key],
    batches: Iterable[Batch],
    paths: Mapping[str, Path] | None = None,
    mask: str | None = None,
) -> Iterator[tuple[dict[Key, Any], Frame]]:
    """For each batch in order, the values of `keys` and the frame that knows their layouts."""
    collector = _Collector(keys)
    walk = Walk(reference, [collector], paths, mask)
    walk.rewind()
    for batch in batches:
        collector.values = {}
        walk.step(batch)
        yield collector.values, collector.frame or Frame(batch, mask)
