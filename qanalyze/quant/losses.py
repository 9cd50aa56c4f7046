"""Running sums of what one activation quantizer loses, by clipping and by rounding."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import finite_range
from qanalyze.metrics.merging import Mergeable
from qanalyze.metrics.region import Region
from qanalyze.metrics.sentinels import Sentinels
from qanalyze.quant.qparams import QuantParams

COUNT, SIGNAL, NOISE, CLIPPED, CLIP_NOISE, FLUSHED, NONZERO, CROWDED = range(8)
Sums = tuple[float, ...]
"""One batch's sums, at the positions above."""
CROWD = 32
"""A nonzero value is crowded if it is this many times smaller than the range's larger end."""
_ROUNDS_DOWN = 1 + 2**-5
"""A value up to this factor past a float8 range's end still rounds to it, and is not clipped."""
_EXPONENT_BITS = 0x7F800000


@vector_kernel
def _integer_losses(values: Array, scale: float, least: float, most: float) -> Sums:
    """The sums for an integer format. `least` and `most` are its limits minus the zero point."""
    step, low, high = np.float32(scale), np.float32(least), np.float32(most)
    near = np.float32(max(most, -least) * abs(scale) / CROWD)
    signal = noise = clip_noise = 0.0
    clipped = flushed = nonzero = small = 0
    for i in range(values.size):  # without branches, so that it vectorises
        x = values[i]
        code = np.rint(x / step)
        kept = min(max(code, low), high)
        wide = np.float64(x)
        error = wide - np.float64(kept * step)
        signal += wide * wide
        noise += error * error
        clipped += kept != code
        clip_noise += error * error * (kept != code)
        flushed += (kept == 0) & (x != 0)
        nonzero += x != 0
        small += abs(x) <= near
    crowded = small - (values.size - nonzero)
    return values.size, signal, noise, clipped, clip_noise, flushed, nonzero, crowded


@vector_kernel
def _float_losses(
    values: Array, scale: float, eps: float, tiny: float, most: float, saturates: bool
) -> Sums:
    """The sums for a narrow float format, of precision `eps` and normal range `tiny` to `most`."""
    unit, end = np.float32(scale), np.float32(most)
    least, precision = np.float32(tiny), np.float32(eps)
    beyond = end if saturates else np.float32(np.inf)
    limit = most * scale * _ROUNDS_DOWN if saturates else most
    signal = noise = clipped = clip_noise = flushed = nonzero = 0.0
    for i in range(values.size):
        size = abs(values[i])
        scaled = np.float32(size / unit)
        power = np.uint32(scaled.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
        step = (power if power > least else least) * precision
        kept = np.float32(np.rint(scaled / step) * step)
        kept = (kept if kept <= end else beyond) * unit
        wide = np.float64(size)
        error = (wide - np.float64(kept)) * (wide - np.float64(kept))
        over = (size if saturates else kept) > limit
        signal += wide * wide
        noise += error
        clipped += 1.0 if over else 0.0
        clip_noise += error if over else 0.0
        flushed += 1.0 if (kept == 0) & (size != 0) else 0.0
        nonzero += 1.0 if size != 0 else 0.0
    return values.size, signal, noise, clipped, clip_noise, flushed, nonzero, 0


def _widest(old: Array | None, new: Array | None) -> Array | None:
    if old is None or new is None:
        return new if old is None else old
    if old.shape != new.shape:
        old, new = (np.array([[ends[0].min()], [ends[1].max()]]) for ends in (old, new))
    return np.stack([np.minimum(old[0], new[0]), np.maximum(old[1], new[1])])


@dataclass(eq=False)
class Losses(Mergeable):
    """One quantizer's losses, without padding, NaN and infinities.

    In a float format, a clipped value is one that overflowed.
    """

    sums: Array = field(default_factory=lambda: np.zeros(CROWDED + 1))
    extremes: Array | None = None
    """[2, channels]: each channel's least and greatest value. One column if channels vary."""
    sentinels: bool = False
    merge_rules: ClassVar = {"extremes": _widest}

    def __post_init__(self) -> None:
        shaped = self.extremes is None or (self.extremes.ndim == 2 and len(self.extremes) == 2)
        if self.sums.shape != (CROWDED + 1,) or not shaped:
            raise ValueError("these are not the sums of a quantizer.")

    def add(self, array: Array, region: Region, qparams: QuantParams, sentinels: Sentinels) -> None:
        """Add the losses of rounding one batch of a tensor with `qparams`."""
        if not array.size:
            return
        if qparams.format.dynamic:
            qparams = QuantParams.fit(qparams.format, *finite_range(array.reshape(-1))[1:])
        values = region.select(array)
        if sentinels and sentinels.held(array).any():
            self.sentinels = True
            values = values[~sentinels.held(values)]
        elif sentinels and qparams.format.needs_range and not qparams.bounds[0] > sentinels.floor:
            self.sentinels = True
        self.extremes = _widest(self.extremes, region.channel_range(array))
        with np.errstate(over="ignore"):
            flat = np.ascontiguousarray(finite_range(values)[0], np.float32).view()
        flat.flags.writeable = False
        scale, kind = float(qparams.scale), qparams.format.float_type
        if kind is None:
            least, most = (float(end - qparams.zero_point) for end in qparams.format.limits)
            self.sums += _integer_losses(flat, scale, least, most)
        else:
            spacing = float(kind.dtype.eps), float(kind.dtype.tiny)
            self.sums += _float_losses(flat, scale, *spacing, kind.largest, kind.scaled)
