"""The observers that keep the sums of one node, or of one quantizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.graph.weights import sentinel_floor
from qanalyze.matching.candidate import TensorQuantizer
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.grid import Grid
from qanalyze.quant.losses import Losses


@dataclass(frozen=True, eq=False)
class ErrorObserver(Observer[ErrorSums]):
    """The error of a candidate's value against a float one."""

    tensor: str
    """The reference tensor, which tells the layout."""
    expected: Key
    found: Key
    may_be_mask: bool
    grid: Grid | None
    """The float value is first rounded to this."""

    @property
    def keys(self) -> Sequence[Key]:
        return (REFERENCE, self.tensor), self.expected, self.found

    def start(self) -> ErrorSums:
        return ErrorSums()

    def add(self, sums: ErrorSums, values: Sequence[Any], frame: Frame) -> None:
        _, x, y = values
        x = x if self.grid is None else self.grid.round_trip(x)
        sums.add(x, y, frame.region(self.tensor, x.shape), sentinel_floor(self.may_be_mask))


@dataclass(frozen=True, eq=False)
class QuantizerObserver(Observer[Losses]):
    """What a quantizer would do to the reference's values."""

    quantizer: TensorQuantizer
    may_be_mask: bool

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self.quantizer.tensor)]

    def start(self) -> Losses:
        return Losses()

    def add(self, sums: Losses, values: Sequence[Any], frame: Frame) -> None:
        region = frame.region(self.quantizer.tensor, values[0].shape)
        sums.add(values[0], region, self.quantizer.grid, may_be_mask=self.may_be_mask)
