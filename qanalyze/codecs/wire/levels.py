"""The codecs that round each value to one of a few levels: fitted, or evenly spaced."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.codecs.coded import CHUNK, Coded, look_up, saturate, signal_and_noise
from qanalyze.codecs.fitting import Fitter
from qanalyze.codecs.frame import Buffer, Reader, TensorType, corrupt, packed, raw, varints
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.metrics.figures import Array, qsnr_of

MOST_BITS = 16


@dataclass(frozen=True)
class UniformLevels:
    """The levels low + index × step."""

    low: float
    step: float
    bits: int

    @classmethod
    def over(cls, tensor: Array, bits: int) -> Self:
        """Span the tensor's own range. If zero is in that range, it is a level."""
        low, high, top = float(tensor.min()), float(tensor.max()), 2**bits - 1
        step = (high - low) / top if math.isfinite(high - low) else high / top - low / top
        step = min(step, float(np.finfo(np.float64).max))
        if tensor.dtype.kind != "f":
            step = max(step, 1.0)
        if low < 0 <= high and step:
            on_grid = round(low / step) * step
            low = on_grid if math.isfinite(on_grid) else low
        return cls(low, step, bits)

    @classmethod
    def read(cls, payload: Reader, bits: int) -> Self:
        low, step = payload.finite(np.float64, 2).tolist()
        return cls(low, step, bits)

    def stored(self) -> Buffer:
        return raw(np.array([self.low, self.step]))

    def indices(self, tensor: Array) -> Array:
        """The nearest level of each element, flat."""
        flat = tensor.reshape(-1)
        found = np.zeros(flat.size, np.uint8 if self.bits <= 8 else np.uint16)
        for start in range(0, flat.size if self.step else 0, CHUNK):
            part = np.subtract(flat[start : start + CHUNK], self.low, dtype=np.float64)
            part /= self.step
            np.rint(part, out=part)
            found[start : start + CHUNK] = part.clip(0, 2**self.bits - 1, out=part)
        return found

    def values(self, indices: Array, layout: TensorType) -> Array:
        levels = self.low + np.arange(2**self.bits) * self.step
        return look_up(saturate(levels, layout.dtype), indices)


def write_uniform(tensor: Array, options: Options, state: CodecState) -> list[Buffer] | None:
    if options.min_qsnr is None:
        grid = UniformLevels.over(tensor, options.bits)
    elif (narrowest := _narrowest_grid(tensor, options.min_qsnr)) is not None:
        grid = narrowest
    else:
        return None
    bits = grid.bits if grid.step else 0
    return [varints(bits), grid.stored(), *packed(grid.indices(tensor), bits)]


def read_uniform(payload: Reader, layout: TensorType) -> Array:
    grid = UniformLevels.read(payload, payload.number("width", MOST_BITS))
    kind = np.uint8 if grid.bits <= 8 else np.uint16
    return grid.values(payload.integers(grid.bits, layout.size, kind), layout)


def write_codebook(tensor: Array, options: Options, state: CodecState) -> list[Buffer] | None:
    fitter = Fitter(tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64))
    if options.min_qsnr is None:
        return _codebook_payload(fitter.at_bits(options.bits).coded, tensor)
    fit = fitter.at_qsnr(options.min_qsnr)
    qsnr = fit.qsnr
    if tensor.dtype.kind != "f":
        qsnr = qsnr_of(*signal_and_noise(tensor, saturate(fit.coded.decode(), tensor.dtype)))
    return _codebook_payload(fit.coded, tensor) if qsnr >= options.min_qsnr else None


def read_codebook(payload: Reader, layout: TensorType) -> Array:
    bits, sparse = payload.number("width", 8), payload.number("form", 1)
    count = payload.number("level count", 2**bits)
    table = saturate(payload.finite(_table_type(layout.dtype), count + sparse), layout.dtype)
    flags = payload.integers(1, layout.size, np.uint8).view(bool) if sparse else None
    stored = layout.size if flags is None else int(np.count_nonzero(flags))
    indices = payload.integers(bits, stored, np.uint8)
    if stored and int(indices.max()) >= count:
        corrupt(f"an index in it is past its {count} levels")
    if flags is None:
        return look_up(table, indices)
    values = np.full(layout.size, table[count])
    values[flags] = look_up(table, indices)
    return values


def _codebook_payload(coded: Coded, tensor: Array) -> list[Buffer]:
    table = coded.table
    levels = np.append(table.levels[0], [coded.special] * coded.sparse)
    return [
        varints(coded.bits, int(coded.sparse), table.stored.size),
        raw(levels.astype(_table_type(tensor.dtype))),
        *([] if coded.flags is None else packed(coded.flags.view(np.uint8), 1)),
        *packed(coded.indices, coded.bits),
    ]


def _table_type(dtype: np.dtype[np.generic]) -> type[np.floating]:
    return np.float16 if dtype == np.float16 else np.float32


def _narrowest_grid(tensor: Array, target: float) -> UniformLevels | None:
    """The fewest bits that reach `target` dB. QSNR need not rise with bits, so try each."""
    layout = TensorType(tensor.shape, tensor.dtype)
    flat = tensor.reshape(-1)
    signal = signal_and_noise(flat, flat)[0]
    for bits in range(1, min(MOST_BITS + 1, 8 * tensor.itemsize)):
        grid, noise = UniformLevels.over(tensor, bits), 0.0
        for start in range(0, flat.size, CHUNK):
            part = flat[start : start + CHUNK]
            noise += signal_and_noise(part, grid.values(grid.indices(part), layout))[1]
            if qsnr_of(signal, noise) < target:
                break
        else:
            return grid
    return None
