"""A tensor as small indices into a table of levels, and what that costs in bytes."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qanalyze.codecs.bitpack import packed_length
from qanalyze.metrics.figures import Array

TABLE_BITS = (8, 16, 32)
CHUNK = 1 << 18
"""Elements handled at once where a whole tensor's temporaries would be large."""


@dataclass(frozen=True)
class Codebook:
    """Levels as they are stored: float32, float16, or uint8 meaning (stored + offset) × scale."""

    stored: Array
    """One row of sorted levels for each group."""
    offset: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, levels: Array, bits: int = 32) -> Self:
        """Round levels, a vector or one row for each group, to `bits` bits. Zero stays exact."""
        rows = np.atleast_2d(levels)
        if bits == 32:
            return cls(rows.astype(np.float32))
        if bits == 16:
            return cls(saturate(rows, np.dtype(np.float16)))
        low, high = float(rows.min()), float(rows.max())
        step = max((high - low) / 255, max(abs(low), abs(high)) * 2.0**-22, 2.0**-126)
        scale = float(np.float32(step))
        offset = float(round(low / scale))
        return cls(np.clip(np.rint(rows / scale) - offset, 0, 255).astype(np.uint8), offset, scale)

    @property
    def levels(self) -> Array:
        """The float32 levels, one row for each group."""
        values = self.stored.astype(np.float32)
        if self.stored.dtype == np.uint8:
            return (values + np.float32(self.offset)) * np.float32(self.scale)
        return values

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes + 8 * (self.stored.dtype == np.uint8)


@dataclass(frozen=True)
class Coded:
    """A tensor coded with a codebook.

    Decoding works in float32, in this order: look the indices up, fill in the special value,
    multiply by each scale, put in the outliers, and cast to `dtype`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    bits: int
    table: Codebook
    indices: Array
    """uint8, flat in C order. A sparse tensor has one only where its flag is set."""
    flags: Array | None = None
    """Sparse only: a flat bool for each element, False where it is the special value."""
    special: float = 0.0
    groups: Array | None = None
    """Dense only: for each slice along axis 0, the uint8 row of the table that it uses.

    Only a tensor that was read from an archive of an earlier release has them.
    """
    scales: tuple[Array, ...] = ()
    """Factors of the tensor's rank that broadcast against it."""
    outlier_positions: Array | None = None
    """Rising flat positions of the values that are stored apart."""
    outlier_values: Array | None = None
    radix: int | None = None
    """A bound on the indices below 2**bits, for a container that stores fractions of a bit."""
    trellis: tuple[int, int, int] | None = None
    """Dense only: the tensor as [before, length, after], where the indices follow the trellis
    (`trellis.py`) along `length`. The table then has up to twice the levels of `bits` or `radix`.
    """

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sparse(self) -> bool:
        return self.flags is not None

    @property
    def outliers(self) -> int:
        return 0 if self.outlier_positions is None else self.outlier_positions.size

    @property
    def clusters(self) -> int:
        """The levels that one element can take, the special value included."""
        return int(self.table.stored.shape[1]) + self.sparse

    @property
    def nbytes(self) -> int:
        """The bytes of the packed arrays, without any container."""
        parts = [self.groups, *self.scales, self.outlier_values]
        extras = sum(part.nbytes for part in parts if part is not None) + 2 * self.outliers
        stored = self.indices.size if self.sparse else None
        return payload_bytes(self.size, self.bits, self.table, stored) + extras

    def decode(self) -> Array:
        """The tensor's values, in its own shape and type."""
        levels = self.table.levels
        if self.groups is None:
            found = look_up(levels[0], self.indices)
        else:
            found = np.empty(self.indices.size, np.float32)
            rows, out = self.indices.reshape(self.shape[0], -1), found.reshape(self.shape[0], -1)
            for group, table in enumerate(levels):
                out[self.groups == group] = table[rows[self.groups == group]]
        if self.flags is not None:
            stored, found = found, np.full(self.size, self.special, np.float32)
            found[self.flags] = stored
        values = found.reshape(self.shape)
        for scale in self.scales:
            values *= scale.astype(np.float32)
        if self.outlier_positions is not None:
            found[self.outlier_positions] = self.outlier_values
        return values.astype(self.dtype, copy=False)


def index_bits(levels: int, trellis: bool) -> int:
    """The whole bits that an element needs for a table of so many levels."""
    return max((levels - 1).bit_length() - trellis, 1)


def payload_bytes(size: int, bits: int, table: Codebook, stored: int | None = None) -> int:
    """The bytes of a plain codebook: dense, or sparse with `stored` indices."""
    if stored is None:
        return packed_length(size, bits) + table.nbytes
    return packed_length(size, 1) + packed_length(stored, bits) + table.nbytes + 4


def saturate(values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats as the nearest values that `dtype` holds."""
    if dtype.kind == "b":
        return np.asarray(values >= 0.5)
    if dtype.kind == "f":
        top = float(min(np.finfo(dtype).max, np.finfo(values.dtype).max))
        return np.asarray(np.clip(values, -top, top), dtype)
    info = np.iinfo(dtype)
    top = info.max if info.bits < 64 else np.nextafter(float(info.max), 0)
    return np.asarray(np.clip(np.rint(np.nan_to_num(values.astype(float))), info.min, top), dtype)


def look_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, in chunks: numpy would first widen all the indices to 64 bits."""
    values = np.empty(indices.size, table.dtype)
    for start in range(0, indices.size, CHUNK):
        values[start : start + CHUNK] = table.take(indices[start : start + CHUNK])
    return values


def peak(values: Array) -> float:
    """The largest magnitude, without a copy."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def suits_half(values: Array) -> bool:
    """Whether the largest magnitude lies well within the range of float16."""
    return 1e-2 < peak(values) < 1e4


def signal_and_noise(original: Array, decoded: Array) -> tuple[float, float]:
    """Σx² and Σ(x − y)² in float64, without a float64 copy of either tensor."""
    x, y = original.reshape(-1), decoded.reshape(-1)
    signal = noise = 0.0
    for start in range(0, x.size, CHUNK):
        part = x[start : start + CHUNK].astype(np.float64)
        signal += float(np.einsum("i,i", part, part))
        part -= y[start : start + CHUNK].astype(np.float64)
        noise += float(np.einsum("i,i", part, part))
    return signal, noise
