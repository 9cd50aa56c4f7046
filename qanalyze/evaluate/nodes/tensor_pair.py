"""The figures of `diff` for one pair of tensors, which arrive in blocks of samples."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.metrics.region import Region
from qanalyze.metrics.sentinels import NO_SENTINELS, Sentinels
from qanalyze.metrics.slices import SliceSums
from qanalyze.metrics.sums import ErrorSums

_ORDINARY = 1000.0
"""In a sum with a mask, the other values are within this of zero."""
_NEAR = 200.0
_SENTINELS = (-1e4, float(np.finfo(np.float16).min))
_HUGE_SENTINEL = -1e8


class TensorPair:
    """Running sums for a whole tensor, and for its slices along one axis."""

    def __init__(self, shape: tuple[int, ...], axis: int | None) -> None:
        """There are no slices if `shape` lacks that axis."""
        rank = len(shape)
        has_axis = axis is not None and -rank <= axis < rank and all(shape)
        self._shape, self._axis = shape, axis % rank if axis is not None and has_axis else None
        self._sums = ErrorSums(per_channel=False)
        self._slices = None if self._axis is None else SliceSums(self._axis, shape[self._axis])

    def add(self, x: Array, y: Array, sentinels: Sentinels) -> None:
        """Add the reference's values `x` and the other side's `y`, with samples along axis 0."""
        if x.size == 0:
            return
        samples = len(x) if x.ndim > 1 else 1
        self._sums.add(x, y, _by_sample(samples, x.size // samples), sentinels)
        if self._slices is not None:
            self._slices.add(x, y, sentinels)

    def add_run(self, x: Array, y: Array) -> None:
        """Add one run of a model. Slices are given up if their number changes between runs."""
        if self._axis is not None and (self._axis == 0 or x.shape[1:] != self._shape[1:]):
            self._slices = None
        self.add(np.ascontiguousarray(x), np.ascontiguousarray(y), sentinels_in([x]))

    def fields(self) -> dict[str, Any]:
        """The figures, as fields of a `DiffRow`."""
        known = dict(vars(self._sums.figures()))
        if self._slices is not None:
            each = self._slices.figures()
            known |= {
                "slices": each,
                "chan_axis": self._axis,
                "chan_qsnr": [one.qsnr for one in each],
                "chan_err": [one.mean_err for one in each],
                "chan_rms": [one.rms for one in each],
            }
        return known


@lru_cache(maxsize=16)
def _by_sample(samples: int, size: int) -> Region:
    owner = np.arange(samples, dtype=np.int32)
    everything = np.broadcast_to(True, (samples, size))
    return Region((samples, 1, size), None, owner, np.ones((samples, 1), bool), everything)


def sentinels_in(blocks: Iterable[Array]) -> Sentinels:
    """Without the graph, a sum with a mask is told by its values: ordinary ones and sentinels."""
    found = False
    for block in blocks:
        if block.dtype.kind != "f":
            return NO_SENTINELS
        far = block[np.abs(block) > _ORDINARY].astype(np.float64)
        far = far[np.isfinite(far)]
        usual = [np.abs(far - sentinel) <= _NEAR for sentinel in _SENTINELS]
        if not np.logical_or.reduce([far <= _HUGE_SENTINEL, *usual]).all():
            return NO_SENTINELS
        found |= far.size > 0
    return Sentinels() if found else NO_SENTINELS
