"""Finding the largest magnitudes without sorting: thresholds, and the pass that applies them.

NaN and infinity count as the largest, so a caller finds them among the few values selected.
"""

import math
from statistics import NormalDist

import numpy as np

from qanalyze.codecs.wire.options import Options
from qanalyze.jit import kernel, vector_kernel
from qanalyze.metrics.figures import Array

_MOST_PROBES = 8
_SAMPLE_HITS = 400  # of the wanted elements in a sample: their count is then known to about 5%
_MOST_FITTED_WHOLE = 2**21
_FITTED_SAMPLE = 2**17
_BLOCK = 2048


def keys(tensor: Array) -> Array:
    """The values, flat and read-only, in one of the two types that the kernels take."""
    kind = np.float32 if np.can_cast(tensor.dtype, np.float32) else np.float64
    flat = tensor.reshape(-1).astype(kind, copy=False).view()
    flat.flags.writeable = False
    return flat


def sample(values: Array, count: int, least: int = 1) -> Array:
    """Evenly spaced values: `least` or more, and a few hundred of the `count` largest."""
    stride = max(min(count // _SAMPLE_HITS, values.size // least), 1)
    while math.gcd(stride, values.size) > 1:  # or it would keep to a few columns
        stride -= 1
    return keys(np.ascontiguousarray(values[::stride]))


def fitted_part(values: Array, count: int) -> Array:
    """What a distribution is fitted to: every value, or a sample if there are millions."""
    return values if values.size <= _MOST_FITTED_WHOLE else sample(values, count, _FITTED_SAMPLE)


def largest(values: Array, count: int) -> Array:
    """The rising positions of the `count` largest nonzero magnitudes. The first of equals wins."""
    if 8 * _SAMPLE_HITS <= count <= values.size // 8:
        threshold = _quantile(sample(values, count), 1.3 * count / values.size)
        candidates = above(values, threshold, 2 * count)
        if candidates.size >= count:
            return candidates[_largest_of(np.abs(values[candidates]), count)]
    return _largest_of(np.abs(values), count)


def above(values: Array, threshold: float, room: int) -> Array:
    """The rising positions of magnitudes above `threshold`. `room` is a guess at their count."""
    positions, found = _probe(values, threshold, room)
    return positions if found <= room else _probe(values, threshold, found)[0]


def gaussian_k(values: Array, options: Options) -> Array:
    """The positions above the threshold that a normal fit gives, refined to about k."""
    count = options.kept(values.size)
    part = fitted_part(values, count)
    total, squares = _signed_sums(part)
    mean = total / part.size
    spread = math.sqrt(max(0.0, squares / part.size - mean * mean))
    threshold = abs(mean) + spread * normal_tail(options.ratio)
    if part.size < values.size:  # refining on the sample first saves passes over all
        expected = _probe(part, threshold, 0)[1] / (options.ratio * part.size)
        if not 0.8 <= expected <= 1.2:
            threshold = _quantile(part, options.ratio)
    return _refine(values, threshold, count)


def normal_tail(ratio: float) -> float:
    """The magnitude that a standard normal value passes with probability `ratio`."""
    return -NormalDist().inv_cdf(max(ratio / 2, 1e-300))


def _refine(values: Array, threshold: float, count: int) -> Array:
    """Move `threshold` until 2/3 to 4/3 of `count` pass.

    The second try is a sample's quantile, and later ones halve a bracket, so it cannot oscillate.
    Where ties leave no such threshold, the selection is exact.
    """
    least, most = -(-2 * count // 3), 4 * count // 3
    low, high = 0.0, math.inf
    for attempt in range(_MOST_PROBES):
        positions, found = _probe(values, threshold, most)
        if least <= found <= most or (found < least and threshold == 0):
            return positions
        if math.isfinite(threshold):
            low, high = (threshold, high) if found > most else (low, threshold)
        if attempt == 0:
            threshold = _quantile(sample(values, count), count / values.size)
        else:
            threshold = (low + high) / 2 if high < math.inf else 2 * low
    return largest(values, count)


def bound(values: Array, threshold: float) -> np.floating:
    """The value of the keys' type that the same magnitudes exceed as exceed `threshold`."""
    near = values.dtype.type(min(max(0.0, threshold), float(np.finfo(values.dtype).max)))
    found: np.floating = np.nextafter(near, 0 * near) if float(near) > threshold > 0 else near
    return found


def _probe(values: Array, threshold: float, room: int) -> tuple[Array, int]:
    positions = np.empty(min(room, values.size) + 8, np.int64)
    found = _gather(values, bound(values, threshold), positions)
    return positions[:found], found


def _quantile(values: Array, share: float) -> float:
    """The magnitude that `share` of the values exceed."""
    at = values.size - 1 - round(share * values.size)
    return float(np.partition(np.abs(values), at)[at]) if at >= 0 else 0.0


def _largest_of(magnitudes: Array, count: int) -> Array:
    edge = np.partition(magnitudes, magnitudes.size - count)[magnitudes.size - count]
    chosen = ~(magnitudes <= edge)
    if edge:
        chosen[np.flatnonzero(magnitudes == edge)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


@vector_kernel
def _signed_sums(values: Array) -> tuple[float, float]:
    """Σx and Σx²."""
    total = squares = 0.0
    for i in range(values.size):
        value = np.float64(values[i])
        total += value
        squares += value * value
    return total, squares


@kernel
def _gather(values: Array, threshold: np.floating, out: Array) -> int:
    """Count the magnitudes above `threshold`, and note their positions while `out` has room."""
    # Comparing a block into bytes vectorises, and then eight misses are skipped as one word.
    flags = np.zeros(_BLOCK, np.uint8)
    words = flags.view(np.uint64)
    busy = np.empty(_BLOCK // 8, np.uint32)
    found = 0
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        for i in range(block.size):
            flags[i] = not abs(block[i]) <= threshold
        flags[block.size :] = 0
        hits = np.uint64(0)
        for word in range(words.size):
            busy[hits] = word
            hits += np.uint64(words[word] != 0)
        for hit in range(hits):
            first = np.int64(busy[hit]) * 8
            at = np.uint64(min(found, out.size - 8))
            before = at
            for i in range(8):
                out[at] = start + first + i
                at += flags[np.uint64(first + i)]
            found += int(np.int64(at - before))
    return found
