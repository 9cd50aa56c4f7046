"""Encoding and decoding whole records."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qanalyze.codecs import frame
from qanalyze.codecs.frame import Buffer, Reader, TensorType
from qanalyze.codecs.wire.options import CodecState
from qanalyze.codecs.wire.table import BY_NUMBER, CODECS, Codec, Spec, parse_spec
from qanalyze.errors import DataError, FormatError
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class Header:
    """What a record says about itself."""

    version: int
    codec: str
    """`none` when the codec that was asked for stored the tensor raw."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    """The length of the whole record, so the next one starts here."""


def encode(array: ArrayLike, codec: str) -> bytes:
    """Encode an array with a codec such as "topk:ratio=0.01". The array is not changed."""
    return encode_step(as_tensor(array), parse_spec(codec), CodecState())


def decode(data: Buffer) -> Array:
    """The array that one record holds, in its original shape and type."""
    view = _view(data)
    codec, layout, payload, length = _open(view)
    if length < len(view):
        raise FormatError(
            f"{len(view) - length} bytes follow the encoded tensor. To read several from one "
            "buffer, use decode_all()."
        )
    return _read(codec, layout, payload)


def decode_all(data: Buffer) -> Iterator[Array]:
    """The arrays of records that were joined end to end, in turn."""
    view = _view(data)
    while len(view):
        codec, layout, payload, length = _open(view)
        yield _read(codec, layout, payload)
        view = view[length:]


def describe(data: Buffer) -> Header:
    """Check the first record in `data` and return its header, without decoding it."""
    codec, layout, _, length = _open(_view(data))
    return Header(frame.VERSION, codec.name, layout.shape, layout.dtype, length)


def as_tensor(array: ArrayLike) -> Array:
    """A read-only array in C order and native byte order, copied only if it must be."""
    try:
        found = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"cannot encode this {type(array).__name__}: {error}") from error
    dtype = found.dtype.newbyteorder("=") if found.dtype.kind in "fiub" else None
    if dtype is None or dtype not in frame.DTYPES:
        raise DataError(
            f"cannot encode values of type {found.dtype}. Convert them to float16, float32, "
            "float64, an integer type or bool."
        )
    if frame.too_large(found.shape, dtype.itemsize):
        raise DataError(
            f"a tensor of shape {list(found.shape)} is past the limit of {frame.LIMIT}. "
            "Encode it in parts."
        )
    tensor = np.asarray(found, dtype, order="C").view()
    tensor.flags.writeable = False
    return tensor


def encode_step(tensor: Array, spec: Spec, state: CodecState) -> bytes:
    """Encode what `as_tensor` gave, reading and updating the tensor's `state`."""
    codec = spec.codec
    if codec.finite_first:
        frame.check_finite(tensor, codec.name)
    with np.errstate(all="ignore"):
        payload = codec.write(tensor, spec.options, state) if tensor.size else None
    if payload is None:
        codec, payload = CODECS["none"], [frame.raw(tensor)]
    state.steps += 1
    return frame.write_record(codec.number, TensorType(tensor.shape, tensor.dtype), payload)


def _view(data: Buffer) -> memoryview:
    try:
        return memoryview(data).cast("B")
    except TypeError:
        raise FormatError(
            f"an encoded tensor is bytes, but this is a {type(data).__name__}. "
            "Pass the bytes that encode() returned."
        ) from None


def _open(view: memoryview) -> tuple[Codec, TensorType, Reader, int]:
    number, layout, payload, length = frame.read_record(view)
    if number not in BY_NUMBER:
        raise FormatError(
            f"the encoded tensor uses codec number {number}, which this qanalyze does not know. "
            "Upgrade qanalyze."
        )
    if number and not layout.size:
        frame.corrupt("it is empty, yet not stored raw")
    return BY_NUMBER[number], layout, payload, length


def _read(codec: Codec, layout: TensorType, payload: Reader) -> Array:
    try:
        with np.errstate(all="ignore"):
            values = codec.read(payload, layout)
    except MemoryError:
        raise FormatError(
            f"the encoded tensor has the shape {list(layout.shape)}, which does not fit in memory."
        ) from None
    if payload.left:
        frame.corrupt(f"{payload.left} bytes of it belong to nothing")
    return values.reshape(layout.shape)
