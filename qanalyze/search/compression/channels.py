"""Scaling channels before a codebook, so that a few large channels do not take all its levels."""

import math
from dataclasses import replace

import numpy as np

from qanalyze.codecs.coded import signal_and_noise
from qanalyze.codecs.fitting import Fit, FitOptions, Fitter, Overhead
from qanalyze.graph.fragile import DEAD_SHARE
from qanalyze.metrics.figures import Array
from qanalyze.search.compression.weights import Weight

_LEAST_ELEMENTS = 64  # a smaller tensor gets no scales
_LEAST_LENGTH = 4  # nor does a channel with fewer elements
_MOST_LOSS = 12.0
"""A channel whose QSNR is this many dB under the tensor's target needs a scale."""
_LEAST_SAVING = 0.3
"""The bits per weight that scales must save, unless a small channel needs them."""
_SCALE_BITS = 16
"""The bits that one stored scale takes."""
_SAFE_POWER = 1e-30, 1e30
_DEAD_POWER = DEAD_SHARE**2
_NODE_BYTES = 80
_HALF = np.finfo(np.float16)


def with_channel_scales(
    weight: Weight, plain: Fit, floor: float, options: FitOptions, overhead: Overhead | None
) -> Fit:
    """Return a fit with channel scales if it saves bytes or protects small channels, or `plain`."""
    array = weight.array
    if array.ndim < 2 or array.size < _LEAST_ELEMENTS or not plain.noise or options.threshold:
        return plain
    if not _SAFE_POWER[0] < plain.signal < _SAFE_POWER[1]:
        return plain
    values: Array = np.asarray(array, np.float32)
    scales = []
    for axis in _channel_axes(weight):
        if _is_uneven(power := _power(values, axis), array.size // array.shape[axis]):
            scales.append(_stored(np.sqrt(power)))
            values = values / scales[-1]
    if not scales:
        return plain
    fitter, aim = Fitter(values, options, overhead), floor
    for _ in range(3):  # the large channels may suit the levels less than the rest
        coded = replace(fitter.at_qsnr(aim).coded, dtype=array.dtype, scales=tuple(scales))
        fit = Fit(coded, *signal_and_noise(array, coded.decode()))
        if fit.qsnr >= floor:
            is_smaller = coded.nbytes + _NODE_BYTES * len(scales) < plain.coded.nbytes
            is_needed = plain.qsnr < floor or _worst_channel(weight, plain) < floor - _MOST_LOSS
            return fit if is_smaller or is_needed else plain
        aim += floor - fit.qsnr + 1
    return plain


def keeps_small_values(weight: Weight, fit: Fit, floor: float) -> bool:
    """Whether the tensor stays near `floor` when all its channels count alike, on any axis."""
    values = np.asarray(weight.array, np.float64)
    error = values - fit.coded.decode()
    for axis in weight.layout.channel_axes:
        signal, noise = _power(values, axis), _power(error, axis)
        live = signal > _DEAD_POWER * signal.max()
        if live.any() and np.mean(noise[live] / signal[live]) > 10 ** ((_MOST_LOSS - floor) / 10):
            return False
    return True


def _worst_channel(weight: Weight, fit: Fit) -> float:
    """The least QSNR of a channel, in dB."""
    values = np.asarray(weight.array, np.float32)
    error, worst = values - fit.coded.decode(), math.inf
    for axis in _channel_axes(weight):
        signal, noise = _power(values, axis), _power(error, axis)
        if (counts := (signal > 0) & (noise > 0)).any():
            worst = min(worst, 10 * float(np.log10(signal[counts] / noise[counts]).min()))
    return worst


def _channel_axes(weight: Weight) -> list[int]:
    """The axes that have several channels, each with enough elements for a scale of its own."""
    shape, most = weight.array.shape, weight.array.size / _LEAST_LENGTH
    return [axis for axis in weight.layout.channel_axes if 1 < shape[axis] <= most]


def _power(values: Array, axis: int) -> Array:
    """Each channel's mean square, shaped to broadcast."""
    axes = list(range(values.ndim))
    sums = np.einsum(values, axes, values, axes, [axis]).astype(np.float64)
    shape = [-1 if other == axis else 1 for other in axes]
    return np.asarray(sums.reshape(shape) * len(sums) / values.size)


def _is_uneven(power: Array, length: int) -> bool:
    live = power[power > 0]
    if not live.size:
        return False
    saving = (np.log2(live.mean()) - np.log2(live).mean()) / 2 - _SCALE_BITS / length
    return bool(saving > _LEAST_SAVING or live.min() < live.mean() * 10 ** (-_MOST_LOSS / 10))


def _stored(scale: Array) -> Array:
    """Convert scales to float16 if they all fit. A channel of zeros gets the smallest scale."""
    scale = np.where(scale > 0, scale, scale[scale > 0].min())
    fits = _HALF.tiny <= scale.min() and scale.max() <= _HALF.max
    return scale.astype(np.float16 if fits else np.float32)
