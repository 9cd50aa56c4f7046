"""The errors of the other model's weights. One weight at a time is held as floats."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import operator
from qanalyze.graph.traverse import ancestors, name_of
from qanalyze.graph.weights import constant, is_mask
from qanalyze.matching import stored
from qanalyze.matching.external.formats import format_of, label_of, weight_qparams
from qanalyze.matching.external.rows import MatchedRow
from qanalyze.matching.steps import Operation
from qanalyze.matching.structure import Alignment
from qanalyze.matching.weights import (
    WeightPair,
    pair_bias,
    pair_constant,
    pair_projection,
    pair_weight,
)
from qanalyze.metrics.figures import Array
from qanalyze.metrics.sums import compare_arrays
from qanalyze.quant.qparams import QuantParams
from qanalyze.quant.weights import describe_weight
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.results.base import Skipped
from qanalyze.results.figures import WeightRow

CODEBOOK = "codebook"
_CHECKED = 4096  # the values of a weight that are checked for rounding to nearest
_MOST_MOVED = 0.02  # under this share of them may be further off than half a step
_INT32_LIMIT = 2**31 - 128
"""The largest float32 that fits in int32. A tool that clips a bias in float stops here."""


@dataclass(frozen=True)
class Stored:
    """How the other model stores one constant input of a step."""

    step: Operation
    index: int
    label: str
    format: Format | None
    qparams: QuantParams | None
    gain: Array | float
    """The factor that the other model has folded into each output channel."""
    is_nearest: bool
    """Whether its integers are the nearest ones, and so follow from the scales alone."""


@dataclass
class Weights:
    """The rows, and for each unit's name its constants that are not plain floats."""

    rows: list[WeightRow] = field(default_factory=list)
    stored: dict[str, list[Stored]] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)


def compare_weights(
    alignment: Alignment,
    rows: Sequence[MatchedRow],
    fused: Mapping[Operation, Operation],
    rescaled: Collection[Any],
    codebooks: Collection[str],
) -> Weights:
    """Compare every constant of the rows' nodes that the other model changed.

    `fused` has the MatMuls inside its attention operators, and `codebooks` names the weights that
    it decodes from a codebook.
    """
    found = Weights()
    merged: dict[tuple[Any, ...], WeightRow] = {}
    units = {step: row.unit.name for row in rows for step in row.steps}
    units |= {step: step.name for step in fused}
    for step, unit in units.items():
        for index, pair in _pairs(alignment, step, fused.get(step), rescaled):
            name = name_of(step.node.inputs[index])
            if pair is None:
                reason = "a weight that the other model holds in another form, or rescales"
                found.skipped.append(Skipped(name=name, reason=reason))
                continue
            is_same = _are_equal(pair.ref, pair.other)
            if is_same and (pair.coding is None or pair.coding.dtype.numpy() == pair.ref.dtype):
                continue
            format = format_of(pair.coding) if pair.coding else None
            qparams = weight_qparams(pair.coding, max(pair.ref.ndim, 1)) if pair.coding else None
            plain = CODEBOOK if name in codebooks else FLOAT.label
            label = label_of(pair.coding) if pair.coding else plain
            if label != FLOAT.label:
                kept = Stored(
                    step, index, label, format, qparams, pair.gain, _is_nearest(pair, qparams)
                )
                found.stored.setdefault(unit, []).append(kept)
            if pair.ref.size > 1 and not is_mask(pair.ref):
                row = describe_weight(name, [], pair.ref, pair.other, format or FLOAT, pair.axis)
                row = replace(row, format=label, q_format=qparams.q_format if qparams else None)
                known = merged.get(key := (name, label, row.qsnr), row)
                bias = _bias_fields(alignment, step) if step.multiplies else {}
                merged[key] = replace(known, nodes=[*known.nodes, unit], **bias)
    found.rows = list(merged.values())
    return found


def _is_nearest(pair: WeightPair, qparams: QuantParams | None) -> bool:
    if qparams is None or not qparams.format.is_static_int or qparams.format.per == "block":
        return True
    step = np.broadcast_to(qparams.spread(np.abs(qparams.scale), pair.ref), pair.ref.shape)
    ref, other, step = (array.flat[:_CHECKED] for array in (pair.ref, pair.other, step))
    return bool(np.mean(np.abs(ref - other) > 0.51 * step) < _MOST_MOVED)


def _are_equal(ref: Array, other: Array) -> bool:
    # Looking for NaN is slow, and nearly every changed weight differs in its first few values.
    starts = np.array_equal(ref.flat[:64], other.flat[:64], equal_nan=True)
    return starts and np.array_equal(ref, other, equal_nan=True)


def _pairs(
    alignment: Alignment, step: Operation, holder: Operation | None, rescaled: Collection[Any]
) -> Iterator[tuple[int, WeightPair | None]]:
    """A step's weights, with None for one that has no counterpart, and its other constants."""
    weights = stored.weight_indices(step)
    is_rescaled = any(tensor in rescaled for tensor in step.sources)
    for index, operand in enumerate(step.inputs[: len(step.node.inputs)]):
        if index in weights and holder is not None:
            yield index, pair_projection(alignment, step, holder)
        elif index in weights:
            yield index, None if is_rescaled else pair_weight(alignment, step, index)
        elif operand and not operand.tensor and index != operator(step.plain).bias:
            pair = pair_constant(alignment, step, index)
            if pair is not None:
                yield index, pair


def _bias_fields(alignment: Alignment, step: Operation) -> dict[str, Any]:
    """The figures of an int32 bias."""
    pair = pair_bias(alignment, step)
    bias = alignment.heads[step].input(2) if pair else None
    if pair is None or bias is None or not (pair.coding and pair.coding.dtype == ir.DataType.INT32):
        return {}
    values = [bias.value, *(node.inputs[0] for node in ancestors([bias.value]) if node.inputs)]
    codes = (
        array for array in map(constant, values) if array is not None and array.dtype == np.int32
    )
    sizes = np.abs(next(codes, np.zeros(1)).astype(np.int64))
    saturated = int(np.count_nonzero(sizes >= _INT32_LIMIT))
    return {"bias_qsnr": compare_arrays(pair.ref, pair.other).qsnr, "bias_saturated": saturated}
