"""Fitting a layer to its quantized input, so that it corrects the error of the layers before it.

This is the idea of Qronos and of GPTAQ. Let X be a layer's input in the float model, X̃ the same in
the model as it is quantized so far, and W its weight. If its output is added to a residual branch,
let R be what that branch has lost.

1. The output lacks E = (X − X̃)·W + R. If a bias can make up its mean, centre X̃ and E.
2. Solve for the change of weight that makes up most of it: Δ = (X̃ᵀX̃ + ridge)⁻¹·X̃ᵀ·E.
3. Choose the ridge by the error that is left on the validation samples. On few rows the best Δ for
   the training samples is mostly noise, and then no change at all may win.

The caller rounds W + Δ by GPTQ, with the Hessian X̃ᵀX̃.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg.lapack import sposv

from qanalyze.algorithms.gptq import damped_diagonal
from qanalyze.algorithms.lockstep import PairedVectors
from qanalyze.calibration.hessians import InputHessian
from qanalyze.graph.weight_layout import WeightLayout
from qanalyze.metrics.figures import Array

WIDEST_FITTED = 4608
"""The most inputs that a fitted layer may have. Solving for a wider one takes too long."""
_LEAST_RIDGE = 0.001
_SPREAD_ROWS = 2048  # about this many training rows are kept for `lost_spread`
_MOST_GAIN = 2.0  # `lost_spread` stays within this factor of 1


def is_solvable(layout: WeightLayout, widest: int = WIDEST_FITTED) -> bool:
    """Whether the Hessians of a layer's groups are no larger than one of `widest` inputs."""
    groups, inputs, _ = layout.sizes
    return groups * inputs**2 <= widest**2


class LayerRegression:
    """The fit of one layer.

    Weights are [groups, inputs, outputs], and samples [groups, rows, …].
    """

    def __init__(self, weight: Array, parts: Sequence[PairedVectors], *, centred: bool) -> None:
        """`parts` has the vectors of the training samples, then those of the validation samples."""
        given = [part.quantized for part in parts]
        lacking = [(part.exact - part.quantized) @ weight for part in parts]
        for rows, part in zip(lacking, parts, strict=True):
            rows += 0 if part.residual is None else part.residual
        self._means = [rows[0].mean(axis=1, keepdims=True) for rows in (given, lacking)]
        if centred:
            given = [rows - self._means[0] for rows in given]
            lacking = [rows - self._means[1] for rows in lacking]
        self._given, self._lacking = given[1], lacking[1]
        stride = max(given[0].shape[1] // _SPREAD_ROWS, 1)
        self._trained = given[0][:, ::stride], lacking[0][:, ::stride]
        with np.errstate(over="ignore", invalid="ignore"):
            products, self._wanted = (given[0].swapaxes(1, 2) @ x for x in (given[0], lacking[0]))
        power = np.einsum("gii->gi", products).astype(np.float64)
        self.hessian: InputHessian | None = None
        """X̃ᵀX̃, scaled to a mean diagonal of 1. None if the input is constant or a sum
        overflows."""
        if 0 < (scale := power.mean()) < np.inf and np.isfinite(self._wanted).all():
            products /= np.float32(scale)
            self._wanted /= np.float32(scale)
            self.hessian = InputHessian(power / scale, products, given[1], rows=given[0].shape[1])

    def change(self, ridges: Sequence[float]) -> Array:
        """Solve for the change of weight Δ, with the ridge that is best on the validation samples.

        The ridges are tried from the strongest down, for as long as the error falls. Each is
        multiplied by the inputs over the rows, and the Hessian's diagonal is raised by that share.
        """
        best = np.zeros_like(self._wanted)
        hessian, least = self.hessian, np.square(self._lacking).sum()
        if hessian is None or hessian.covariance is None or not least:
            return best
        unit = hessian.covariance.shape[1] / hessian.rows
        for ridge in sorted({max(r * unit, _LEAST_RIDGE) for r in ridges}, reverse=True):
            diagonal = damped_diagonal(hessian.power, ridge)
            change = _solved(hessian.covariance, diagonal, self._wanted)
            if not (error := self.error(change)) < least:
                break
            best, least = change, error
        return best

    def error(self, change: Array) -> float:
        """The squared error that a change of weight leaves on the validation samples."""
        return float(np.square(self._lacking - self._given @ change).sum())

    def lost_spread(self, weight: Array, change: Array) -> Array:
        """For each output channel, its float standard deviation over the one after the change."""
        given, lacking = self._trained
        unchanged = given @ weight
        wanted, found = (np.std(unchanged + x, axis=1) for x in (lacking, given @ change))
        return np.asarray(
            np.clip(wanted / np.where(found > 0, found, 1), 1 / _MOST_GAIN, _MOST_GAIN)
        )

    def shift(self, change: Array) -> Array:
        """What the bias must add after a change of weight, so that the means agree."""
        mean_given, mean_lacking = self._means
        return np.asarray(mean_lacking - mean_given @ change)


def _solved(hessians: Array, diagonals: Array, wanted: Array) -> Array:
    """Solve each group's system with the Hessian's diagonal replaced. A failed group gets zeros."""
    solution = np.zeros_like(wanted)
    for group, hessian in enumerate(hessians):
        matrix = hessian.copy()
        np.fill_diagonal(matrix, diagonals[group])
        _, found, failed = sposv(matrix.T, wanted[group], overwrite_a=True)
        if not failed:
            solution[group] = found
    return solution
