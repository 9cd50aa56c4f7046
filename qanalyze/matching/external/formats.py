"""Converting another tool's types, scales and zero points to our `Format` and `QuantParams`."""

from typing import Literal

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import Coding
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import FLOAT_TYPES, LEAST_BITS, MOST_BITS, Format

_FLOAT_NAMES = {kind.dtype: name for name, kind in FLOAT_TYPES.items()}
_DYNAMIC = Format(dynamic=True)


def activation_qparams(coding: Coding) -> QuantParams | None:
    """An activation's `QuantParams`. None unless we know its format and it has a single scale."""
    if coding.scale is None:
        return QuantParams.fit(_DYNAMIC, 0, 0) if coding.dtype.bitwidth == _DYNAMIC.bits else None
    return weight_qparams(coding, 1) if coding.scale.size == 1 else None


def weight_qparams(coding: Coding, rank: int) -> QuantParams | None:
    """A weight's `QuantParams`. None unless we know its format and its scales are constants."""
    format = format_of(coding)
    if format is None or coding.scale is None:
        return None
    scale = coding.scale.astype(np.float32)
    zero_point = np.broadcast_to(_signed_zero(coding), scale.size).reshape(scale.shape)
    if format.per == "tensor":
        return QuantParams(format, scale.reshape(()), zero_point.reshape(()))
    if format.per == "block" or scale.ndim == 1:
        return QuantParams(format, scale, zero_point, coding.axis % rank)
    if scale.size != max(scale.shape):
        return None
    axis = rank - scale.ndim + int(np.argmax(scale.shape))
    return QuantParams(format, scale.ravel(), zero_point.ravel(), axis)


def format_of(coding: Coding) -> Format | None:
    """The format that a coding has, if qanalyze knows it."""
    per: Literal["tensor", "channel"] = "tensor" if coding.is_single else "channel"
    if coding.dtype in _FLOAT_NAMES:
        return Format(_FLOAT_NAMES[coding.dtype], per=per)  # type: ignore[arg-type]
    if not coding.dtype.is_integer() or not LEAST_BITS <= _bits(coding) <= MOST_BITS:
        return None
    return Format(
        bits=_bits(coding),
        symmetric=not _signed_zero(coding).any(),
        per="block" if coding.block else per,
        block_size=coding.block or None,
        pow2=coding.scale is not None and _is_pow2(coding),
    )


def label_of(coding: Coding) -> str:
    """A short name, such as "int8", also for a format that qanalyze cannot make."""
    format = format_of(coding)
    return format.label if format else coding.dtype.name.lower()


def _bits(coding: Coding) -> int:
    first, last = coding.ends
    return (last - first).bit_length()


def _signed_zero(coding: Coding) -> Array:
    """The zero points, flat, as they would be for signed storage."""
    if not coding.dtype.is_integer():
        return np.zeros(1, np.int32)
    stored = np.zeros(1) if coding.zero_point is None else coding.zero_point.astype(np.float64)
    shift = coding.ends[1] - (2 ** (_bits(coding) - 1) - 1)
    return np.asarray(np.rint(stored.ravel() - shift), np.int32)


def _is_pow2(coding: Coding) -> bool:
    """Whether all scales are powers of two. Scales of 1 alone are no sign, as zeros get those."""
    scale = np.asarray(coding.scale, np.float64)
    return bool((np.frexp(scale)[0] == 0.5).all() and (scale != 1).any())
