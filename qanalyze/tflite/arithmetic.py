"""Activations, elementwise operators and reductions. Most work in any order of the axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from qanalyze.tflite.layout import TensorView
from qanalyze.tflite.source_node import Converter, SourceNode
from qanalyze.tflite.tensors import (
    BOOL,
    HIGHEST,
    INT8,
    INT32,
    LOWEST,
    LiteOperation,
    LiteTensor,
    Quantization,
    apply,
    integers,
    requantize,
    reshape,
    scalar,
    stored,
)

_UNARY = {
    "Abs": "ABS",
    "Elu": "ELU",
    "Exp": "EXP",
    "Gelu": "GELU",
    "HardSwish": "HARD_SWISH",
    "LeakyRelu": "LEAKY_RELU",
    "Log": "LOG",
    "Not": "LOGICAL_NOT",
    "Sigmoid": "LOGISTIC",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
_BINARY = {
    "Add": "ADD",
    "And": "LOGICAL_AND",
    "Div": "DIV",
    "Mul": "MUL",
    "Or": "LOGICAL_OR",
    "PRelu": "PRELU",
    "Sub": "SUB",
}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
}
_REDUCTIONS = {
    "GlobalAveragePool": "MEAN",
    "GlobalMaxPool": "REDUCE_MAX",
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum": "SUM",
}


def aligned(views: Sequence[TensorView], rank: int) -> list[TensorView]:
    """Give the views `rank` axes and one order: the one that needs the least transposing."""
    views = [view.with_rank(rank) for view in views]
    sizes = dict.fromkeys((view.order for view in views), 0)
    for view in (view for view in views if view.tensor.data is None):
        sizes[view.order] += math.prod(view.shape)
    return [view.arranged(max(sizes, key=sizes.__getitem__)) for view in views]


def _unary(source: SourceNode) -> TensorView:
    x, options = source.x.tensor, dict[str, Any]()
    if source.op == "LeakyRelu":
        options["alpha"] = source.option("alpha", 0.01)
    elif source.op == "Gelu":
        options["approximate"] = source.option("approximate") == "tanh"
    elif source.op == "Elu":
        source.require(source.option("alpha", 1) == 1, "Elu with another alpha than 1")
    return source.x.holding(apply(_UNARY[source.op], [x], x.shape, source.like, **options))


def _clamp(source: SourceNode) -> TensorView:
    """A Relu or a Clip. It needs no operator if the limits of int8 already clamp the values."""
    source.require(source.like.quantization, f"{source.op} of plain integers")
    low, high = (
        source.option("min", 0 if source.op == "Relu" else -np.inf),
        source.option("max", np.inf),
    )
    x = source.x.tensor
    if x.quantization != source.like.quantization and low == 0:
        x = apply("RELU", [x], x.shape, source.like)  # TFLite Micro's RELU6 would not requantize
        low = -np.inf
    return source.x.holding(_clamped(requantize(x, source.like.quantization), low, high))


def _clamped(x: LiteTensor, low: float, high: float) -> LiteTensor:
    assert x.quantization is not None
    for kernel, limit, end in (("MAXIMUM", low, LOWEST), ("MINIMUM", high, HIGHEST)):
        if (code := x.quantization.encode(limit).reshape(1)) != end:
            x = apply(kernel, [x, stored(code, x.quantization)], x.shape)
    return x


def _hard_sigmoid(source: SourceNode) -> TensorView:
    """It is (x + β/α) × α. The sum has the output's scale over α, so only the sum is rounded."""
    alpha, beta = source.option("alpha", 0.2), source.option("beta", 0.5)
    source.require(alpha > 0, "HardSigmoid that falls")
    x, wanted = source.x.tensor, source.like.quantization
    assert wanted is not None
    like = LiteTensor((), INT8, replace(wanted, scales=(wanted.scale / alpha,)))
    total = apply("ADD", [x, scalar(beta / alpha)], x.shape, like)
    return source.x.holding(
        _clamped(apply("MUL", [total, scalar(alpha)], x.shape, source.like), 0, 1)
    )


def _binary(source: SourceNode) -> TensorView:
    a, b = aligned(source.inputs, len(source.shape))
    operands = [a.tensor, _above_zero(b.tensor) if source.op == "Div" else b.tensor]
    return a.holding(apply(_BINARY[source.op], operands, a.in_order(source.shape), source.like))


def _above_zero(divisor: LiteTensor) -> LiteTensor:
    """A divisor that cannot be negative, raised to at least one step. LiteRT stops at a zero."""
    if divisor.quantization is None or divisor.quantization.zero_point != LOWEST:
        return divisor
    return _clamped(divisor, divisor.quantization.scale, np.inf)


def _compare(source: SourceNode) -> TensorView:
    a, b = aligned(source.inputs, len(source.shape))
    kernel, shape = _COMPARISONS[source.op], a.in_order(source.shape)
    return a.holding(apply(kernel, _comparable(a.tensor, b.tensor), shape, source.like))


def _comparable(*pair: LiteTensor) -> list[LiteTensor]:
    """Multiply both operands by the factor that makes the larger scale 1/2.

    LiteRT compares in steps of 1/256, and aborts on a scale of 1 or more.
    """
    if any(x.quantization is None for x in pair):
        return list(pair)
    all_qparams = [x.quantization for x in pair if x.quantization]
    # The scale of a constant zero means nothing.
    is_zero = [
        x.data is not None and (x.data == q.zero_point).all()
        for x, q in zip(pair, all_qparams, strict=True)
    ]
    factor = 0.5 / max(q.scale for q, zero in zip(all_qparams, is_zero, strict=True) if not zero)
    scaled = []
    for x, q, zero in zip(pair, all_qparams, is_zero, strict=True):
        like = LiteTensor((), INT8, replace(q, scales=(0.5 if zero else q.scale * factor,)))
        if x.data is None:
            scaled.append(apply("MUL", [x, scalar(factor)], x.shape, like))
        else:
            scaled.append(stored(x.data, like.quantization, x.name))
    return scaled


def _extreme(source: SourceNode) -> TensorView:
    def pair(a: LiteTensor, b: LiteTensor) -> LiteTensor:
        kernel = "MAXIMUM" if source.op == "Max" else "MINIMUM"
        return apply(kernel, [a, b], np.broadcast_shapes(a.shape, b.shape))

    views = aligned(source.inputs, len(source.shape))
    tensors = (requantize(view.tensor, source.like.quantization) for view in views)
    return views[0].holding(reduce(pair, tensors))


def _where(source: SourceNode) -> TensorView:
    views = aligned(source.inputs, len(source.shape))
    tensors = [requantize(view.tensor, source.like.quantization) for view in views]
    return views[0].holding(
        apply("SELECT_V2", tensors, views[0].in_order(source.shape), source.like)
    )


def _cast(source: SourceNode) -> TensorView:
    """To a float type, an integer becomes an int32 with the scale 1, which can be requantized."""
    x = source.x.tensor
    if x.quantization is not None:
        if source.like.dtype == BOOL:
            zero = stored(x.quantization.encode([0]), x.quantization)
            return source.x.holding(apply("NOT_EQUAL", _comparable(x, zero), x.shape, source.like))
        source.require(source.like.quantization, "Cast from a float to an integer")
        return source.x
    like = LiteTensor((), INT32, Quantization((1.0,))) if source.like.quantization else source.like
    return source.x.holding(apply("CAST", [x], x.shape, like))


def _along_last_axis(source: SourceNode) -> TensorView:
    x, is_old = source.x, source.op != "LpNormalization" and source.known.opset < 13
    axis = source.option("axis", 1 if is_old else -1) % x.rank
    if is_old:  # all the axes from that one on count as one
        x = x.reshaped((*x.shape[:axis], math.prod(x.shape[axis:])))
    source.require(source.option("p", 2) == 2, "LpNormalization with p = 1")
    kernels = {"Softmax": "SOFTMAX", "LogSoftmax": "LOG_SOFTMAX"}
    x, options = x.with_last(axis), {"beta": 1.0} if source.op == "Softmax" else {}
    shape = x.tensor.shape
    rows = x.tensor if x.rank <= 4 else reshape(x.tensor, (math.prod(shape[:-1]), shape[-1]))
    y = apply(
        kernels.get(source.op, "L2_NORMALIZATION"), [rows], rows.shape, source.like, **options
    )
    return x.holding(reshape(y, shape)).reshaped(source.shape)


def _reduce(source: SourceNode) -> TensorView:
    x, kernel = source.x, _REDUCTIONS[source.op]
    every = () if source.option("noop_with_empty_axes", 0) else range(x.rank)
    axes = range(2, x.rank) if source.op.startswith("Global") else source.option("axes", every)
    if not (positions := sorted(map(x.position, axes))):
        return x
    shape = [1 if at in positions else size for at, size in enumerate(x.tensor.shape)]
    like = x.tensor if kernel in ("REDUCE_MAX", "REDUCE_MIN") else source.like
    y = apply(kernel, [x.tensor, integers(positions)], shape, like, keepDims=True)
    return x.holding(y).reshaped(source.shape)


def _arg_extreme(source: SourceNode) -> TensorView:
    source.require(
        not source.option("select_last_index", 0), f"{source.op} that takes the last index"
    )
    x, kernel = source.x, "ARG_MAX" if source.op == "ArgMax" else "ARG_MIN"
    at = x.position(source.option("axis", 0))
    before, after = x.tensor.shape[:at], x.tensor.shape[at + 1 :]
    like = LiteTensor((), INT32)  # TFLite Micro has no other
    y = apply(kernel, [x.tensor, integers([at])], before + after, like, outputType=INT32)
    return x.holding(reshape(y, (*before, 1, *after))).reshaped(source.shape)


def _top_k(source: SourceNode) -> list[TensorView]:
    source.require(source.option("largest", 1), "TopK of the smallest values")
    x = source.x.with_last(source.option("axis", -1))
    shape = x.in_order(source.shape)
    operation = LiteOperation("TOPK_V2", [x.tensor, integers(shape[-1])], {})
    return [x.holding(operation.output(shape, like)) for like in (x.tensor, LiteTensor((), INT32))]


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("Relu", "Clip"), _clamp),
    **dict.fromkeys(("Max", "Min"), _extreme),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization"), _along_last_axis),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    "HardSigmoid": _hard_sigmoid,
    "Where": _where,
    "Cast": _cast,
    "TopK": _top_k,
}
