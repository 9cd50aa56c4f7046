"""The observer that repeats each integer product exactly, on the candidate's own integers."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.measure.candidate import Candidate
from qanalyze.analysis.measure.integers import Finder, Integers, NoAccumulator, Operand
from qanalyze.execute.frame import Frame
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.segment import is_large
from qanalyze.execute.walk import REFERENCE, Key
from qanalyze.graph.operators import multiplies, weight_axes
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.metrics.accumulator import AccumulatorSums, signed_bits
from qanalyze.metrics.figures import Array
from qanalyze.metrics.products import Span, exact_type

Seen = Mapping[ir.Value, Array]
_SAME_SCALE = 1e-3
"""A bias whose scale is this near s_x·s_w is stored in the accumulator's units."""


@dataclass(frozen=True)
class _Weight:
    """What stays the same from batch to batch."""

    integers: Array
    reach: tuple[Array, Array]


class OverflowObserver:
    """Fills `sums`, which has an item for each row: None unless the row is a product."""

    def __init__(self, candidate: Candidate, path: str, runtime: Runtime, bits: int) -> None:
        self.sums = [AccumulatorSums() if multiplies(s.unit.head) else None for s in candidate.rows]
        self.taps: list[list[Key]] = []
        self._bits = bits
        self._sites: list[tuple[int, Integers]] = []
        self._weights: dict[int, _Weight] = {}
        self._keeps_weights = not is_large(candidate.model)
        finder, values = Finder(candidate.model, runtime), values_by_name(candidate.model.graph)
        ends = {values[spec.value] for spec in candidate.rows}
        for row, (spec, sums) in enumerate(zip(candidate.rows, self.sums, strict=True)):
            if sums is None:
                continue
            try:
                found = finder.find(values[spec.value], ends)
            except NoAccumulator as reason:
                sums.problem = str(reason)
                continue
            self._sites.append((row, found))
            self.taps.append(
                [(REFERENCE, spec.tensor), *((path, name_of(v)) for v in _read(found))]
            )

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        """Take the operands of one product."""
        row, site = self._sites[tap]
        sums, (reference, *rest) = self.sums[row], values
        assert sums is not None
        seen = dict(zip(_read(site), rest, strict=True))
        if not all(seen[operand.value].size for operand in site.operands):
            return
        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                dots, reach = self._dots(tap, site, seen)
                bias = _integer_bias(site, seen, dots.shape)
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
            region = frame.region(self.taps[tap][0][1], reference.shape)
            dots, accs = region.select(dots), region.select(accs)
        sums.add(dots, accs, self._bits)

    def _dots(self, tap: int, site: Integers, seen: Seen) -> tuple[Array, tuple[Array, Array]]:
        """The sums, and the least and greatest that any input could give."""
        product, operands = site.product, site.operands
        sides = (1,) if product.convolves else (1, 0)
        fixed = next((index for index in sides if operands[index].constant), None)
        if fixed is None:
            pair = [_integers(site, index, seen) for index in (0, 1)]
            terms = product.reach(np.ones_like(pair[1]), 1, [(0, 1)])[1].max()
            firsts, seconds = (np.ravel(_spans(operand, seen)) for operand in operands)
            corners = terms * np.outer(firsts, seconds)
            reach = np.asarray(corners.min()), np.asarray(corners.max())
        else:
            weight = self._weights.get(tap)
            if weight is None:
                integers = _integers(site, fixed, seen)
                spans = _spans(operands[1 - fixed], seen)
                weight = _Weight(integers, product.reach(integers, fixed, spans))
                if self._keeps_weights:
                    self._weights[tap] = weight
            pair, reach = [_integers(site, 1 - fixed, seen)], weight.reach
            pair.insert(fixed, weight.integers)
        dtype = exact_type(max(-reach[0].min(), reach[1].max()))
        return product.dots(*(side.astype(dtype, copy=False) for side in pair)), reach

    def fork(self) -> Self:
        """An empty twin with the same weights."""
        twin = copy.copy(self)
        twin.sums = [None if sums is None else AccumulatorSums() for sums in self.sums]
        return twin

    def merge(self, other: Self) -> None:
        """Add what a twin has seen."""
        for own, its in zip(self.sums, other.sums, strict=True):
            if own is not None and its is not None:
                own.merge(its)


def _read(site: Integers) -> list[ir.Value]:
    """The candidate's values that a site needs."""
    sides = (v for o in site.operands for v in (o.value, o.scale, o.zero_point))
    return [v for v in (*sides, site.bias, site.bias_scale, *site.rescales) if v is not None]


def _channel_axis(site: Integers, index: int, shape: tuple[int, ...]) -> int | None:
    """The axis of an operand along which no sum runs, so that its scales may vary there."""
    product = site.product
    if product.convolves and index == 0:
        return 1 if product.group == shape[1] else None
    flags = {"transA": int(product.transposed[0]), "transB": int(product.transposed[1])}
    return weight_axes(ir.node(product.op, [], flags), index, len(shape))[0]


def _integers(site: Integers, index: int, seen: Seen) -> Array:
    """An operand's integers less their zero point, as float32."""
    operand = site.operands[index]
    values = seen[operand.value].astype(np.float32, copy=False)
    if operand.decoded and operand.scale is None:
        scale, zero = _dynamic_grid(values)
        return np.asarray(np.clip(np.rint(values / scale), -zero, 255 - zero))
    source = operand.scale if operand.decoded else operand.zero_point
    if source is None:
        return values
    parameter = seen[source].astype(np.float32)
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


def _dynamic_grid(values: Array) -> tuple[Any, Any]:
    """The scale and zero point that DynamicQuantizeLinear takes."""
    low, high = values.min(initial=0), values.max(initial=0)
    scale = (high - low) / np.float32(255) if high != low else np.float32(1)
    return scale, np.rint(np.clip(-low / scale, 0, 255))


def _spans(operand: Operand, seen: Seen) -> list[Span]:
    """The ranges that an activation's integers, less their zero point, can have."""
    if operand.limits is None:
        kind = np.iinfo(seen[operand.value].dtype)
        low, high = kind.min, kind.max
    else:
        low, high = operand.limits
    if operand.dynamic:
        return [(0, high - low), (low - high, 0)]
    zero = np.zeros(1) if operand.zero_point is None else seen[operand.zero_point]
    return [(min(low - int(z), 0), max(high - int(z), 0)) for z in (zero.min(), zero.max())]


def _integer_bias(site: Integers, seen: Seen, output: tuple[int, ...]) -> Array | None:
    """The bias in the accumulator's units, as float64 that broadcasts against the sums."""
    if site.bias is None:
        return None
    bias, rank = seen[site.bias], len(output)
    shape = (-1, *[1] * (rank - 2)) if site.product.convolves and site.flat_bias else bias.shape
    bias, is_integer = bias.reshape(shape).astype(np.float64), bias.dtype.kind in "iu"
    if is_integer and site.bias_scale is None:
        return bias
    if not np.isfinite(bias).all():
        raise FloatingPointError
    ratio = site.bias_gain / _unit(site, seen, output)
    if site.bias_scale is not None:
        scale = seen[site.bias_scale].astype(np.float64)
        ratio = ratio * scale.reshape(shape if scale.size > 1 else ())
        ratio = np.where(np.abs(ratio - 1) < _SAME_SCALE, 1, ratio)
    return np.asarray(np.rint(bias * ratio))


def _unit(site: Integers, seen: Seen, output: tuple[int, ...]) -> Array:
    """s_x·s_w: the real value of 1 in the accumulator."""
    factors = [seen[value].astype(np.float64) for value in site.rescales]
    for index, operand in enumerate(() if factors else site.operands):
        if operand.scale is None:
            scale = _dynamic_grid(seen[operand.value])[0] if operand.decoded else 1.0
        else:
            scale = seen[operand.scale]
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
