"""Watching the float model on calibration data, to learn its activations' ranges."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from qanalyze.data import Dataset
from qanalyze.execute.frame import Frame
from qanalyze.execute.program import Reference
from qanalyze.execute.walk import REFERENCE, Walk
from qanalyze.graph.weights import SENTINEL
from qanalyze.metrics.histogram import Histogram, finite_range
from qanalyze.quant.calibrators import choose_range
from qanalyze.quant.formats import Format
from qanalyze.quant.recipe import Range


@dataclass
class Seen:
    """The finite values of one tensor, padding apart."""

    histogram: Histogram | None
    low: float = math.inf
    high: float = -math.inf
    has_sentinels: bool = False
    """Whether any value, padding too, was as low as a mask's."""

    def range(self, format: Format, calibrator: str, percentile: float) -> Range:
        """The range that a calibrator chooses. All but minmax need the histogram."""
        whole = min(self.low, 0.0), max(self.high, 0.0)
        if calibrator == "minmax" or self.histogram is None:
            return Range(*whole)
        chosen = choose_range(self.histogram, format, calibrator, percentile)
        return Range(*whole) if chosen == whole else Range(*chosen, format.bits, whole)


class _Watcher:
    def __init__(self, tensors: Sequence[str], histograms: bool) -> None:
        self.taps = [((REFERENCE, name),) for name in tensors]
        self.seen = [Seen(Histogram() if histograms else None) for _ in tensors]
        self._arguments = tensors, histograms

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        array, seen = values[0], self.seen[tap]
        real = frame.region(self.taps[tap][0][1], array.shape).select(array)
        finite, low, high = finite_range(real)
        seen.low, seen.high = min(seen.low, low), max(seen.high, high)
        least = low if finite.size == array.size else float(array.min())
        seen.has_sentinels |= least <= SENTINEL
        if seen.histogram is not None:
            seen.histogram.add(finite)

    def fork(self) -> Self:
        return type(self)(*self._arguments)

    def merge(self, other: Self) -> None:
        for own, its in zip(self.seen, other.seen, strict=True):
            own.low, own.high = min(own.low, its.low), max(own.high, its.high)
            own.has_sentinels |= its.has_sentinels
            if own.histogram is not None and its.histogram is not None:
                own.histogram.merge(its.histogram)


def watch(
    reference: Reference,
    tensors: Iterable[str],
    data: Dataset,
    mask: str | None,
    *,
    histograms: bool,
) -> dict[str, Seen]:
    """One pass over `data`."""
    names = list(dict.fromkeys(tensors))
    watcher = _Watcher(names, histograms)
    if names:
        Walk(reference, [watcher], mask=mask).run(data, "Calibrating")
    return dict(zip(names, watcher.seen, strict=True))
