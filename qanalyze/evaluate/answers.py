"""Comparing one batch of logits, with each row's mean removed, or of outputs that are not float."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from qanalyze.execute.layout import usual_channel
from qanalyze.graph.deciding import Deciding
from qanalyze.metrics.figures import Array
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.region import Region, split_shape
from qanalyze.metrics.sentinels import Sentinels
from qanalyze.metrics.sums import ErrorSums

_ELEMENTS_AT_ONCE = 1 << 19


class ScorePair:
    """Both models' values of a deciding tensor. They must have the same shape, and not be empty."""

    def __init__(
        self, tensor: Deciding, x: Array, y: Array, region: Region, sentinels: Sentinels
    ) -> None:
        self._tensor, self._region, self._sentinels, self._pair = tensor, region, sentinels, (x, y)
        axis = usual_channel(x.shape) if tensor.axis is None else tensor.axis
        axis = (-1 if axis is None else axis) % max(x.ndim, 1)
        outer, classes, inner = split_shape(x.shape or (1,), axis)
        self._shape = (outer, classes * inner, 1) if tensor.flattens else (outer, classes, inner)

    def add_errors(self, sums: ErrorSums) -> None:
        """Add the error between the two to `sums`. Logits first have each row's mean subtracted."""
        if not (self._tensor.centred and self._shape[1] > 1):
            sums.add(self._pair[0], self._pair[1], self._region, self._sentinels)
            return
        # A language model's logits are too many to copy at once.
        rows, region = self._shape[0], self._region
        step = max(1, _ELEMENTS_AT_ONCE // math.prod(self._shape[1:]))
        if region.shape != self._shape or step >= rows:
            x, y = self._centred()
            sums.add(x, y, region, self._sentinels)
            return
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            x, y = (side.reshape(self._shape)[part] for side in self._pair)
            piece = replace(region, shape=x.shape, owner=region.owner[part])
            scores = replace(self._tensor, axis=1, flattens=False)
            ScorePair(scores, x, y, piece, self._sentinels).add_errors(sums)

    def _centred(self) -> list[Array]:
        keep, found = self._counted(), []
        for side in self._pair:
            rows = side.reshape(self._shape).astype(np.promote_types(side.dtype, np.float32))
            with np.errstate(invalid="ignore"):
                means = rows.mean(1, np.float64, keepdims=True) if keep.all() else np.array(np.nan)
            used: Array | bool = True
            if not np.isfinite(means).all():
                used = keep & np.isfinite(rows)
                totals = rows.sum(1, np.float64, keepdims=True, where=used)
                means = totals / np.maximum(np.sum(used, 1, keepdims=True), 1)
            found.append(np.subtract(rows, means, rows, where=used).reshape(side.shape))
        return found

    def _counted(self) -> Array:
        if self._region.is_whole and not self._sentinels:
            return np.broadcast_to(True, self._shape)
        keep = self._region.keep().reshape(self._shape)
        if self._sentinels:
            keep &= ~self._sentinels.shared(*self._pair)[0].reshape(self._shape)
        return keep


def add_equal(agreement: RunningMean, x: Array, y: Array, region: Region, *, ordered: bool) -> None:
    """Count the elements that are equal in two outputs that are not float.

    If their order means nothing, the rows that both outputs have are counted instead. Ordered
    outputs of different shapes count as wholly different.
    """
    if ordered and x.shape == y.shape:
        if x.size:
            owners = region.select(np.broadcast_to(region.owner[:, None, None], region.shape))
            equal = region.select(np.asarray(x == y))
            agreement.add(np.bincount(owners, equal), np.bincount(owners))
        return
    rows = [Counter(map(tuple, _rows(side).tolist())) for side in (x, y)]
    shared = 0 if ordered else (rows[0] & rows[1]).total()
    agreement.add(np.array([shared]), np.array([max(side.total() for side in rows)]))


def _rows(values: Array) -> Array:
    """Reshape to one row for each item. [1, n] is a list of n items, and [n, 3] has n rows."""
    is_table = values.ndim > 2 or (values.ndim == 2 and values.shape[1] == 3)
    width = values.shape[-1] if is_table else 1
    return values.reshape(math.prod(values.shape) // max(width, 1), width)
