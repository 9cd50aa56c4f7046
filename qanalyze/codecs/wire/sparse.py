"""The codecs that keep some elements exactly and drop the rest."""

import numpy as np

from qanalyze.codecs.frame import Buffer, Reader, TensorType, check_finite, raw, varints
from qanalyze.codecs.wire import select, staging
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.codecs.wire.positions import read_positions, seeded_positions, write_positions
from qanalyze.metrics.figures import Array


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
