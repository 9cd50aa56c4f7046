"""The fused pass over a pair of tensors."""

from __future__ import annotations

import math

import numpy as np

from qanalyze.jit import kernel, vector_kernel
from qanalyze.metrics.figures import Array

# Columns of the sums for one sample, and the first entries of the running totals.
COUNT, ABS, XX, EE, YY, XY, BROKEN, MAX, MIN = range(9)
# Further entries of the running totals.
NONFINITE, SENTINELS, QSNR_MIN, QSNR_MAX, COS_MIN = range(9, 14)
# Rows of the sums for each channel.
CHANNEL_COUNT, CHANNEL_E, CHANNEL_XX, CHANNEL_EE = range(4)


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
        if sums[BROKEN] or (sums[XX] == 0 and sums[EE] > 0):
            qsnr = -math.inf
        elif sums[EE] == 0:
            qsnr = math.inf
        else:
            qsnr = 10 * (math.log10(sums[XX]) - math.log10(sums[EE]))
        totals[QSNR_MIN] = min(totals[QSNR_MIN], qsnr)
        totals[QSNR_MAX] = max(totals[QSNR_MAX], qsnr)
        if sums[COUNT]:
            if sums[XX] == 0 or sums[YY] == 0:
                cos = 1.0 if sums[XX] == sums[YY] else 0.0
            else:
                cos = sums[XY] / (math.sqrt(sums[XX]) * math.sqrt(sums[YY]))
            totals[COS_MIN] = min(totals[COS_MIN], max(-1.0, min(1.0, cos)))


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
def _across(x: Array, y: Array, signed: Array, xx: Array, ee: Array) -> None:
    """Add one element of each channel to the channels' sums."""
    for i in range(x.size):
        a = np.float64(x[i])
        e = a - np.float64(y[i])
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
    for o in range(outer):
        sample = owner[o]
        if sample < 0:
            continue
        slices[sample] += 1
        first, last, start, stop = spans[sample]
        base = o * width * inner
        if inner == 1 or (not wanted and stop - start == inner):
            if stop > start:
                a = flat_x[base + first * inner : base + last * inner]
                b = flat_y[base + first * inner : base + last * inner]
                _run(a, b, floor, samples[sample])
                if wanted:
                    _across(a, b, added[1, first:last], added[2, first:last], added[3, first:last])
            continue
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
