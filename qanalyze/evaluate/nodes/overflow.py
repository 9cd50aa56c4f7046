"""The observer that recomputes each layer's integer sums, to count accumulator overflows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.evaluate.nodes.integers import (
    IntegerOperand,
    IntegerProduct,
    NoAccumulator,
    ProductFinder,
)
from qanalyze.evaluate.nodes.products import Span
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.operators import multiplies
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.graph.weights import is_large
from qanalyze.matching.candidate import Candidate, RowSpec
from qanalyze.metrics.accumulators import AccumulatorSums, signed_bits
from qanalyze.metrics.figures import Array

Operands = Mapping[ir.Value, Array]
Reach = tuple[Array, Array]
"""The least and the greatest sums that any input could give."""
_SAME_SCALE = 1e-3
"""A bias whose scale is this near s_x·s_w is stored in the accumulator's units."""


class OverflowObserver(Observer[AccumulatorSums]):
    """Counts the sums of one layer that do not fit the accumulator."""

    needs_padding = True  # the worst case of a sum over tokens depends on their number

    def __init__(
        self, tensor: str, graph: str, site: IntegerProduct, bits: int, *, keep_weight: bool
    ) -> None:
        self._tensor, self._graph, self._site, self._bits = tensor, graph, site, bits
        self._keep_weight = keep_weight
        self._weight: tuple[Array, Reach] | None = None

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self._tensor), *((self._graph, name_of(v)) for v in _read(self._site))]

    def start(self) -> AccumulatorSums:
        return AccumulatorSums()

    def add(self, sums: AccumulatorSums, values: Sequence[Any], frame: Frame) -> None:
        site, (reference, *rest) = self._site, values
        arrays = dict(zip(_read(site), rest, strict=True))
        if not all(arrays[operand.value].size for operand in site.operands):
            return
        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                dots, reach = self._dots(site, arrays)
                bias = _integer_bias(site, arrays, dots.shape)
        except NoAccumulator as reason:
            sums.problem = str(reason)
            return
        except FloatingPointError:
            sums.problem = "its inputs or scales are not finite"
            return
        accs = dots if bias is None else dots + bias
        biased = () if bias is None else (end + bias for end in reach)
        sums.worst = max(sums.worst, signed_bits(*reach, *biased))
        if dots.size == accs.size == reference.size:
            region = frame.region(self._tensor, reference.shape)
            dots, accs = region.select(dots), region.select(accs)
        sums.add(dots, accs, self._bits)

    def _dots(self, site: IntegerProduct, arrays: Operands) -> tuple[Array, Reach]:
        product, operands = site.product, site.operands
        sides = (1,) if product.convolves else (1, 0)
        fixed = next((index for index in sides if operands[index].constant), None)
        if fixed is None:
            pair = [operand_integers(site, index, arrays) for index in (0, 1)]
            terms = product.reach(np.ones_like(pair[1]), 1, [(0, 1)])[1].max()
            firsts, seconds = (np.ravel(_spans(operand, arrays)) for operand in operands)
            corners = terms * np.outer(firsts, seconds)
            reach = np.asarray(corners.min()), np.asarray(corners.max())
        else:
            if self._weight is None:
                weight = operand_integers(site, fixed, arrays)
                reach = product.reach(weight, fixed, _spans(operands[1 - fixed], arrays))
                self._weight = (weight, reach) if self._keep_weight else None
            else:
                weight, reach = self._weight
            pair = [operand_integers(site, 1 - fixed, arrays)]
            pair.insert(fixed, weight)
        return product.dots(pair[0], pair[1], max(-reach[0].min(), reach[1].max())), reach


def overflow_observers(
    candidate: Candidate, graph: str, runtime: Runtime, bits: int
) -> list[OverflowObserver | AccumulatorSums | None]:
    """For each row: an observer, sums that say why it has none, or None if it is no layer."""
    finder, small = ProductFinder(candidate, runtime), not is_large(candidate.model)

    def observer(spec: RowSpec) -> OverflowObserver | AccumulatorSums:
        try:
            site = finder.find(spec)
        except NoAccumulator as reason:
            return AccumulatorSums(problem=str(reason))
        return OverflowObserver(spec.tensor, graph, site, bits, keep_weight=small)

    return [observer(spec) if multiplies(spec.unit.head) else None for spec in candidate.rows]


def _read(site: IntegerProduct) -> list[ir.Value]:
    """The candidate's values that a site needs."""
    sides = (v for o in site.operands for v in (o.value, o.scale, o.zero_point))
    return [v for v in (*sides, site.bias, site.bias_scale, *site.rescales) if v is not None]


def _channel_axis(site: IntegerProduct, index: int, shape: tuple[int, ...]) -> int | None:
    """The axis of an operand along which no sum runs, so that its scales may vary there."""
    product = site.product
    if product.convolves and index == 0:
        return 1 if product.group == shape[1] else None
    return weight_axes(product.node, index, len(shape))[0]


def operand_integers(site: IntegerProduct, index: int, arrays: Operands) -> Array:
    """An operand's integers minus their zero point, as float32."""
    operand = site.operands[index]
    values = arrays[operand.value].astype(np.float32, copy=False)
    if operand.decoded and operand.scale is None:
        scale, zero = dynamic_qparams(values)
        return np.asarray(np.clip(np.rint(values / scale), -zero, 255 - zero))
    source = operand.scale if operand.decoded else operand.zero_point
    if source is None:
        return values
    parameter = arrays[source].astype(np.float32)
    if parameter.size == 1:
        parameter = parameter.reshape(())
    elif parameter.ndim == 1:
        axis = _channel_axis(site, index, values.shape)
        if axis is None or (operand.axis is not None and operand.axis % values.ndim != axis):
            raise NoAccumulator("its scales differ within one sum")
        parameter = parameter.reshape(-1, *[1] * (values.ndim - 1 - axis))
    if not operand.decoded:
        return np.asarray(values - parameter)
    if not np.isfinite(parameter).all():
        raise FloatingPointError
    integers = np.asarray(values / parameter)
    return np.rint(integers, out=integers)


def dynamic_qparams(values: Array) -> tuple[Any, Any]:
    """The scale and zero point that DynamicQuantizeLinear would compute for these values."""
    low, high = values.min(initial=0), values.max(initial=0)
    scale = (high - low) / np.float32(255) if high != low else np.float32(1)
    return scale, np.rint(np.clip(-low / scale, 0, 255))


def _spans(operand: IntegerOperand, arrays: Operands) -> list[Span]:
    """The ranges that an activation's integers can have, after subtracting the zero point."""
    if operand.limits is None:
        kind = np.iinfo(arrays[operand.value].dtype)
        low, high = kind.min, kind.max
    else:
        low, high = operand.limits
    if operand.dynamic:
        return [(0, high - low), (low - high, 0)]
    zero = np.zeros(1) if operand.zero_point is None else arrays[operand.zero_point]
    return [(min(low - int(z), 0), max(high - int(z), 0)) for z in (zero.min(), zero.max())]


def _integer_bias(site: IntegerProduct, arrays: Operands, output: tuple[int, ...]) -> Array | None:
    """The bias in the accumulator's units, as float64 that broadcasts against the sums."""
    if site.bias is None:
        return None
    bias, rank = arrays[site.bias], len(output)
    shape = (-1, *[1] * (rank - 2)) if site.product.convolves and site.flat_bias else bias.shape
    bias, is_integer = bias.reshape(shape).astype(np.float64), bias.dtype.kind in "iu"
    if is_integer and site.bias_scale is None:
        return bias
    if not np.isfinite(bias).all():
        raise FloatingPointError
    ratio = site.bias_gain / _unit(site, arrays, output)
    if site.bias_scale is not None:
        scale = arrays[site.bias_scale].astype(np.float64)
        ratio = ratio * scale.reshape(shape if scale.size > 1 else ())
        ratio = np.where(np.abs(ratio - 1) < _SAME_SCALE, 1, ratio)
    return np.asarray(np.rint(bias * ratio))


def _unit(site: IntegerProduct, arrays: Operands, output: tuple[int, ...]) -> Array:
    """s_x·s_w: the real value of 1 in the accumulator."""
    factors = [arrays[value].astype(np.float64) for value in site.rescales]
    if factors:
        return np.asarray(math.prod(factors))
    for index, operand in enumerate(site.operands):
        if operand.scale is None:
            scale = dynamic_qparams(arrays[operand.value])[0] if operand.decoded else 1.0
        else:
            scale = arrays[operand.scale]
        scale = np.asarray(scale, np.float64)
        if scale.size > 1 and site.product.convolves:
            # An input channel feeds a run of outputs; a ConvTranspose's groups share their scales.
            times = output[1] // scale.size
            scale = np.tile(scale, times) if index else np.repeat(scale, times)
            scale = scale.reshape(-1, *[1] * (len(output) - 2))
        elif index == 0 and scale.size > 1 == scale.ndim:
            scale = scale[:, None]
        factors.append(scale)
    return np.asarray(math.prod(factors))
