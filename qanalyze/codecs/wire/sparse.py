"""The codecs that keep some elements exactly and drop the rest."""

import numpy as np

from qanalyze.codecs.bitpack import packed_length
from qanalyze.codecs.frame import (
    Buffer,
    Reader,
    TensorType,
    check_finite,
    corrupt,
    packed,
    raw,
    varints,
)
from qanalyze.codecs.wire import select, staging
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.metrics.figures import Array

_ROUNDS = 6
_GOLDEN = 0x9E3779B97F4A7C15


def write_topk(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    return _entries(tensor, select.largest(select.keys(tensor), options.kept(tensor.size)), "topk")


def write_gaussiank(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    return _entries(tensor, select.gaussian_k(select.keys(tensor), options), "gaussiank")


def write_sidco(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    return _entries(tensor, staging.sidco(select.keys(tensor), options, state), "sidco")


def read_entries(payload: Reader, layout: TensorType) -> Array:
    return _scatter(payload, read_positions(payload, layout.size), layout.size, 1, layout)


def write_randomk(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    # Each step of a stream draws anew, or error feedback would never deliver the rest.
    seed, count = (options.seed + state.steps) % 2**64, options.kept(tensor.size)
    positions = seeded_positions(seed, count, tensor.size)
    return [varints(seed, count), raw(tensor.reshape(-1)[positions])]


def read_randomk(payload: Reader, layout: TensorType) -> Array:
    seed = payload.number("seed")
    count = payload.number("entry count", min(layout.size, payload.left))
    return _scatter(payload, seeded_positions(seed, count, layout.size), layout.size, 1, layout)


def write_rows(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    matrix = tensor.reshape(TensorType(tensor.shape, tensor.dtype).matrix)
    rows, count = np.flatnonzero(matrix.any(axis=1)), options.kept(len(matrix))
    if rows.size > count:
        # float64 is scaled first, as its squares can overflow.
        wide = matrix / np.abs(matrix).max() if matrix.dtype == np.float64 else matrix
        norms = np.einsum("ij,ij->i", wide, wide, dtype=np.float64)
        rows = select.largest(select.keys(norms), count)
    return [*write_positions(rows), raw(matrix[rows])]


def read_rows(payload: Reader, layout: TensorType) -> Array:
    rows, columns = layout.matrix
    return _scatter(payload, read_positions(payload, rows), rows, columns, layout)


def _entries(tensor: Array, positions: Array, codec: str) -> list[Buffer]:
    kept = tensor.reshape(-1)[positions]
    if not np.isfinite(kept).all():
        check_finite(tensor, codec)
    return [*write_positions(positions), raw(kept)]


def _scatter(payload: Reader, kept: Array, rows: int, columns: int, layout: TensorType) -> Array:
    stored = payload.array(layout.dtype, kept.size * columns)
    values = np.zeros((rows, columns), layout.dtype)
    values[kept] = stored.reshape(kept.size, columns)
    return values


def write_positions(positions: Array) -> list[Buffer]:
    """Rising positions as Rice-coded gaps: the low bits packed, and the rest in unary.

    With no low bits, the unary part is the plain bitmap. So the cheapest width is never worse.
    """
    gaps = np.diff(positions, prepend=-1) - 1

    def cost(width: int) -> int:
        unary = int((gaps >> width).sum()) + gaps.size
        return packed_length(gaps.size, width) + packed_length(unary, 1)

    near = (int(gaps.sum()) // max(gaps.size, 1)).bit_length()
    width = min(sorted({0, *range(max(near - 2, 0), near + 1)}), key=cost)
    marks = np.cumsum((gaps >> width) + 1)
    unary = np.zeros(int(marks[-1]) if marks.size else 0, np.uint8)
    unary[marks - 1] = 1
    return [varints(gaps.size, width, unary.size), *packed(gaps, width), *packed(unary, 1)]


def read_positions(payload: Reader, size: int) -> Array:
    """What `write_positions` wrote, checked to lie below `size`."""
    count = payload.number("entry count", min(size, 8 * payload.left))
    width = payload.number("gap width", size.bit_length())
    length = payload.number("bitmap length", (size >> width) + count)
    low = payload.integers(width, count, np.int64)
    marks = np.flatnonzero(payload.integers(1, length, np.uint8).view(bool))
    if marks.size != count:
        corrupt(f"it marks {marks.size} positions for {count} entries")
    steps = ((np.diff(marks, prepend=-1) - 1) << width | low) + 1
    if steps.sum(dtype=np.float64) > size:
        corrupt(f"a position in it lies past its {size} elements")
    return np.asarray(np.cumsum(steps) - 1)


def seeded_positions(seed: int, count: int, size: int) -> Array:
    """The first `count` places of a shuffle of range(size), in time that follows `count`.

    The shuffle is a Feistel network of our own, so no library's version can change it.
    """
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = np.uint64(2 ** int(half) - 1)
    keys = _mix(np.array([(seed + _GOLDEN * (n + 1)) % 2**64 for n in range(_ROUNDS)], np.uint64))
    places = np.arange(count, dtype=np.uint64)
    pending = np.arange(count)
    while pending.size:  # a place past the end goes through the network again
        left, right = places[pending] >> half, places[pending] & mask
        for key in keys:
            left, right = right, left ^ _mix(right + key) & mask
        places[pending] = moved = left << half | right
        pending = pending[moved >= size]
    return places.view(np.int64)


def _mix(words: Array) -> Array:
    """SplitMix64's output function, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words
