"""A coded tensor as bytes, with its indices entropy-coded.

Rows and columns are classed by how widely their indices spread. An element's context is the sum
of its two classes, and each context has its own symbol frequencies.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from qanalyze import limits
from qanalyze.codecs.coded import Codebook, Coded, index_bits
from qanalyze.codecs.frame import Reader, corrupt, raw, too_large, varints
from qanalyze.codecs.trellis import SUBSETS, doubled, halved
from qanalyze.errors import MachineError
from qanalyze.metrics.figures import Array

_DTYPES = tuple(np.dtype(code) for code in ("f4", "f2", "f8", "u1", "u2", "u4", "u8"))
_CLASSES_PER_OCTAVE = 3
_MOST_CLASS = 15
_LEAST_CLASSED = 48  # elements in a row or column whose class is worth storing
_LEAST_CONTEXT = 64  # elements per symbol below which more contexts cost more than they save
_BLOCK = 1 << 22
_MOST_SYMBOLS = 257
_SPARSE, _TRELLIS = 1, 2  # the forms after the dense one
_SIDE_BYTES = 1 << 20  # the side information may inflate to this, plus 16 for each element


def range_coder() -> Any:
    """The package `constriction`, which is not installed on every platform."""
    try:
        import constriction
    except ImportError as error:
        raise MachineError(
            "a .qnz archive needs the package constriction, which is not installed. It has no "
            "build for Linux or Windows on ARM: there, use a compressed .onnx file, or run "
            "`qanalyze decompress` on another machine. Elsewhere, run `pip install constriction`."
        ) from error
    return constriction


def encode_coded(coded: Coded) -> bytes:
    """The tensor's description, its deflated side information and its range-coded symbols."""
    constriction = range_coder()
    symbols = _symbols(coded)
    count = coded.clusters // 2 if coded.trellis else coded.clusters
    rows, columns = _classes(symbols, count)
    codes = _frequency_codes(_counts(symbols, rows, columns, count))
    encoder = constriction.stream.queue.RangeEncoder()
    for block, chosen, model in _runs(rows, columns, codes):
        encoder.encode(symbols[block][chosen].astype(np.int32), model)
    gaps = np.diff(np.asarray(coded.outlier_positions if coded.outliers else [0]), prepend=0)
    none = np.zeros(0, np.uint8)
    arrays = [
        np.array([coded.table.offset, coded.table.scale, coded.special], np.float32),
        coded.table.stored,
        none if coded.groups is None else coded.groups,
        gaps.astype(np.min_scalar_type(gaps.max())) if coded.outliers else none,
        none if coded.outlier_values is None else coded.outlier_values,
        rows,
        columns,
        codes,
        *coded.scales,
    ]
    side = zlib.compress(b"".join(map(_array_bytes, arrays)), 9, -zlib.MAX_WBITS)
    words = encoder.get_compressed()
    head = _layout_bytes(coded.dtype, coded.shape)
    checksum = zlib.crc32(raw(symbols))
    form = (_TRELLIS, *coded.trellis) if coded.trellis else (coded.sparse,)
    head += varints(*form, len(coded.scales), checksum, len(side), words.size)
    return b"".join([head, side, raw(words)])


def decode_coded(reader: Reader) -> Coded:
    """Read what `encode_coded` wrote, trusting none of it."""
    dtype, shape = _read_layout(reader)
    size = math.prod(shape)
    if dtype.kind != "f" or not shape or not size:
        corrupt(f"it claims to be {dtype} {list(shape)}")
    form = reader.number("form", _TRELLIS)
    sides = [reader.number("dimension") for _ in range(3 * (form == _TRELLIS))]
    sparse, factors = form == _SPARSE, reader.number("count of scales", 2)
    checksum, side_bytes, word_count = (reader.number(what) for what in ("sum", "length", "length"))
    side = Reader(_inflate(reader.take(side_bytes), _SIDE_BYTES + 16 * size))
    numbers, stored, groups, gaps, values, rows, columns, codes, *scales = (
        _read_array(side) for _ in range(8 + factors)
    )
    tables, levels = stored.shape if stored.ndim == 2 else (0, 0)
    count = levels // 2 if sides else levels + sparse
    positions = np.cumsum(gaps, dtype=np.float64)
    consistent = (
        numbers.shape == (3,)
        and all(a.dtype == np.uint8 for a in (groups, rows, columns, codes))
        and 0 < levels <= 256
        and tables > 0
        and groups.shape in ((0,), () if sparse else shape[:1])
        and groups.max(initial=0) < tables
        and gaps.dtype.kind == "u"
        and gaps.shape == values.shape == (gaps.size,)
        and positions.max(initial=0) < size
        and (rows.shape, columns.shape) == tuple((length,) for length in _matrix(shape))
        and max(rows.max(), columns.max()) <= _MOST_CLASS
        and codes.shape == (int(rows.max()) + int(columns.max()) + 1, max(count, 2))
        and (not sides or (math.prod(sides) == size and levels % SUBSETS == 0))
        and all(s.ndim == len(shape) and _fits(s.shape, shape) for s in scales)
    )
    if not consistent:
        corrupt("its parts do not fit together")
    symbols = _decode_symbols(reader.array(np.uint32, word_count), rows, columns, codes)
    if zlib.crc32(raw(symbols)) != checksum or symbols.max() >= count:
        corrupt("its indices do not decode to their checksum")
    flat = (doubled(symbols.reshape(sides), levels) if sides else symbols).reshape(-1)
    return Coded(
        shape,
        dtype,
        index_bits(levels, bool(sides)),
        Codebook(stored, float(numbers[0]), float(numbers[1])),
        (flat[flat > 0] - 1 if sparse else flat).astype(np.uint8, copy=False),
        flags=flat > 0 if sparse else None,
        special=float(numbers[2]),
        groups=groups if groups.size else None,
        scales=tuple(scales),
        outlier_positions=positions.astype(np.int64) if gaps.size else None,
        outlier_values=values if gaps.size else None,
        trellis=(sides[0], sides[1], sides[2]) if sides else None,
    )


def symbol_bits(symbols: Array, count: int) -> float:
    """The bits for each element that a matrix of symbols below `count` would be coded in."""
    counts = _counts(symbols, *_classes(symbols, count), count)
    shares = np.maximum(counts, 1) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return float(-(counts * np.log2(shares)).sum() / symbols.size)


def _matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """A shape as (its first axis that is longer than 1, the rest)."""
    rows = next((length for length in shape if length > 1), 1)
    return rows, math.prod(shape) // rows


def _symbols(coded: Coded) -> Array:
    """The indices as a matrix. In a sparse tensor, 0 is the special value and the rest move up."""
    if coded.trellis:
        return halved(coded.indices, coded.clusters).reshape(_matrix(coded.shape))
    if coded.flags is None:
        return coded.indices.reshape(_matrix(coded.shape))
    symbols: Array = np.zeros(coded.size, _symbol_type(coded.clusters))
    symbols[coded.flags] = coded.indices.astype(symbols.dtype) + 1
    return symbols.reshape(_matrix(coded.shape))


def _symbol_type(count: int) -> type:
    return np.uint16 if count == _MOST_SYMBOLS else np.uint8


def _blocks(rows: int, columns: int) -> Iterator[slice]:
    step = max(_BLOCK // columns, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _classes(symbols: Array, count: int) -> tuple[Array, Array]:
    """For each row and each column, the logarithm of its mean distance from the usual symbol."""
    by_row, by_column = np.zeros(len(symbols)), np.zeros(symbols.shape[1])
    usual = np.int16(np.median(symbols.reshape(-1)[:: symbols.size // 4096 | 1]))
    for block in _blocks(*symbols.shape):
        distance = np.abs(symbols[block].astype(np.int16) - usual)
        by_row[block] = distance.sum(axis=1)
        by_column += distance.sum(axis=0)
    classes = []
    for totals in (by_row, by_column):
        steps = np.rint(_CLASSES_PER_OCTAVE * np.log2((totals + 1) / (totals.mean() + 1)))
        steps = np.clip(steps, -(_MOST_CLASS + 1) // 2, _MOST_CLASS // 2)
        if symbols.size < _LEAST_CLASSED * totals.size or symbols.size < _LEAST_CONTEXT * count:
            steps[:] = 0
        classes.append((steps - steps.min()).astype(np.uint8))
    return classes[0], classes[1]


def _counts(symbols: Array, rows: Array, columns: Array, count: int) -> Array:
    """[contexts, symbols]. The coder wants two symbols at least."""
    count = max(count, 2)
    counts = np.zeros((int(rows.max()) + int(columns.max()) + 1) * count, np.int64)
    for block in _blocks(*symbols.shape):
        keys = (rows[block, None] + columns).astype(np.uint16) * np.uint16(count) + symbols[block]
        counts += np.bincount(keys.reshape(-1), minlength=counts.size)
    return counts.reshape(-1, count)


def _frequency_codes(counts: Array) -> Array:
    """Counts as tiny floats, with two bits of mantissa. 0 stands for none."""
    mantissa, exponent = np.frexp(counts.astype(np.float64))
    codes = 4 * exponent + np.rint(8 * mantissa - 4)
    return np.where(counts > 0, codes, 0).astype(np.uint8)


def _runs(rows: Array, columns: Array, codes: Array) -> Iterator[tuple[slice, Array, Any]]:
    """In the order of coding: a block of rows, which of its elements, and their model."""
    constriction = range_coder()
    weights = np.where(codes > 0, np.ldexp(4.0 + codes % 4, codes // 4), 0)
    models = {
        context: constriction.stream.model.Categorical(row, perfect=False)
        for context, row in enumerate(weights)
        if row.any()
    }
    for block in _blocks(rows.size, columns.size):
        contexts = rows[block, None] + columns
        for context, model in models.items():
            yield block, contexts == context, model


def _decode_symbols(words: Array, rows: Array, columns: Array, codes: Array) -> Array:
    constriction = range_coder()
    symbols: Array = np.zeros((rows.size, columns.size), _symbol_type(codes.shape[1]))
    try:
        decoder = constriction.stream.queue.RangeDecoder(words.astype(np.uint32))
        for block, chosen, model in _runs(rows, columns, codes):
            symbols[block][chosen] = decoder.decode(model, int(np.count_nonzero(chosen)))
    except (AssertionError, ValueError):
        corrupt("its indices cannot be decoded")
    return symbols


def _layout_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return varints(_DTYPES.index(dtype), len(shape), *shape)


def _read_layout(reader: Reader) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype = _DTYPES[reader.number("type", len(_DTYPES) - 1)]
    shape = tuple(reader.number("dimension") for _ in range(reader.number("rank", limits.MAX_RANK)))
    if too_large(shape, dtype.itemsize):
        corrupt(f"it claims the shape {list(shape)}, past the limit on a tensor's size")
    return dtype, shape


def _array_bytes(array: Array) -> bytes:
    """Byte planes, lowest first: they deflate better than whole numbers."""
    planes = np.frombuffer(raw(array), np.uint8).reshape(-1, array.itemsize).T
    return _layout_bytes(array.dtype, array.shape) + planes.tobytes()


def _read_array(reader: Reader) -> Array:
    dtype, shape = _read_layout(reader)
    planes = reader.array(np.uint8, math.prod(shape) * dtype.itemsize).reshape(dtype.itemsize, -1)
    array = np.frombuffer(planes.T.tobytes(), dtype.newbyteorder("<")).reshape(shape)
    if not np.isfinite(array).all():
        corrupt("a table or scale in it is not finite")
    return array


def _inflate(data: memoryview, most: int) -> memoryview:
    try:
        return memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most))
    except zlib.error:
        corrupt("its side information cannot be inflated")


def _fits(part: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return all(size in (1, length) for size, length in zip(part, shape, strict=True))
