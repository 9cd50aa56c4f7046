"""Checking data against a model's inputs: names, shapes, types and indices."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from qanalyze.data.slots import Slot
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

UNNAMED = "arr_0"
"""numpy's name for an array that was saved without one."""


def match_names(slots: Sequence[Slot], keys: Collection[str], origin: str) -> dict[str, str]:
    """The key that holds each input's data."""
    names = [slot.name for slot in slots]
    if list(keys) == [UNNAMED] and UNNAMED not in names:
        if len(names) != 1:
            raise DataError(
                f"the model has {len(names)} inputs ({listing(names)}), but {origin} holds one "
                "array without a name. Give a .npz file or a dict, with the input names as keys."
            )
        return {names[0]: UNNAMED}
    missing = [slot.name for slot in slots if slot.name not in keys and not slot.optional]
    if missing or (slots and not any(name in keys for name in names) and keys):
        raise DataError(
            f"{origin} has no data for the input {listing(missing or names)}: it holds "
            f"{listing(keys) or 'nothing'}. Use the model's input names as keys: {listing(names)}."
        )
    return {name: name for name in names if name in keys}


def unused_notes(keys: Collection[str], used: Collection[str], origin: str) -> list[str]:
    """Tell which arrays are not fed."""
    extra = [key for key in keys if key not in used]
    return [f"Not fed from {origin}, as no input has the name: {listing(extra)}."] if extra else []


def misfit(slot: Slot, dtype: np.dtype[Any], shape: Sequence[int], origin: str) -> DataError:
    """The error for data of the wrong shape, with the likeliest fix."""
    shape = tuple(shape)
    fix = "Give samples of that shape, or check that the data is meant for this model."
    if len(shape) >= 3 and _could_feed(slot, (*shape[:-3], shape[-1], *shape[-3:-1])):
        fix = "Transpose it to channels first, or pass the image folder."
    elif len(shape) >= 3 and _could_feed(slot, (*shape[:-3], *shape[-2:], shape[-3])):
        fix = "Transpose it to channels last, or pass the image folder."
    elif slot.fits(shape, but_batch=True):
        fix = f"The model's batch is fixed: put {slot.batch} in each feed, or stack the samples."
    elif slot.shape and shape and all(isinstance(dim, int) for dim in slot.shape[1:]):
        sizes = [dim for dim in slot.shape[1:] if isinstance(dim, int)]
        if math.prod(sizes) == math.prod(shape[1:]):
            fix = f"Reshape it to {[shape[0], *sizes]}."
    return _wanted(slot, dtype, shape, origin, fix)


def _could_feed(slot: Slot, shape: tuple[int, ...]) -> bool:
    return any(slot.fits(each, but_batch=True) for each in (shape, shape[1:], (1, *shape)))


def _wanted(
    slot: Slot, dtype: np.dtype[Any], shape: Sequence[int], origin: str, fix: str
) -> DataError:
    kind = "text" if dtype.kind in "OUST" else dtype
    return DataError(
        f"input {slot.name!r} wants {slot}, but {origin} holds {kind} {list(shape)}. {fix}"
    )


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether this is a float type, bfloat16 and float8 included."""
    return "float" in dtype.name


def check_type(slot: Slot, dtype: np.dtype[Any], shape: Sequence[int], origin: str) -> list[str]:
    """Refuse a cast that could lose more than float precision, and tell of any other."""
    text = dtype.kind in "OUST"
    if dtype.name == slot.dtype.name or (text and slot.dtype.hasobject):
        return []
    whole = dtype.kind in "biu"
    if (whole and not slot.dtype.hasobject) or (is_float(dtype) and is_float(slot.dtype)):
        return [f"Input {slot.name!r} was cast from {dtype.name} to {slot.dtype}."]
    fix = "That cast could change the values: convert the data yourself if you mean it."
    raise _wanted(slot, dtype, shape, origin, fix)


def conform(slot: Slot, values: Array, origin: str) -> Array:
    """One tensor as onnxruntime takes it."""
    shape = slot.completed(values.shape)
    if shape is None:
        raise misfit(slot, values.dtype, values.shape, origin)
    if values.dtype != slot.dtype or slot.dtype.hasobject:
        check_type(slot, values.dtype, values.shape, origin)
        values = _cast(slot, values, origin)
    limit = slot.index_limit
    if limit is not None and values.dtype.kind in "iu" and values.size:
        low, high = int(values.min()), int(values.max())
        if high >= limit or low < -limit:
            raise DataError(
                f"input {slot.name!r} indexes a table of {limit:,} rows, but {origin} holds the "
                f"index {high if high >= limit else low}. Use this model's own tokenizer or ids."
            )
    return np.require(values.reshape(shape), requirements=["C", "W", "A"])


def _cast(slot: Slot, values: Array, origin: str) -> Array:
    if slot.dtype.hasobject:
        texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.flat]
        return np.array([str(text) for text in texts], object).reshape(values.shape)
    with np.errstate(all="ignore"):
        cast = values.astype(slot.dtype)
    changed = np.isfinite(values) & ~np.isfinite(cast) if is_float(slot.dtype) else cast != values
    if changed.any():
        raise DataError(
            f"input {slot.name!r} wants {slot.dtype}, but {origin} holds the value "
            f"{values[changed].flat[0]}, which that type cannot hold. Scale or mend the data."
        )
    return cast
