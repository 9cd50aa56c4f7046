"""The codecs that store a matrix as two thin factors."""

from typing import Any

import numpy as np

from qanalyze.codecs.coded import CHUNK, saturate
from qanalyze.codecs.frame import Buffer, Reader, TensorType, raw, varints
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array

_MOST_EXACT_SIDE = 2048  # past this shorter side, a randomized SVD is much quicker


def write_svd(tensor: Array, options: Options, state: CodecState) -> list[Buffer] | None:
    if tensor.ndim < 2:
        return None
    matrix, unit = _scaled_matrix(tensor)
    mean = float(matrix.mean())
    matrix -= mean
    rank = min(options.rank, *matrix.shape)
    if matrix.shape[0] <= matrix.shape[1]:
        left = _leading_vectors(matrix, rank)
        right = matrix.T @ left
    else:
        right = _leading_vectors(matrix.T, rank)
        left = matrix @ right
    return _payload(left, right, mean, unit, tensor.dtype)


def write_power(tensor: Array, options: Options, state: CodecState) -> list[Buffer] | None:
    if tensor.ndim < 2:
        return None
    matrix, unit = _scaled_matrix(tensor)
    shape = (matrix.shape[1], min(options.rank, *matrix.shape))
    if state.basis is None or state.basis.shape != shape:
        state.basis = np.random.default_rng(0).standard_normal(shape)
    left = np.linalg.qr(matrix @ state.basis)[0]
    right = matrix.T @ left
    # A column of zeros would stay zero for ever, so it keeps its earlier direction.
    state.basis = np.where(right.any(axis=0), right, state.basis)
    return _payload(left, right, 0.0, unit, tensor.dtype)


def read_factors(payload: Reader, layout: TensorType) -> Array:
    rows, columns = layout.matrix
    rank = payload.number("rank", min(rows, columns))
    scales = payload.finite(np.float64, 1 + rank)
    kind = _factor_type(layout.dtype)
    left = payload.finite(kind, rows * rank).reshape(rows, rank)
    right = payload.finite(kind, rank * columns).reshape(rank, columns) * scales[1:, None]
    values = np.empty((rows, columns), layout.dtype)
    step = max(CHUNK // columns, 1)
    for start in range(0, rows, step):
        part = left[start : start + step] @ right + scales[0]
        values[start : start + step] = saturate(part, layout.dtype)
    return values


def _scaled_matrix(tensor: Array) -> tuple[Array, float]:
    """A float64 copy within ±1, so that no product overflows, and what it was divided by."""
    matrix = tensor.reshape(tensor.shape[0], -1).astype(np.float64)
    unit = float(max(matrix.max(), -matrix.min())) or 1.0
    matrix /= unit
    return matrix, unit


def _leading_vectors(wide: Array, rank: int) -> Array:
    """The first left singular vectors of a matrix that has no more rows than columns."""
    if wide.shape[0] <= max(_MOST_EXACT_SIDE, 8 * rank):
        return np.linalg.eigh(wide @ wide.T)[1][:, : -rank - 1 : -1]
    from sklearn.utils.extmath import randomized_svd

    return np.asarray(randomized_svd(wide, rank, n_oversamples=20, n_iter=7, random_state=0)[0])


def _payload(
    left: Array, right: Array, mean: float, unit: float, dtype: np.dtype[Any]
) -> list[Buffer]:
    """Each column is stored within ±1 and its scale apart, so that float16 can hold it."""
    peaks = [np.abs(factor).max(axis=0) for factor in (left, right)]
    scales = np.append(mean, peaks[0] * peaks[1]) * unit
    if not np.isfinite(scales).all():
        raise DataError("the tensor's factors overflow float64. Scale the tensor down.")
    left, right = (f / np.where(p, p, 1) for f, p in zip((left, right), peaks, strict=True))
    kind = _factor_type(dtype)
    return [varints(left.shape[1]), raw(scales), raw(left.astype(kind)), raw(right.T.astype(kind))]


def _factor_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(np.float32)
