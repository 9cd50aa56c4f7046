"""The fused pass over a pair of tensors."""

import math

import numpy as np

from qanalyze.jit import kernel, vector_kernel
from qanalyze.metrics.figures import Array, cosine_of, qsnr_of

# Columns of the sums for one sample, and the first entries of the running totals.
COUNT, ABS, XX, EE, YY, XY, BROKEN, MAX, MIN = range(9)
# Further entries of the running totals.
NONFINITE, SENTINELS, QSNR_MIN, QSNR_MAX, COS_MIN = range(9, 14)
# Rows of the sums for each channel.
CHANNEL_COUNT, CHANNEL_E, CHANNEL_XX, CHANNEL_EE = range(4)
_BLOCK = 1 << 14
"""Elements that are still in cache for the second pass over them."""
_qsnr_of, _cosine_of = kernel(qsnr_of), kernel(cosine_of)


@kernel
def commit(samples: Array, totals: Array) -> None:
    """Add each sample's sums to the running totals, and update the per-sample extremes."""
    for sums in samples:
        if sums[COUNT] == 0 and sums[BROKEN] == 0:
            continue
        for column in range(MAX):
            totals[column] += sums[column]
        totals[MAX] = max(totals[MAX], sums[MAX])
        totals[MIN] = min(totals[MIN], sums[MIN])
        qsnr = _qsnr_of(sums[XX], math.inf if sums[BROKEN] else sums[EE])
        totals[QSNR_MIN] = min(totals[QSNR_MIN], qsnr)
        totals[QSNR_MAX] = max(totals[QSNR_MAX], qsnr)
        if sums[COUNT]:
            totals[COS_MIN] = min(totals[COS_MIN], _cosine_of(sums[XY], sums[XX], sums[YY]))


@vector_kernel
def _run(x: Array, y: Array, floor: float, sums: Array) -> tuple[float, float, float]:
    """Add one contiguous run to a sample's sums. Returns its Σe, Σx² and Σe²."""
    signed = absolute = xx = ee = yy = xy = 0.0
    low = np.float32(floor)
    # Non-negative floats sort as their bits do, and integer extremes vectorise.
    most, least, floored = np.int32(0), np.int32(0x7F800000), np.int32(0)
    for i in range(x.size):
        a, b = np.float64(x[i]), np.float64(y[i])
        e = a - b
        signed += e
        absolute += abs(e)
        xx += a * a
        ee += e * e
        yy += b * b
        xy += a * b
        bits = np.float32(abs(x[i] - y[i])).view(np.int32)
        most = max(most, bits)
        least = min(least, bits)
        floored = np.int32(floored | (x[i] <= low))
    sums[COUNT] += x.size
    sums[ABS] += absolute
    sums[XX] += xx
    sums[EE] += ee
    sums[YY] += yy
    sums[XY] += xy
    sums[MAX] = max(sums[MAX], np.int32(most).view(np.float32)) if not floored else math.inf
    sums[MIN] = min(sums[MIN], np.int32(least).view(np.float32))
    return signed, xx, ee


@vector_kernel
def _across(
    x: Array, y: Array, start: int, rows: int, width: int, sums: Array, first: int, last: int
) -> None:
    """Add the channels `first` to `last` of some rows, which begin at `start`, to their sums."""
    signed, xx, ee = (
        sums[CHANNEL_E, first:last],
        sums[CHANNEL_XX, first:last],
        sums[CHANNEL_EE, first:last],
    )
    count = last - first
    for row in range(0, rows - 1, 2):  # two at a time, which halves the stores
        at = np.uint64(start + row * width + first)
        below = at + np.uint64(width)
        for i in range(np.uint64(count)):
            a, c = np.float64(x[at + i]), np.float64(x[below + i])
            e, f = a - np.float64(y[at + i]), c - np.float64(y[below + i])
            signed[i] += e + f
            xx[i] += a * a + c * c
            ee[i] += e * e + f * f
    at = np.uint64(start + (rows - 1) * width + first)
    for i in range(np.uint64(count * (rows % 2))):
        a = np.float64(x[at + i])
        e = a - np.float64(y[at + i])
        signed[i] += e
        xx[i] += a * a
        ee[i] += e * e


@kernel
def accumulate(
    x: Array, y: Array, owner: Array, spans: Array, floor: float, totals: Array, channels: Array
) -> bool:
    """Add a float32 [outer, channels, inner] pair to the running sums.

    Returns False, with nothing added, when an element is not finite or x is at or below `floor`.
    `channels` has no columns when no per-channel sums are wanted.
    """
    outer, width, inner = x.shape
    samples = np.zeros((len(spans), MIN + 1))
    samples[:, MIN] = math.inf
    added = np.zeros(channels.shape)
    slices = np.zeros(len(spans))
    wanted = channels.shape[1] > 0
    flat_x, flat_y = x.reshape(-1), y.reshape(-1)
    following = 0
    for o in range(outer):
        sample = owner[o]
        if sample < 0 or o < following:
            continue
        first, last, start, stop = spans[sample]
        base, following = o * width * inner, o + 1
        if inner == 1 or (not wanted and stop - start == inner):
            while (
                following < outer
                and owner[following] == sample
                and (following - o) * width < _BLOCK
            ):
                following += 1
            rows = following - o
            slices[sample] += rows
            if stop > start:
                joined = rows if last - first == width else 1  # whole rows are one run
                for row in range(0, rows, joined):
                    at = base + (row * width + first) * inner
                    end = at + ((joined - 1) * width + last - first) * inner
                    _run(flat_x[at:end], flat_y[at:end], floor, samples[sample])
                if wanted:
                    _across(flat_x, flat_y, base, rows, width, added, first, last)
            continue
        slices[sample] += 1
        for c in range(first, last):
            at = base + c * inner
            a, b = flat_x[at + start : at + stop], flat_y[at + start : at + stop]
            signed, xx, ee = _run(a, b, floor, samples[sample])
            if wanted:
                added[CHANNEL_E, c] += signed
                added[CHANNEL_XX, c] += xx
                added[CHANNEL_EE, c] += ee
    for sample in range(len(spans)):
        if not math.isfinite(samples[sample, EE] + samples[sample, MAX]):
            return False
        if wanted:
            first, last, start, stop = spans[sample]
            for c in range(first, last):
                added[CHANNEL_COUNT, c] += slices[sample] * (stop - start)
    commit(samples, totals)
    for row in range(4):
        for c in range(channels.shape[1]):
            channels[row, c] += added[row, c]
    return True
