"""The codecs that keep every value: raw, and rounded to decimal places."""

import numpy as np

from qanalyze.codecs import delta_text
from qanalyze.codecs.coded import saturate
from qanalyze.codecs.frame import Buffer, Reader, TensorType, corrupt, packed, raw, varints
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.metrics.figures import Array

_SYMBOL_BITS = 6  # delta text has 64 characters


def write_raw(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    return [raw(tensor)]


def read_raw(payload: Reader, layout: TensorType) -> Array:
    return payload.array(layout.dtype, layout.size).astype(layout.dtype)


def write_delta(tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    precision = options.precision if tensor.dtype.kind == "f" else 0
    symbols = delta_text.to_symbols(tensor.reshape(-1), precision)
    return [varints(precision, symbols.size), *packed(symbols, _SYMBOL_BITS)]


def read_delta(payload: Reader, layout: TensorType) -> Array:
    precision = payload.number("precision", delta_text.MOST_PRECISION)
    symbols = payload.integers(_SYMBOL_BITS, payload.number("length"), np.uint8)
    values = delta_text.from_symbols(symbols, precision)
    if values.size != layout.size:
        corrupt(f"it holds {values.size} values for the shape {list(layout.shape)}")
    if precision or layout.dtype.kind not in "iu":
        return saturate(values.astype(np.float64), layout.dtype)
    info = np.iinfo(layout.dtype)
    if not info.min <= int(values.min()) <= int(values.max()) <= info.max:
        corrupt(f"its values do not fit {layout.dtype}")
    return values.astype(layout.dtype)
