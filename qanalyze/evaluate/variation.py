"""Measuring what varies between samples, in each part and each column of a tensor.

A constant would reproduce whatever is the same in every sample, such as the 1013 hPa of a pressure
forecast, so that is no signal. And one pooled figure would let large boxes hide their small scores,
so the operands of a final Concat are measured apart.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qanalyze.evaluate.tasks.evidence import Centre
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.graph.parts import joined_parts, part_numbers
from qanalyze.metrics.figures import Array

_MOST_COLUMNS = 256
"""A wider axis holds features or time steps, so its columns are not checked one by one."""


class Variation:
    """Measures what varies in some tensors, given their means and parts in the float model."""

    def __init__(self, values: Mapping[str, ir.Value], centres: Mapping[str, Centre]) -> None:
        self._values, self._centres = values, centres
        self._parts = {name: joined_parts(values[name]) for name in centres if name in values}
        self._numbers: dict[str, tuple[object, Array | None]] = {}

    def parts(self, name: str) -> int:
        """How many parts a tensor has."""
        return len(self._parts.get(name, [name]))

    def squares(self, batch: SampleBatch, name: str) -> Array:
        """[3, samples, ...]: each element's energies, as `metrics/parts.py` orders them.

        They are zero at an element that does not count.
        """
        x, y, counted = batch.pair(name)
        terms = np.empty((3, *x.shape))
        with np.errstate(invalid="ignore", over="ignore"):
            terms[1] = x
            np.subtract(terms[1], self._centres[name].like(x), out=terms[0])
            np.subtract(terms[1], y, out=terms[2])
            np.square(terms, out=terms)
        if not (counted.all() and np.isfinite(terms[2].sum())):
            terms[2][np.isnan(terms[2])] = np.inf
            terms[:, ~(counted & np.isfinite(x))] = 0
        return terms

    def by_part(self, batch: SampleBatch, name: str, squares: Array) -> Array:
        """[samples, parts, 3]: the sums of a tensor's `squares`."""
        samples, parts = squares.shape[1], self.parts(name)
        numbers = self._part_numbers(batch, name) if parts > 1 else None
        if numbers is None:
            sums = np.zeros((samples, parts, 3))
            sums[:, 0] = squares.sum(tuple(range(2, squares.ndim))).T
            return sums
        cells = batch.split(numbers).reshape(samples, -1) + parts * np.arange(samples)[:, None]
        each = [np.bincount(cells.ravel(), terms.ravel(), samples * parts) for terms in squares]
        return np.stack(each, -1).reshape(samples, parts, 3)

    def _part_numbers(self, batch: SampleBatch, name: str) -> Array | None:
        layouts = batch.frame.layouts

        def shape_of(tensor: str) -> tuple[int, ...] | None:
            return layouts[tensor].shape if tensor in layouts else None

        shapes = [shape_of(part.name or "") for part in (self._values[name], *self._parts[name])]
        known = self._numbers.get(name)
        if known is None or known[0] != shapes:
            known = self._numbers[name] = shapes, part_numbers(self._values[name], shape_of)
        return known[1]


def by_column(squares: Array, axis: int, first: int) -> Array | None:
    """[columns, 5]: the three energies, how many values are not zero, and how many there are.

    The columns before the `first` get zeros.
    """
    if squares.ndim - 1 <= -axis or not 1 < squares.shape[axis] <= _MOST_COLUMNS:
        return None
    rows = np.moveaxis(squares, axis, -1).reshape(3, -1, squares.shape[axis])
    counts = np.count_nonzero(rows[1], 0), np.count_nonzero(rows.any(0), 0)
    sums = np.column_stack([*rows.sum(1), *counts])
    sums[:first] = 0
    return sums
