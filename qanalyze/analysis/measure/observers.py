"""The observers that keep the sums of nodes and quantizers."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, Self

from qanalyze.analysis.measure.candidate import Quantizer
from qanalyze.execute.frame import Frame
from qanalyze.execute.walk import REFERENCE, Key
from qanalyze.graph.weights import SENTINEL
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.grid import Grid
from qanalyze.quant.losses import Losses


class PairObserver:
    """The error of candidate values against reference tensors."""

    def __init__(
        self, taps: Sequence[Sequence[Key]], grids: Sequence[Grid | None], masks: Collection[str]
    ) -> None:
        """A tap is a tensor of the reference, which tells the layout, then x and y.

        x is first rounded to its grid, if it has one.
        """
        self.taps = taps
        self.sums = [ErrorSums() for _ in taps]
        self._grids, self._masks = grids, masks

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        """Take one pair."""
        _, x, y = values
        name, grid = self.taps[tap][0][1], self._grids[tap]
        floor = SENTINEL if name in self._masks else -math.inf
        x = x if grid is None else grid.round_trip(x)
        self.sums[tap].add(x, y, frame.region(name, x.shape), floor)

    def fork(self) -> Self:
        """An empty twin."""
        return type(self)(self.taps, self._grids, self._masks)

    def merge(self, other: Self) -> None:
        """Add what a twin has seen."""
        for own, its in zip(self.sums, other.sums, strict=True):
            own.merge(its)


class QuantizerObserver:
    """What each quantizer would do to the reference's values."""

    def __init__(self, quantizers: Sequence[Quantizer], masks: Collection[str]) -> None:
        self.taps = [((REFERENCE, quantizer.tensor),) for quantizer in quantizers]
        self.sums = [Losses() for _ in quantizers]
        self._quantizers, self._masks = quantizers, masks

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        """Take one tensor."""
        own = self._quantizers[tap]
        region = frame.region(own.tensor, values[0].shape)
        self.sums[tap].add(values[0], region, own.grid, may_be_mask=own.tensor in self._masks)

    def fork(self) -> Self:
        """An empty twin."""
        return type(self)(self._quantizers, self._masks)

    def merge(self, other: Self) -> None:
        """Add what a twin has seen."""
        for own, its in zip(self.sums, other.sums, strict=True):
            own.merge(its)
