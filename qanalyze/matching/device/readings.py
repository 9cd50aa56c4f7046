"""The ways in which a saved tensor can be read as one of the model's, and choosing among them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from qanalyze.data.dumps.dump import TensorFile
from qanalyze.data.fit import is_float
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import Coding

CHANNELS_LAST = "channels last"
_CLEARLY_BETTER = 4.0
"""A reading replaces the usual one if it has this many times less squared error."""
_CONVINCING = 0.1
"""Its squared error must also be under this share of the signal. Else the tensor is just wrong."""
_MOST_PERMUTED_AXES = 5

Shape = tuple[int, ...]


class UnreadableError(Exception):
    """A saved tensor does not fit the model's. The text is a row's `not_comparable`."""


@dataclass(frozen=True)
class Convention:
    """How a device usually stores tensors, for where a file does not say."""

    channels_last: bool = False
    other_sign: bool = False
    """Its integers are unsigned where the model's are signed, or the reverse."""


@dataclass(frozen=True)
class Decoded:
    """A saved tensor as real values in the model's shape."""

    values: Array
    dtype: str
    """The type in the file."""
    layout: str | None
    """None where the file has the model's own."""
    is_exception: bool = False
    """Its values have shown that it does not follow the convention."""


def read_tensor(
    stored: TensorFile,
    saved: Array,
    like: Array,
    coding: Coding | None,
    convention: Convention,
    *,
    trust_values: bool = True,
) -> Decoded:
    """Read `saved` as the tensor `like`, which the model quantizes by `coding`.

    The convention decides, unless another type or layout clearly fits the values of `like` better.
    """
    readings = (
        Decoded(values, typed.dtype.name, layout)
        for typed in _typed(stored, saved, like, coding, convention)
        for layout, values in _laid_out(
            _real(stored, typed, like, coding), like.shape, stored, convention
        )
    )
    if (usual := next(readings, None)) is None:
        found = list(saved.shape) if stored.form == "shaped" else f"{saved.size:,} values"
        found = f"{saved.size:,} bytes" if stored.form == "bytes" else found
        raise UnreadableError(f"shapes differ: {list(like.shape)} and {found}")
    if not trust_values:
        return usual
    best = min([usual, *readings], key=lambda reading: _distance(reading.values, like))
    error, signal = _distance(best.values, like), _distance(np.zeros(()), like)
    is_better = error * _CLEARLY_BETTER < _distance(usual.values, like)
    is_convincing = is_better and error <= _CONVINCING * signal
    return replace(best, is_exception=True) if is_convincing else usual


def _distance(values: Array, like: Array) -> float:
    with np.errstate(all="ignore"):
        error = np.subtract(values, like, dtype=np.float64)[np.isfinite(like)]
        total = float(np.square(error).sum())
    return math.inf if math.isnan(total) else total


def _typed(
    stored: TensorFile, saved: Array, like: Array, coding: Coding | None, convention: Convention
) -> list[Array]:
    """The file's contents in each type that they may have, the likeliest first."""
    integers: list[Any] = []
    if coding is not None:
        kinds = "iu" if coding.dtype.is_signed() != convention.other_sign else "ui"
        integers = [np.dtype(f"{kind}{max(coding.dtype.bitwidth // 8, 1)}") for kind in kinds]
    if stored.form == "flat":  # text does not say whether its numbers were dequantized
        is_whole = saved.any() and np.array_equal(saved, np.rint(saved))
        fitting = [t for t in integers if is_whole and np.array_equal(saved, saved.astype(t))]
        return [*(saved.astype(dtype) for dtype in fitting), saved]
    if stored.form == "shaped":
        return [saved]
    if not is_float(like.dtype):
        types = [like.dtype, np.dtype(np.int32), np.dtype(np.float32)]
    else:
        types = [*integers, np.dtype(np.float32), np.dtype(np.float16)]
        if not integers and saved.size == like.size:
            types.append(np.dtype(np.uint8))
    return [saved.view(dtype) for dtype in types if dtype.itemsize * like.size == saved.size]


def _real(stored: TensorFile, typed: Array, like: Array, coding: Coding | None) -> Array:
    if typed.dtype.kind not in "biu" and not is_float(typed.dtype):
        raise UnreadableError("not real numbers")
    if not is_float(like.dtype) or is_float(typed.dtype):
        return typed
    if stored.scale is not None:
        return (typed.astype(np.float32) - stored.zero_point) * np.float32(stored.scale)
    if coding is None or coding.scale is None or not coding.is_single:
        raise UnreadableError("integers whose scale is not known: give a quantized --model")
    bits = max(coding.dtype.bitwidth, 8)
    shift = 0
    if typed.itemsize * 8 == bits:  # int8 and uint8 stand for the same values, 128 apart
        shift = (coding.dtype.is_signed() - (typed.dtype.kind == "i")) * 2 ** (bits - 1)
    elif typed.itemsize < 4:
        raise UnreadableError(
            f"{typed.dtype.name}, where the model has {coding.dtype.name.lower()}"
        )
    return coding.decode(typed.astype(np.int32) - shift)


def _laid_out(
    values: Array, shape: Shape, stored: TensorFile, convention: Convention
) -> Iterator[tuple[str | None, Array]]:
    """The values in the model's `shape`, under each layout that they may have."""
    has_shape = stored.form == "shaped"
    if has_shape and values.ndim == 5 and len(shape) == 4 and _is_blocked(values.shape, shape):
        merged = np.moveaxis(values, 4, 2).reshape(shape[0], -1, *shape[2:])
        yield "NC1HWC2", merged[:, : shape[1]]
        return
    if values.size != math.prod(shape):
        return
    axes = tuple(range(len(shape)))
    orders: dict[Shape, str | None] = {axes: None}
    if len(shape) > 2 and shape[1] > 1 and math.prod(shape[2:]) > 1:
        last = {(0, *axes[2:], 1): CHANNELS_LAST}
        orders = {**last, **orders} if convention.channels_last else {**orders, **last}

    def fits(order: Shape) -> bool:
        sizes = [shape[axis] for axis in order if shape[axis] != 1]
        return not has_shape or sizes == [size for size in values.shape if size != 1]

    is_free = stored.has_any_order or not any(map(fits, orders))
    if is_free and len(long := [axis for axis in axes if shape[axis] != 1]) <= _MOST_PERMUTED_AXES:
        usual = {tuple(axis for axis in order if axis in long) for order in orders}
        for moved in (moved for moved in permutations(long) if moved not in usual):
            order = (*(axis for axis in axes if axis not in long), *moved)
            orders[order] = f"axes {list(order)}"
    for order in filter(fits, orders):
        turned = values.reshape([shape[axis] for axis in order])
        yield orders[order], turned.transpose(np.argsort(order)) if order else turned


def _is_blocked(found: Shape, shape: Shape) -> bool:
    """Whether `found` is Rockchip's layout, which has the channels in padded groups, innermost."""
    batch, groups, *area, width = found
    return (
        (batch, *area) == (shape[0], *shape[2:]) and width > 1 and groups == -(-shape[1] // width)
    )
