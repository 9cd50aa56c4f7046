"""Which elements a sparse tensor keeps: stored as a bitmap or gaps, or drawn from a seed."""

import numpy as np

from qanalyze.codecs.bitpack import packed_length
from qanalyze.codecs.frame import Buffer, Reader, corrupt, packed, varints
from qanalyze.metrics.figures import Array

_ROUNDS = 6
_GOLDEN = 0x9E3779B97F4A7C15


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
