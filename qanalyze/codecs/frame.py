"""The record that surrounds every codec's payload, and the reading of untrusted bytes."""

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from qanalyze import limits
from qanalyze.codecs.bitpack import pack_bits, packed_length, unpack_bits
from qanalyze.errors import DataError, FormatError
from qanalyze.metrics.figures import Array

MAGIC = b"QAT"
VERSION = 1
DTYPES = tuple(np.dtype(code) for code in "f4 f2 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split())  # noqa: SIM905
"""A type's place in this list is its number in the bytes."""

_FREE_BYTES = 2**24
_MOST_EXPANSION = 2**16

Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True)
class TensorType:
    """The shape and type that a payload decodes to."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix(self) -> tuple[int, int]:
        """The tensor seen as (dimension 0, the rest)."""
        return (self.shape[0], math.prod(self.shape[1:])) if self.shape else (1, 1)


class Reader:
    """A cursor that checks each length against the bytes that are really there."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self.at = 0

    @property
    def left(self) -> int:
        return len(self._data) - self.at

    def take(self, count: int) -> memoryview:
        if count > self.left:
            raise FormatError(
                f"the encoded tensor is cut short or corrupt: it calls for {count} more bytes, "
                f"but {self.left} are left. Send or encode it again."
            )
        self.at += count
        return self._data[self.at - count : self.at]

    def number(self, what: str, most: int = 2**64 - 1) -> int:
        """A varint that may not exceed `most`."""
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                break
        else:
            corrupt(f"its {what} never ends")
        if value > most:
            corrupt(f"its {what} is {value}, but can be at most {most}")
        return value

    def array(self, dtype: DTypeLike, count: int) -> Array:
        """A read-only view of `count` little-endian values."""
        stored = np.dtype(dtype).newbyteorder("<")
        values = np.frombuffer(self.take(count * stored.itemsize), stored)
        return values.view(np.uint8) != 0 if stored.kind == "b" else values

    def finite(self, dtype: DTypeLike, count: int) -> Array:
        values = self.array(dtype, count)
        if not np.isfinite(values).all():
            corrupt("a table or scale in it is not finite")
        return values

    def integers(self, bits: int, count: int, dtype: DTypeLike) -> Array:
        """What `packed` wrote."""
        whole, rest = divmod(bits, 8)
        planes = [self.array(np.uint8, count) for _ in range(whole)]
        if rest:
            planes.append(unpack_bits(self.take(packed_length(count, rest)), rest, count))
        values = planes.pop().astype(dtype) if planes else np.zeros(count, dtype)
        for plane in reversed(planes):
            values <<= 8
            values |= plane
        return values


def corrupt(found: str) -> NoReturn:
    raise FormatError(f"the encoded tensor is corrupt: {found}. Send or encode it again.")


def varints(*values: int) -> bytes:
    """Unsigned numbers at seven bits a byte, lowest first; the top bit means that more follow."""
    out = bytearray()
    for value in values:
        while value > 127:
            out.append(value & 127 | 128)
            value >>= 7
        out.append(value)
    return bytes(out)


def raw(values: Array) -> memoryview:
    """The values in C order, little-endian."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1)
    return flat.view(np.uint8).data


def packed(values: Array, bits: int) -> list[Buffer]:
    """The low `bits` bits of integers: a plane for each whole byte, then the rest bit-packed."""
    whole, rest = divmod(bits, 8)
    planes: list[Buffer] = [raw((values >> 8 * at).astype(np.uint8)) for at in range(whole)]
    if rest:
        planes.append(raw(pack_bits((values >> 8 * whole).astype(np.uint8) & 2**rest - 1, rest)))
    return planes


def write_record(codec: int, layout: TensorType, payload: Sequence[Buffer]) -> bytes:
    """Put the header before a payload, and the checksum after it."""
    length = sum(len(part) for part in payload)
    fields = (VERSION, codec, DTYPES.index(layout.dtype), len(layout.shape), *layout.shape, length)
    parts = [MAGIC, varints(*fields), *payload, bytes(_padding(layout, length))]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, struct.pack("<I", checksum)])


def read_record(data: memoryview) -> tuple[int, TensorType, Reader, int]:
    """Check the first record, and give its codec, its layout, its payload and its length."""
    reader = Reader(data)
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise FormatError(
            f"this is not an encoded tensor: it starts with {bytes(data[:3])!r}, not {MAGIC!r}. "
            "Pass the bytes that encode() returned."
        )
    reader.take(len(MAGIC))
    version = reader.number("version")
    if version != VERSION:
        raise FormatError(
            f"the encoded tensor has format version {version}, but this qanalyze reads version "
            f"{VERSION}. Upgrade qanalyze, or encode it again if it is corrupt."
        )
    codec, dtype = reader.number("codec"), DTYPES[reader.number("type", len(DTYPES) - 1)]
    rank = reader.number("rank", limits.MAX_RANK)
    layout = TensorType(tuple(reader.number("dimension") for _ in range(rank)), dtype)
    if too_large(layout.shape, dtype.itemsize):
        corrupt(f"it claims the shape {list(layout.shape)}, past the limit of {LIMIT}")
    payload = reader.take(reader.number("length"))
    if _padding(layout, len(payload)) > reader.left:
        corrupt(f"it claims the shape {list(layout.shape)}, too large for its {len(data)} bytes")
    reader.take(_padding(layout, len(payload)))
    checksum = zlib.crc32(data[: reader.at])
    if struct.unpack("<I", reader.take(4))[0] != checksum:
        corrupt("its checksum does not match")
    return codec, layout, Reader(payload), reader.at


LIMIT = f"{limits.MAX_TENSOR_BYTES >> 30} GiB and {limits.MAX_RANK} dimensions"


def too_large(shape: Sequence[int], itemsize: int) -> bool:
    """Whether a shape is past the limits. An empty tensor's other dimensions count too."""
    return (
        len(shape) > limits.MAX_RANK
        or math.prod(max(size, 1) for size in shape) * itemsize > limits.MAX_TENSOR_BYTES
    )


def _padding(layout: TensorType, length: int) -> int:
    """Zeros that bound how far a record can expand, so a few bytes cannot claim gigabytes."""
    least = (layout.size * layout.dtype.itemsize - _FREE_BYTES) // _MOST_EXPANSION
    return max(least - length, 0)


def check_finite(array: Array, codec: str) -> None:
    """Refuse NaN and infinity by name."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return
    bad = np.flatnonzero(~np.isfinite(array))
    name = "NaN" if np.isnan(array.flat[bad[0]]) else "infinity"
    index = [int(at) for at in np.unravel_index(bad[0], array.shape)]
    raise DataError(
        f"{codec} cannot encode {name}, which the tensor holds at {index} ({bad.size} of "
        f"{array.size} values are not finite). Replace them, or use the codec 'none'."
    )
