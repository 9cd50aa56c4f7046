"""Simulating the x86 kernels without VNNI, which add two u8×s8 products in 16 bits.

It repeats a few of a product's sums as those kernels do, so it finds the fault on any CPU.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.calibration.hessians import InputVectors
from qanalyze.evaluate.nodes.integers import (
    IntegerOperand,
    NoAccumulator,
    ProductFinder,
)
from qanalyze.evaluate.nodes.overflow import dynamic_qparams, operand_integers
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weight_layout import matrix_view
from qanalyze.matching.candidate import Candidate, RowSpec
from qanalyze.metrics.means import RunningMean
from qanalyze.quant.saturation import PAIR_LIMIT, is_depthwise, partners

_SIGNED = (-128, 127)
_UNSIGNED = (0, 255)
_INT16 = np.iinfo(np.int16)
_LEAST_ROWS = 2  # input vectors that are checked in each batch
_MOST_ROWS = 64
_PRODUCTS = 1 << 16
"""About this many pairs of weights are checked in each batch."""


class SaturationObserver(Observer[RunningMean]):
    """Measures the noise that saturation adds to one layer, as a share of its signal."""

    def __init__(self, spec: RowSpec, graph: str, finder: ProductFinder) -> None:
        """Raise NoAccumulator if no input could saturate the layer."""
        site = finder.find(spec)
        x, w = site.operands
        parts = (value for value in (w.value, w.scale, w.zero_point) if value is not None)
        stored = {value: finder.constant(value) for value in parts}
        if not w.constant or any(array is None for array in stored.values()):
            raise NoAccumulator
        known: dict[ir.Value, Any] = stored
        is_signed = w.limits == _SIGNED if w.decoded else known[w.value].dtype == np.int8
        # The optimiser turns a signed QDQ activation into an unsigned one.
        if not is_signed or (x.decoded and x.limits not in (_SIGNED, _UNSIGNED)):
            raise NoAccumulator
        weight, product = operand_integers(site, 1, known), site.product
        self._node = product.node
        view = matrix_view(self._node, 1, weight.shape, False)
        if (
            view is None
            or product.transposed[0]
            or (product.convolves and is_depthwise(self._node, weight.shape))
        ):
            raise NoAccumulator
        self._view, self._weight = view, view.matrices(weight)
        second = partners(self._node, weight.shape, view.sizes[1])
        first = np.flatnonzero(second > np.arange(len(second)))
        sums = self._weight[:, first] + self._weight[:, second[first]]
        group, pair, output = np.nonzero(np.abs(sums) > PAIR_LIMIT)
        if not len(pair):
            raise NoAccumulator
        self._risky = group, first[pair], second[first[pair]], output
        scales = np.ravel(known[w.scale] if w.scale else 1.0)
        fits = scales.size == view.sizes[0] * view.sizes[2]
        self._scales = (scales / scales.max()).reshape(view.sizes[0], 1, -1) if fits else 1.0
        self._site, self._graph, self._source = site, graph, name_of(spec.unit.head.inputs[0])
        self._read = [value for value in (x.value, x.scale, x.zero_point) if value is not None]

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self._source), *((self._graph, name_of(v)) for v in self._read)]

    def start(self) -> RunningMean:
        return RunningMean()

    def add(self, sums: RunningMean, values: Sequence[Any], frame: Frame) -> None:
        arrays, operand = dict(zip(self._read, values[1:], strict=True)), self._site.operands[0]
        if not arrays[operand.value].size or arrays[operand.value].dtype == np.int8:
            return
        with suppress(NoAccumulator, FloatingPointError):
            x, (group, one, other, output) = operand_integers(self._site, 0, arrays), self._risky
            region = frame.region(self._source, x.shape)
            keep = None if region.is_whole else region.keep().reshape(x.shape)
            count = int(np.clip(_PRODUCTS // len(one), _LEAST_ROWS, _MOST_ROWS))
            rng = np.random.default_rng(frame.batch.first)
            vectors = InputVectors(self._node, 1, self._view, x)
            rows = vectors.at(vectors.draw(keep, count, rng))
            codes, w = rows + _zero_point(operand, arrays), self._weight
            pairs = sum(codes[group, :, at] * w[group, at, output][:, None] for at in (one, other))
            lost = np.clip(pairs, _INT16.min, _INT16.max) - pairs
            exact = rows @ w
            errors = np.zeros(exact.shape)
            at, row = np.nonzero(lost)
            np.add.at(errors, (group[at], row, output[at]), lost[at, row])
            noise, signal = (
                np.square(y * self._scales, dtype=np.float64).sum() for y in (errors, exact)
            )
            sums.add(np.array([noise]), np.array([signal]))


def _zero_point(operand: IntegerOperand, arrays: dict[ir.Value, Any]) -> float:
    """The operand's zero point once its integers are stored as unsigned."""
    if operand.decoded and operand.scale is None:
        return float(dynamic_qparams(arrays[operand.value])[1])
    zero = 0 if operand.zero_point is None else np.mean(arrays[operand.zero_point])
    return float(zero) + 128 * (operand.limits == _SIGNED)


def saturation_observers(
    candidate: Candidate, graph: str, runtime: Runtime
) -> list[SaturationObserver | None]:
    """For each row an observer, or None if its weights cannot saturate a kernel."""
    finder = ProductFinder(candidate, runtime)

    def observer(spec: RowSpec) -> SaturationObserver | None:
        if not spec.exact and is_op(spec.unit.head, "Conv", "Gemm", "MatMul"):
            with suppress(NoAccumulator, FloatingPointError):
                return SaturationObserver(spec, graph, finder)
        return None

    return list(map(observer, candidate.rows))
