"""GPTQ (Frantar et al., 2023): rounding a weight so that its layer's output changes least.

1. Factor the Hessian Σxxᵀ of the layer's inputs by Cholesky, with a damped diagonal.
2. Round the input channels one after another, the strongest first.
3. Move each one's error to the channels not yet rounded, in the shares that the factor gives.

The levels may be a codebook's, also along a trellis, or the equal steps of an integer grid.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qanalyze.algorithms.viterbi import follow_trellis
from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array

_BLOCK = 32  # channels whose errors reach the later ones in one matrix product
_LEAST_POWER = 0.01  # of the mean: a channel that was silent in the samples may not stay so


@dataclass(frozen=True)
class ErrorFeedback:
    """How errors move between the input channels of each group of a layer."""

    order: Array
    """[groups, inputs]: the channels in the order of rounding."""
    importance: Array
    """[groups, inputs], in that order: what a unit of squared error costs after the feedback."""
    shares: Array | None = None
    """[groups, inputs, inputs]: how much of each earlier channel's error a channel takes over."""

    @classmethod
    def none(cls, power: Array) -> Self:
        """No feedback: each channel counts by the mean square of its input."""
        order = np.broadcast_to(np.arange(power.shape[1]), power.shape)
        return cls(order, _floored(power))

    @classmethod
    def of(cls, hessian: Array, damping: float) -> Self:
        """From a [groups, inputs, inputs] Hessian, singular or not.

        `damping` raises the diagonal by about that share, so that the correlations count for less.
        """
        power = _floored(np.einsum("gii->gi", hessian))
        order = np.argsort(-power, axis=1, kind="stable")
        groups, rising = np.arange(len(order))[:, None], order[:, ::-1]
        matrix = hessian[groups[:, None], rising[:, :, None], rising[:, None, :]]
        matrix, undamped = matrix.astype(np.float64), power[groups, rising]
        typical = np.median(undamped, axis=1, keepdims=True)
        np.einsum("gii->gi", matrix)[:] = undamped + damping * np.sqrt(undamped * typical)
        try:
            # Reversed, the factor is upper triangular: Hessian = U·Uᵀ in the order of rounding.
            upper = np.linalg.cholesky(matrix)[:, ::-1, ::-1]
        except np.linalg.LinAlgError:  # rounding in a huge channel outweighed the damping
            return cls.none(power)
        diagonal = np.einsum("gii->gi", upper).copy()
        upper /= diagonal[:, None, :]
        return cls(order, diagonal**2, np.ascontiguousarray(upper.transpose(0, 2, 1), np.float32))


@dataclass(frozen=True)
class CodebookGrid:
    """Where [groups, inputs, outputs] values may go. Inputs are in the order of rounding."""

    levels: Array
    """float32 [tables, levels], each row sorted."""
    in_scale: Array
    out_scale: Array
    in_table: Array
    out_table: Array
    """An element uses the table in_table + out_table."""
    limit: Array
    """For each input: an element whose scaled error passes this is kept apart as an outlier."""
    keeps_zeros: bool
    """Zeros take no feedback. Each table must then have a level at zero."""
    trellis: bool = False
    """Each input's indices follow the trellis along the outputs."""


@dataclass(frozen=True)
class Rounded:
    """Each array is [groups, inputs, outputs], in the order of rounding."""

    indices: Array
    outliers: Array
    """bool: where the wanted value itself is stored."""
    wanted: Array
    """Each value after feedback, divided by its scales."""
    errors: Array
    """The original less the decoded values."""


def round_to_grid(values: Array, feedback: ErrorFeedback, grid: CodebookGrid) -> Rounded:
    """Round float32 [groups, inputs, outputs] values, whose inputs are in rounding order."""
    wide = grid.levels.astype(np.float64)
    bounds = np.full((len(wide), 1 << (wide.shape[1] - 1).bit_length()), np.inf, np.float32)
    bounds[:, : wide.shape[1] - 1] = (wide[:, 1:] + wide[:, :-1]) / 2
    done = Rounded(
        np.empty(values.shape, np.uint8),
        np.empty(values.shape, bool),
        np.zeros(values.shape, np.float32),
        np.empty(values.shape, np.float32),
    )
    shares, inputs = feedback.shares, values.shape[1]
    step = inputs if shares is None else _BLOCK
    for start in range(0, inputs, step):
        stop = min(start + step, inputs)
        if shares is not None and start:
            done.wanted[:, start:stop] = shares[:, start:stop, :start] @ done.errors[:, :start]
        _round_block(
            (values, _NO_SHARES if shares is None else shares, grid.levels, bounds),
            (grid.in_scale, grid.in_table, grid.limit),
            (grid.out_scale, grid.out_table),
            (done.indices, done.outliers, done.wanted, done.errors),
            start,
            stop,
            (grid.keeps_zeros, grid.trellis),
        )
    return done


@dataclass(frozen=True)
class IntegerGrid:
    """Equal steps for [groups, inputs, outputs] values. Inputs are in the order of rounding."""

    scale: Array
    zero_point: Array
    """Both float32 [groups, blocks, outputs]."""
    block: Array
    """[groups, inputs]: the block of each input."""
    limits: tuple[int, int]
    partner: Array
    """[groups, inputs]: the input with which each must sum to at most `pair_limit`, or −1."""
    pair_limit: int


def round_to_integers(values: Array, feedback: ErrorFeedback, grid: IntegerGrid) -> Array:
    """The integers for float32 [groups, inputs, outputs] values, in the order of rounding."""
    codes, wanted, errors = (np.zeros(values.shape, np.float32) for _ in range(3))
    shares, inputs = feedback.shares, values.shape[1]
    step = inputs if shares is None else _BLOCK
    for start in range(0, inputs, step):
        stop = min(start + step, inputs)
        if shares is not None and start:
            wanted[:, start:stop] = shares[:, start:stop, :start] @ errors[:, :start]
        _round_integer_block(
            (values, _NO_SHARES if shares is None else shares, grid.scale, grid.zero_point),
            (grid.block, grid.partner),
            (codes, wanted, errors),
            (start, stop, *grid.limits, grid.pair_limit),
        )
    return codes


@vector_kernel
def _round_integer_block(
    given: tuple[Array, Array, Array, Array],
    by_input: tuple[Array, Array],
    made: tuple[Array, Array, Array],
    numbers: tuple[int, int, int, int, int],
) -> None:
    values, shares, scales, zero_points = given
    codes, wanted, errors = made
    start, stop, count = numbers[0], numbers[1], values.shape[2]
    least, most, limit = np.float32(numbers[2]), np.float32(numbers[3]), np.float32(numbers[4])
    for group in range(values.shape[0]):
        for row in range(start, stop):
            want, original, code = wanted[group, row], values[group, row], codes[group, row]
            for earlier in range(start, row if shares.size else start):
                share, error = shares[group, row, earlier], errors[group, earlier]
                for i in range(count):
                    want[i] += share * error[i]
            block, partner = by_input[0][group, row], by_input[1][group, row]
            scale, zero = scales[group, block], zero_points[group, block]
            for i in range(count):
                code[i] = min(
                    max(np.rint((want[i] + original[i]) / scale[i]) + zero[i], least), most
                )
            if 0 <= partner < row:
                other = codes[group, partner]
                for i in range(count):
                    code[i] = min(max(code[i], -limit - other[i]), limit - other[i])
            for i in range(count):
                errors[group, row, i] = original[i] - (code[i] - zero[i]) * scale[i]


_NO_SHARES = np.zeros((0, 0, 0), np.float32)


def _floored(power: Array) -> Array:
    power = power.astype(np.float64)
    return np.asarray(np.maximum(power, _LEAST_POWER * np.median(power) or power.mean() or 1.0))


@vector_kernel
def _round_block(
    given: tuple[Array, Array, Array, Array],
    by_input: tuple[Array, Array, Array],
    by_output: tuple[Array, Array],
    made: tuple[Array, Array, Array, Array],
    start: int,
    stop: int,
    rules: tuple[bool, bool],
) -> None:
    keeps_zeros, trellis = rules
    values, shares, levels, bounds = given
    indices, outliers, wanted, errors = made
    count = values.shape[2]
    at = np.empty(count, np.uint32)
    flat = bounds.reshape(-1)
    for group in range(values.shape[0]):
        scales, tables = by_output[0][group], by_output[1][group]
        for row in range(start, stop):
            want, original = wanted[group, row], values[group, row]
            for earlier in range(start, row if shares.size else start):
                share, error = shares[group, row, earlier], errors[group, earlier]
                for i in range(count):
                    want[i] += share * error[i]
            scale, table = by_input[0][group, row], by_input[1][group, row]
            for i in range(count):
                moved = (want[i] + original[i]) / (scale * scales[i])
                want[i] = 0 if keeps_zeros and original[i] == 0 else moved
                at[i] = (table + tables[i]) * bounds.shape[1]
            step = bounds.shape[1] // 2
            while step:
                ahead = flat[step - 1 :]
                for i in range(count):
                    at[i] += np.uint32(step) * np.uint32(want[i] > ahead[at[i]])
                step //= 2
            limit = by_input[2][group, row]
            at &= np.uint32(bounds.shape[1] - 1)
            if trellis:
                follow_trellis(want, levels, table + tables, limit, at)
            for i in range(count):
                index = at[i]
                level = levels[table + tables[i], index]
                apart = abs(want[i] - level) > limit
                indices[group, row, i], outliers[group, row, i] = index, apart
                errors[group, row, i] = (
                    original[i] - (want[i] if apart else level) * scale * scales[i]
                )
