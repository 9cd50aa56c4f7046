"""Keeping one tensor's batches, with the sums that describe them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.calibration.distribution import DistributionSums
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.metrics.region import Region
from qanalyze.metrics.sentinels import Sentinels
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.losses import CLIPPED, COUNT, Losses
from qanalyze.quant.qparams import QuantParams
from qanalyze.results.inspect import InspectedTensor

_POINTS = 1200  # pairs of a float and a quantized value that are kept for the scatter plot
_SPACED = 500  # of those, the number that are spread evenly over the range
_WORST = 20  # and the number with the largest errors; the rest are random


@dataclass(eq=False)
class TensorRecorder:
    """Records one tensor in the float model, and the same tensor at the quantized node."""

    value: ir.Value
    side: str
    qparams: QuantParams | None
    """The scale and zero point with which the node quantizes it."""
    sentinels: Sentinels
    divisor: Array | None = None
    """What the tensor is divided by before it is quantized."""
    size: int = 0
    _batches: list[tuple[Array, Array]] = field(default_factory=list)
    _points: list[Array] = field(default_factory=list)
    _sums: ErrorSums = field(default_factory=ErrorSums)
    _losses: Losses = field(default_factory=Losses)

    def __post_init__(self) -> None:
        self._distribution = DistributionSums(self.sentinels)

    def add(self, x: Array, y: Array, region: Region) -> None:
        """Take one batch. An input is rounded here, as the node's quantizer would round it."""
        divisor = x.dtype.type(1) if self.divisor is None else self.divisor
        if self.qparams is not None and self.side == "input":
            y = _qparams_for(self.qparams, y / divisor).round_trip(y / divisor) * divisor
        self._batches.append((np.array(x), np.array(y)))
        self.size += x.nbytes + y.nbytes
        self._sums.add(x, y, region, self.sentinels)
        if not x.size:
            return
        self._distribution.add(x, region)
        if self.qparams is not None:
            self._losses.add(x / divisor, region, self.qparams, self.sentinels)
        if x.shape == y.shape:
            self._points.append(_thinned(region.select(x), region.select(y), self.sentinels))

    def arrays(self) -> tuple[Any, Any]:
        """The float and the quantized batches."""
        return _joined([x for x, _ in self._batches]), _joined([y for _, y in self._batches])

    def row(self) -> InspectedTensor:
        """The figures so far."""
        figures = self._distribution.figures()
        if self.qparams is not None and not self.qparams.format.dynamic:
            count, clipped = self._losses.sums[[COUNT, CLIPPED]].tolist()
            low, high = self.qparams.bounds
            widest = 1.0 if self.divisor is None else float(self.divisor.max())
            figures |= {"quant_min": low * widest, "quant_max": high * widest}
            figures["clipped"] = clipped / (count or 1)
        maker = self.value.producer()
        floats, quantized = np.concatenate([np.zeros((2, 0)), *self._points], axis=1)
        points = _thinned(floats, quantized, self.sentinels)
        return InspectedTensor(
            name=name_of(self.value),
            role="input" if maker is None else "activation",
            node=None if maker is None else maker.name,
            op=None if maker is None else maker.op_type,
            shape=list(self._batches[0][0].shape),
            side=self.side,
            quantized=self.qparams is not None,
            format=None if self.qparams is None else self.qparams.format.label,
            points=[
                (x, y) for x, y in sorted(points.T.tolist())
            ],  # sorted, so that their order does not give away a sample
            **vars(self._sums.figures()) | figures,
        )


def _qparams_for(qparams: QuantParams, values: Array) -> QuantParams:
    """The scale and zero point for these values. A dynamic quantizer takes them from the batch."""
    if not qparams.format.dynamic:
        return qparams
    finite = values[np.isfinite(values)]
    return QuantParams.fit(qparams.format, finite.min(initial=0), finite.max(initial=0))


def _thinned(x: Array, y: Array, sentinels: Sentinels) -> Array:
    """Pick at most `_POINTS` finite pairs as [2, n]: evenly spaced, random, and the worst."""
    if x.size and not (
        x.min() > sentinels.floor and np.isfinite([x.max(), y.min(), y.max()]).all()
    ):
        kept = np.isfinite(x) & np.isfinite(y) & ~sentinels.shared(x, y)[0]
        x, y = x[kept], y[kept]
    if x.size > _POINTS:
        wide = x.astype(np.float64)
        spaced = _spaced(wide)
        worst = np.argpartition(-np.abs(wide - y), _WORST)[:_WORST]
        drawn = np.random.default_rng(0).choice(x.size, _POINTS - _SPACED - _WORST, replace=False)
        chosen = np.unique(np.concatenate([spaced, worst, drawn]))
        x, y = x[chosen], y[chosen]
    return np.array([x, y], np.float64)


def _spaced(values: Array) -> Array:
    """The position of the least value in each of `_SPACED` even steps over their range."""
    density = (_SPACED - 1) / (np.ptp(values) or 1.0)
    steps, least = ((values - values.min()) * density + 1e-9).astype(int), np.full(_SPACED, np.inf)
    np.minimum.at(least, steps, values)
    places = np.flatnonzero(values == least[steps])
    return places[np.unique(steps[places], return_index=True)[1]]


def _joined(batches: list[Array]) -> Any:
    if len({(batch.ndim, *batch.shape[1:]) for batch in batches}) > 1:
        return batches
    return np.concatenate(batches) if batches[0].ndim else np.array(batches)
