"""GPTQ (Frantar et al., 2023): rounding a weight so that its layer's output changes least.

1. Factor the Hessian Σxxᵀ of the layer's inputs by Cholesky, with a damped diagonal.
2. Round the input channels one after another, the strongest first.
3. Move each one's error to the channels not yet rounded, as the Cholesky factor says.

The weight is rounded either to integers with a scale and zero point, or to the levels of a
codebook, optionally along a trellis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg.lapack import spotrf

from qanalyze.algorithms.viterbi import follow_trellis
from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array

_BLOCK = 32
"""The input channels that one kernel call rounds. Errors pass between blocks in one matmul."""
_NO_FACTOR = np.zeros((0, 0, 0), np.float32)
# The floor on a channel's mean square, as a share of the median. A channel that was silent in the
# samples may not stay so.
_LEAST_POWER = 0.01


@dataclass(frozen=True)
class ErrorFeedback:
    """How errors move between the input channels of each group of a layer."""

    order: Array
    """[groups, inputs]: the channels in the order of rounding."""
    importance: Array
    """[groups, inputs], in rounding order: the cost of a unit of squared error after feedback."""
    cholesky: Array | None = None
    """float32 [groups, inputs, inputs]: the lower triangular L of the damped Hessian, which is
    Lᵀ·diag(importance)·L. Row i says how much of each earlier channel's error channel i takes over.
    """

    @classmethod
    def none(cls, power: Array) -> Self:
        """Make a feedback that moves no errors. A channel's importance is its mean square."""
        order = np.broadcast_to(np.arange(power.shape[1]), power.shape)
        return cls(order, _floored(power))

    @classmethod
    def of(cls, hessian: Array, damping: float) -> Self:
        """Factor a [groups, inputs, inputs] Hessian, which may be singular.

        `damping` raises the diagonal by about that share, so that the correlations count for less.
        """
        power = _floored(np.einsum("gii->gi", hessian))
        order = np.argsort(-power, axis=1, kind="stable")
        diagonal = damped_diagonal(power, damping)
        cholesky, roots = np.empty(hessian.shape, np.float32), np.empty(order.shape, np.float32)
        # LAPACK gives Rᵀ·R with R upper triangular, which is Lᵀ·L with the channels reversed.
        for group, rising in enumerate(order[:, ::-1]):
            matrix = hessian[group].take(rising, axis=0).take(rising, axis=1)
            np.fill_diagonal(matrix, diagonal[group, rising])
            transposed, failed = spotrf(matrix.T, lower=True, overwrite_a=True)
            if failed:  # float rounding in a huge channel outweighed the damping
                return cls.none(power)
            lower = transposed.T[::-1, ::-1]
            roots[group] = lower.diagonal()
            np.divide(lower, roots[group, :, None], out=cholesky[group])
        return cls(order, np.square(roots, dtype=np.float64), cholesky)


def damped_diagonal(power: Array, damping: float) -> Array:
    """Raise a Hessian's [groups, inputs] diagonal by the share `damping`, more for quiet inputs."""
    power = _floored(power)
    return np.asarray(power + damping * np.sqrt(power * np.median(power, axis=1, keepdims=True)))


def _floored(power: Array) -> Array:
    power = power.astype(np.float64)
    return np.asarray(np.maximum(power, _LEAST_POWER * np.median(power) or power.mean() or 1.0))


_Block = tuple[Array, Array, Array, Array, int, int]
"""The original values, those after feedback, the errors, the Cholesky factor, and the first input
of the block and the one after its last."""


def _round_with_feedback(
    values: Array, feedback: ErrorFeedback, round_block: Callable[[_Block], None]
) -> tuple[Array, Array]:
    """Run the GPTQ loop. Return the values after feedback, and the errors (original − rounded).

    It rounds the first half of the inputs, moves all their errors to the second half in one matrix
    product, and then rounds that half. `round_block` rounds a few inputs, and writes their errors.
    """
    wanted, errors = values.copy(), np.empty(values.shape, np.float32)
    cholesky = _NO_FACTOR if feedback.cholesky is None else feedback.cholesky
    _round_halves((values, wanted, errors, cholesky, 0, values.shape[1]), round_block)
    return wanted, errors


def _round_halves(block: _Block, round_block: Callable[[_Block], None]) -> None:
    values, wanted, errors, cholesky, start, stop = block
    if stop - start <= _BLOCK or not cholesky.size:
        round_block(block)
        return
    middle = (start + stop) // 2
    _round_halves((values, wanted, errors, cholesky, start, middle), round_block)
    wanted[:, middle:stop] += cholesky[:, middle:stop, start:middle] @ errors[:, start:middle]
    _round_halves((values, wanted, errors, cholesky, middle, stop), round_block)


@vector_kernel
def _fed_back(block: _Block, group: int, row: int) -> Array:
    """An input's values, once it has taken over the errors of the earlier inputs of its block."""
    _, wanted, errors, cholesky, start, _ = block
    want: Array = wanted[group, row]
    for earlier in range(start, row if cholesky.size else start):
        factor, error = cholesky[group, row, earlier], errors[group, earlier]
        for i in range(want.size):
            want[i] += factor * error[i]
    return want


@dataclass(frozen=True)
class CodebookLevels:
    """The codebook and scales to round [groups, inputs, outputs] values to, in rounding order."""

    levels: Array
    """The codebook's levels, as sorted float32."""
    in_scale: Array
    out_scale: Array
    limit: Array
    """For each input: an element whose scaled error passes this is kept apart as an outlier."""
    keeps_zeros: bool
    """Whether zeros stay zero, and so take no feedback. One of the levels must then be zero."""
    trellis: bool = False
    """Each input's indices follow the trellis along the outputs."""
    dead_zone: float = 0.0
    """The border between two levels moves away from zero by this share of their distance."""


@dataclass(frozen=True)
class Rounded:
    """A weight rounded to a codebook.

    Each array is [groups, inputs, outputs], in rounding order.
    """

    indices: Array
    outliers: Array
    """True where the wanted value itself is stored in place of a level."""
    wanted: Array
    """Each value after feedback, divided by its scales."""
    errors: Array
    """The original values minus the decoded ones."""


def round_to_codebook(values: Array, feedback: ErrorFeedback, codebook: CodebookLevels) -> Rounded:
    """Round float32 [groups, inputs, outputs] values, whose inputs are in rounding order."""
    wide = codebook.levels.astype(np.float64)
    bounds = np.full(1 << (wide.size - 1).bit_length(), np.inf, np.float32)
    middles = (wide[1:] + wide[:-1]) / 2
    bounds[: wide.size - 1] = middles + codebook.dead_zone * np.sign(middles) * np.diff(wide)
    indices, outliers = np.empty(values.shape, np.uint8), np.empty(values.shape, bool)
    rules = codebook.levels, bounds, codebook.keeps_zeros, codebook.trellis
    by_channel = codebook.in_scale, codebook.out_scale, codebook.limit

    def round_block(block: _Block) -> None:
        _round_to_levels(block, rules, by_channel, indices, outliers)

    return Rounded(indices, outliers, *_round_with_feedback(values, feedback, round_block))


@vector_kernel
def _round_to_levels(
    block: _Block,
    codebook: tuple[Array, Array, bool, bool],
    by_channel: tuple[Array, Array, Array],
    indices: Array,
    outliers: Array,
) -> None:
    values, _, errors, _, start, stop = block
    levels, bounds, keeps_zeros, trellis = codebook
    in_scales, out_scales, limits = by_channel
    count = values.shape[2]
    at = np.empty(count, np.uint32)
    for group in range(values.shape[0]):
        scales = out_scales[group]
        for row in range(start, stop):
            want, original = _fed_back(block, group, row), values[group, row]
            scale, limit = in_scales[group, row], limits[group, row]
            for i in range(count):
                moved = want[i] / (scale * scales[i])
                want[i] = 0 if keeps_zeros and original[i] == 0 else moved
                at[i] = 0
            step = bounds.size // 2
            while step:
                ahead = bounds[step - 1 :]
                for i in range(count):
                    at[i] += np.uint32(step) * np.uint32(want[i] > ahead[at[i]])
                step //= 2
            if trellis:
                follow_trellis(want, levels, limit, at)
            for i in range(count):
                index = at[i]
                level = levels[index]
                apart = abs(want[i] - level) > limit
                indices[group, row, i], outliers[group, row, i] = index, apart
                errors[group, row, i] = (
                    original[i] - (want[i] if apart else level) * scale * scales[i]
                )


@dataclass(frozen=True)
class IntegerLevels:
    """The scales and zero points for [groups, inputs, outputs] values, in rounding order."""

    scale: Array
    zero_point: Array
    """This and `scale` are float32 [groups, blocks, outputs]."""
    block: Array
    """[groups, inputs]: the block of each input."""
    limits: tuple[int, int]
    partner: Array
    """[groups, inputs]: the input that each is paired with, or −1. The integers of a pair must sum
    to at most `pair_limit` in magnitude."""
    pair_limit: int


def round_to_integers(values: Array, feedback: ErrorFeedback, qparams: IntegerLevels) -> Array:
    """The integers for float32 [groups, inputs, outputs] values, in the order of rounding."""
    codes = np.empty(values.shape, np.float32)
    arrays = qparams.scale, qparams.zero_point, qparams.block, qparams.partner
    limits = np.array([*qparams.limits, qparams.pair_limit], np.float32)

    def round_block(block: _Block) -> None:
        _round_to_steps(block, arrays, limits, codes)

    _round_with_feedback(values, feedback, round_block)
    return codes


@vector_kernel
def _round_to_steps(
    block: _Block, qparams: tuple[Array, Array, Array, Array], limits: Array, codes: Array
) -> None:
    values, _, errors, _, start, stop = block
    scales, zero_points, scale_of, partners = qparams
    least, most, pair_limit = limits
    count = values.shape[2]
    for group in range(values.shape[0]):
        for row in range(start, stop):
            want, code, at = _fed_back(block, group, row), codes[group, row], scale_of[group, row]
            scale, zero = scales[group, at], zero_points[group, at]
            for i in range(count):
                code[i] = min(max(np.rint(want[i] / scale[i]) + zero[i], least), most)
            if 0 <= partners[group, row] < row:
                other = codes[group, partners[group, row]]
                for i in range(count):
                    code[i] = min(max(code[i], -pair_limit - other[i]), pair_limit - other[i])
            original, error = values[group, row], errors[group, row]
            for i in range(count):
                error[i] = original[i] - (code[i] - zero[i]) * scale[i]
