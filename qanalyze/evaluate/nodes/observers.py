"""The observers that give a node its figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.resuming import NodeSession
from qanalyze.matching.candidate import TensorQuantizer
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sentinels import Sentinels
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.losses import Losses
from qanalyze.quant.qparams import QuantParams


@dataclass(frozen=True, eq=False)
class ErrorObserver(Observer[ErrorSums]):
    """The error of a candidate's value against a float one."""

    tensor: str
    """The name of the reference tensor, which gives the layout and the padding."""
    expected: Key
    found: Key
    sentinels: Sentinels
    qparams: QuantParams | None
    """If given, the float value is first rounded with this scale and zero point."""
    read: tuple[Array | None, Array | None] | None = None
    """If given, both values are first clipped to these limits."""

    @property
    def keys(self) -> Sequence[Key]:
        return (REFERENCE, self.tensor), self.expected, self.found

    def start(self) -> ErrorSums:
        return ErrorSums()

    def add(self, sums: ErrorSums, values: Sequence[Any], frame: Frame) -> None:
        _, x, y = values
        x = x if self.qparams is None else self.qparams.round_trip(x)
        if self.read is not None and x.shape == y.shape:
            x, y = (np.clip(each, *self.read).astype(each.dtype, copy=False) for each in (x, y))
        sums.add(x, y, frame.region(self.tensor, x.shape), self.sentinels)


@dataclass(frozen=True, eq=False)
class QuantizerObserver(Observer[Losses]):
    """What a quantizer would do to the reference's values."""

    quantizer: TensorQuantizer
    sentinels: Sentinels

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self.quantizer.tensor)]

    def start(self) -> Losses:
        return Losses()

    def add(self, sums: Losses, values: Sequence[Any], frame: Frame) -> None:
        region = frame.region(self.quantizer.tensor, values[0].shape)
        sums.add(self.quantizer.values(values[0]), region, self.quantizer.qparams, self.sentinels)


@dataclass(frozen=True, eq=False)
class InnerErrorObserver(Observer[ErrorSums]):
    """The local error of a node inside a subgraph, which it runs on the reference's values."""

    error: ErrorObserver
    session: NodeSession
    sources: Mapping[str, str]
    """For each input of the session, the reference tensor."""

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, name) for name in (*self.sources.values(), self.error.tensor)]

    def start(self) -> ErrorSums:
        return ErrorSums()

    def add(self, sums: ErrorSums, values: Sequence[Any], frame: Frame) -> None:
        *inputs, expected = values
        found = self.session.run(dict(zip(self.sources, inputs, strict=True)))
        self.error.add(sums, (expected, expected, found[self.error.tensor]), frame)
