"""Quantizing one weight and its bias, and saying what that did to it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.metrics.figures import Array
from qanalyze.metrics.region import whole
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.qparams import QuantParams, stored_scale
from qanalyze.quant.saturation import PAIR_LIMIT, bound_pairs, kernel_order, pair_peaks
from qanalyze.recipes.formats import Format
from qanalyze.recipes.packing import pack, unpack
from qanalyze.recipes.recipe import WeightScales
from qanalyze.results.figures import WeightRow

BIAS_LIMIT = 2**30
"""The largest integer bias. It is half of int32's range, leaving the other half for the sum."""


def describe_weight(
    name: str, nodes: list[str], original: Array, decoded: Array, format: Format, axis: int | None
) -> WeightRow:
    """The row of a weight whose output channels lie along `axis`."""
    sums = ErrorSums()
    sums.add(original, decoded, whole(original.shape, axis))
    figures = sums.figures()
    sizes = [size for size in figures.chan_rms or () if size]
    ranked = sorted(q for q in figures.chan_qsnr or () if q is not None)
    narrow = format.float_type is not None
    return WeightRow(
        name=name,
        nodes=nodes,
        shape=list(original.shape),
        format=format.label,
        per=format.per if format.needs_range else None,
        qsnr=figures.qsnr,
        cos=figures.cos,
        max_err=figures.max_err,
        chan_qsnr_min=ranked[0] if ranked else None,
        chan_qsnr_quartile=ranked[(len(ranked) - 1) // 4] if ranked else None,
        spread=max(sizes) / float(np.median(sizes)) if sizes else None,
        peak_spread=_peak_spread(original, axis) if format.per == "tensor" else None,
        overflowed=figures.nonfinite if narrow else None,
        flushed=int(np.count_nonzero((decoded == 0) & (original != 0))) if narrow else None,
    )


def _peak_spread(weight: Array, axis: int | None) -> float | None:
    if axis is None or not weight.size:
        return None
    peaks = np.abs(whole(weight.shape, axis).channel_range(weight)).max(axis=0)
    peaks = peaks[np.isfinite(peaks) & (peaks > 0)]
    return float(peaks.max() / np.median(peaks)) if peaks.size else None


@dataclass(frozen=True)
class WeightUse:
    """How one node reads a weight. Equal uses of a weight give equal integers."""

    format: Format
    channel: int | None
    axis: int | None
    """The axis of the scales in `shape`."""
    shape: tuple[int, ...]
    """The shape in which it is stored."""
    order: tuple[int, ...] | None = None
    """If its pairs are bounded (see `saturation.py`): its axes in the order of the kernel."""
    half_scales: bool = False

    def storable(self, exact: Array) -> Array:
        """Round scales up to the nearest ones that this use can store."""
        scale = stored_scale(self.format, exact)
        if not self.half_scales:
            return scale
        with np.errstate(over="ignore"):
            half = scale.astype(np.float16)
            half = np.where(half < scale, np.nextafter(half, np.float16(np.inf)), half)
        return np.where(np.isfinite(half), half, scale)


def weight_use(
    node: ir.Node,
    index: int,
    shape: tuple[int, ...],
    format: Format,
    *,
    paired: bool = False,
    half_scales: bool = False,
) -> WeightUse:
    """The layout of the scales for a node's weight."""
    channel, summed = weight_axes(node, index, len(shape))
    order = kernel_order(node, channel, len(shape)) if paired and channel is not None else None
    if format.per == "tensor" or channel is None:
        whole = replace(format, per="tensor", block_size=None)
        return WeightUse(whole, channel, None, shape, order)
    if format.per == "channel":
        return WeightUse(format, channel, channel, shape, order)
    if is_op(node, "Conv"):  # a block runs along all of a filter, whose depth may be 1
        shape = (shape[0], math.prod(shape[1:]))
    return WeightUse(format, channel, summed, shape, half_scales=half_scales)


def weight_qparams(weight: Array, use: WeightUse, given: WeightScales | None) -> QuantParams:
    """The recipe's scales for a weight if they suit this format, and otherwise min-max scales."""
    qparams = QuantParams.of_weight(use.format, weight.reshape(use.shape), use.axis)
    if (stored := _stored_qparams(given, qparams)) is not None:
        return stored
    if use.order is None:
        return replace(qparams, scale=use.storable(qparams.scale)) if use.half_scales else qparams
    least = pair_peaks(weight.transpose(use.order).astype(np.float32, copy=False)) / PAIR_LIMIT
    least = least.max() if use.axis is None else least
    return replace(qparams, scale=stored_scale(use.format, np.maximum(qparams.scale, least)))


def weight_codes(
    weight: Array, use: WeightUse, qparams: QuantParams, given: WeightScales | None
) -> Array:
    """The nearest integers, plus the recipe's rounding changes wherever its scales still apply."""
    codes = qparams.encode(weight.reshape(use.shape))
    if given is not None and given.rounding and (stored := _stored_qparams(given, qparams)):
        moves = unpack(given.rounding, "i1", codes.size).reshape(codes.shape)
        kept = qparams.scale == stored.scale
        moves = moves if kept.all() else moves * qparams.spread(kept, codes)
        codes = np.clip(codes.astype(np.int32) + moves, *use.format.limits).astype(codes.dtype)
    if use.order is not None:
        bound_pairs(codes.transpose(use.order))
    return codes


def stored_rounding(weight: Array, qparams: QuantParams, codes: Array) -> WeightScales:
    """Record scales and `codes` for a recipe. `weight` must have the shape of `codes`."""
    moves = np.clip(codes.astype(np.int32) - qparams.encode(weight), -127, 127).astype(np.int8)
    rounding = pack(moves) if moves.any() else ""
    return WeightScales.of(qparams.format.bits, qparams.scale, qparams.zero_point, rounding)


def _stored_qparams(given: WeightScales | None, like: QuantParams) -> QuantParams | None:
    if given is None or given.bits != like.format.bits or not like.format.is_static_int:
        return None
    scale, zero_point = given.arrays()
    if scale.size != like.scale.size:
        return None
    scale = scale.astype(np.float32).reshape(like.scale.shape)
    return replace(like, scale=scale, zero_point=zero_point.astype(np.int32).reshape(scale.shape))


def takes_integer_bias(
    node: ir.Node, bias: Array, weight: QuantParams, activation: QuantParams, widest: int = 8
) -> bool:
    """Whether the bias can be int32 with the scale s_x·s_w, as integer kernels want it."""
    formats = (weight.format, activation.format)
    if not all(f.is_static_int and f.bits <= widest and f.per != "block" for f in formats):
        return False
    plain = all(node.attributes.get_float(key, 1.0) == 1 for key in ("alpha", "beta"))
    fits = role(node) is Role.CONVOLUTION or weight.scale.size in (1, bias.size)
    return plain and fits and bias.ndim == 1 and bool(np.isfinite(bias).all())


def widen_for_bias(weight: QuantParams, bias: Array, input_scale: float) -> tuple[QuantParams, int]:
    """Widen a weight's scales until the bias fits in int32, and count those that had to grow."""
    size = np.abs(bias.astype(np.float64)).reshape(-1, weight.scale.size).max(axis=0)
    least = np.maximum(size / BIAS_LIMIT, 2 * float(np.finfo(np.float32).tiny)) / input_scale
    least = least.reshape(weight.scale.shape)
    narrow = np.abs(weight.scale) < least
    if not narrow.any():
        return weight, 0
    scale = np.where(narrow, stored_scale(weight.format, least), weight.scale)
    return replace(weight, scale=scale), int(narrow.sum())


def integer_bias(bias: Array, weight: QuantParams, input_scale: float) -> tuple[Array, Array]:
    """The int32 bias and its scale."""
    scale = np.asarray(weight.scale * np.float32(input_scale))
    if scale.ndim:  # a grouped ConvTranspose repeats its scales in each group
        scale = np.tile(scale, bias.size // scale.size)
    return np.rint(bias.astype(np.float64) / scale).astype(np.int32), scale
