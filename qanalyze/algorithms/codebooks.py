"""Hessian-weighted codebooks: coding a weight so that its layer's output changes least.

1. Divide by a scale for each input or output channel.
2. Fit the levels by k-means, weighting each value by the importance that the Hessian gives its
   input channel, as in SqueezeLLM (Kim et al., 2024). Or use equal steps.
3. Round to the levels with GPTQ's error feedback. Along a trellis (`viterbi.py`), the same bits
   choose among twice the levels, which leaves up to 2 dB less error.
4. Store the values whose error would cost more than their bytes in a sparse list of outliers.

A `CodebookConfig` says which of these a weight uses.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from qanalyze.algorithms.gptq import CodebookLevels, ErrorFeedback, Rounded, round_to_codebook
from qanalyze.algorithms.viterbi import trellis_error
from qanalyze.calibration.hessians import InputHessian
from qanalyze.codecs.coded import Codebook, Coded, index_bits, suits_half
from qanalyze.codecs.entropy import symbol_bits
from qanalyze.codecs.kmeans import Bins, KMeans
from qanalyze.codecs.trellis import SUBSETS, halved
from qanalyze.graph.weight_layout import WeightLayout
from qanalyze.metrics.figures import Array

_BINS = 1024
_SAMPLE_ELEMENTS = 1 << 16
_SAMPLE_OUTPUTS = 96
_EXTREME_OUTPUTS = 24
_OUTLIER_WORTH = 32 * 2 * math.log(2)
"""An outlier is stored in 32 bits. Spread over the other elements instead, those bits would save
this many mean squared errors, so only a larger error is worth an outlier."""
_UNIFORM_REACH = 127
# For Gaussian values, steps of this × σ / n have an entropy of log2(n) bits.
_GAUSSIAN_WIDTH = math.sqrt(2 * math.pi * math.e)
_SCALE_OCTAVES = 12
_TRELLIS_LEVELS = {False: (2, 128), True: (3, 54)}
"""The least and the most levels that can use a trellis, by `CodebookConfig.uniform`.

A trellis needs a table of twice the levels, which sets the upper limit. With very few equal steps
one level must be zero, which sets the lower limit. A codebook of three levels has no trellis, so
that its error lies between those of one bit and of two.
"""
_DEAD_ZONE = 0.15
"""With equal steps and no trellis, values round toward zero by this extra share of a step. Zeros
become more common, which saves the entropy coder more than the added error costs."""
_SHRINKS = (1.0, 0.92, 0.85, 0.78)  # the factors that are tried on the levels of a trellis
_SHRINK_SAMPLE = 8192  # the number of values that they are tried on
# A trellis's error, as a multiple of the error of the nearest level in its doubled table.
_TRELLIS_NOISE = 2.7


@dataclass(frozen=True)
class CodebookConfig:
    """The options for coding a weight, apart from its number of levels."""

    damping: float | None = None
    """The share by which the Hessian's diagonal is raised. None turns error feedback off."""
    outlier_share: float = 0.0
    """The share of extreme values that k-means ignores, as they will be stored as outliers."""
    in_scales: bool = False
    out_scales: bool = False
    uniform: bool = False
    """Use equal steps in place of k-means, finer for important inputs. They suit an entropy
    coder."""
    trellis: bool = False
    """Use trellis coding wherever the number of levels allows it."""

    def has_trellis(self, levels: float) -> bool:
        least, most = _TRELLIS_LEVELS[self.uniform]
        return self.trellis and least <= levels <= most and (self.uniform or levels != 3)


@dataclass(frozen=True)
class CodingEstimate:
    """The error and size of a whole coded tensor, estimated from some of its output channels."""

    error: float
    """The squared error at the layer's output. Its unit depends on the config's `out_scales`."""
    index_bits: float
    """The bits per index: their entropy for a uniform config, and otherwise log2 of the levels."""
    other_bytes: float
    """The bytes of the table, the scales and the outliers."""


@dataclass(frozen=True)
class WeightMatrix:
    """One weight, with the Hessian of its inputs."""

    values: Array
    view: WeightLayout
    hessian: InputHessian
    table_bits: int
    keeps_zeros: bool

    def feedback(self, damping: float | None) -> ErrorFeedback:
        if damping is None or self.hessian.covariance is None:
            return ErrorFeedback.none(self.hessian.power)
        return ErrorFeedback.of(self.hessian.covariance, damping)


class CodebookEncoder:
    """Codes one weight under one config, or estimates the cost of that, at any number of levels."""

    def __init__(
        self, layer: WeightMatrix, config: CodebookConfig, feedback: ErrorFeedback
    ) -> None:
        self._layer, self.config, self._feedback = layer, config, feedback
        self._values = values = layer.view.matrices(layer.values)
        self._in_scale, self._out_scale = self._scales()
        scaled = values / self._in_scale[:, None] / self._out_scale[:, None]
        peaks = np.maximum(scaled.max(axis=(0, 1)), -scaled.min(axis=(0, 1)))
        self._sample, self._multiplicity = _sample_outputs(peaks, values.size)
        self._scaled_sample = self._ordered(scaled[:, :, self._sample])
        self._importance = feedback.importance * self._in_scale[feedback.order] ** 2

    def trial(self, levels: float) -> CodingEstimate:
        """Estimate the error and the size that `encode` would give."""
        table, done = self._round(levels, self._sample)
        error = self._layer.hessian.error(done.errors, self._feedback.order)
        error = error / self._out_scale[:, self._sample] ** 2 @ self._multiplicity
        outliers = done.outliers.sum(axis=(0, 1)) @ self._multiplicity
        other = 4 * float(outliers) + sum(scale.nbytes for scale in self._stored_scales)
        if not self.config.uniform:
            return CodingEstimate(float(error.sum()), math.log2(levels), other + table.nbytes)
        usual = done.indices[:, :, self._multiplicity == self._multiplicity.max()]
        rows, count = usual.reshape(-1, usual.shape[2]), table.stored.shape[1]
        if self.config.has_trellis(levels):
            rows = halved(rows, count)
        bits = symbol_bits(rows, count)
        return CodingEstimate(float(error.sum()), bits, other)

    def encode(self, levels: float, dtype: np.dtype[np.floating]) -> Coded:
        """Code the whole tensor with this many levels, or with equal steps of the same entropy."""
        view, order = self._layer.view, self._feedback.order
        table, done = self._round(levels, slice(None))
        if (frequent := self._layer.hessian.frequent) is not None:
            done.outliers[:, :, frequent], done.errors[:, :, frequent] = True, 0
        trellis, (groups, inputs, outputs) = self.config.has_trellis(levels), view.sizes
        paths = (groups, outputs, inputs) if view.outputs_first else (inputs, outputs, 1)
        indices = view.tensor(done.indices, order).reshape(-1)
        positions = np.flatnonzero(view.tensor(done.outliers, order))
        apart = self._layer.values.reshape(-1)[positions]
        if positions.size and self._feedback.cholesky is not None:
            apart = apart - view.tensor(done.errors, order).reshape(-1)[positions]
        if suits_half(apart):
            apart = apart.astype(np.float16)
        if self.config.uniform:
            low, high = int(indices.min()), int(indices.max())
            if trellis:  # Trim the table so that it stays symmetric and keeps its subsets.
                low = min(low, 255 - high, 124) // SUBSETS * SUBSETS
                high = 255 - low
            indices -= np.uint8(low)
            table = Codebook(table.stored[:, : high - low + 1], table.offset + low, table.scale)
        return Coded(
            view.shape,
            dtype,
            index_bits(table.stored.shape[1], trellis),
            table,
            indices,
            scales=self._stored_scales,
            outlier_positions=positions if positions.size else None,
            outlier_values=apart if positions.size else None,
            radix=None if self.config.uniform else int(levels),
            trellis=paths if trellis else None,
        )

    def _round(self, levels: float, outputs: Array | slice) -> tuple[Codebook, Rounded]:
        table, limit = self._steps(levels) if self.config.uniform else self._codebook(int(levels))
        order, out_scale = self._feedback.order, np.ascontiguousarray(self._out_scale[:, outputs])
        codebook = CodebookLevels(
            table.levels[0],
            np.ascontiguousarray(self._in_scale[order]),
            out_scale,
            np.ascontiguousarray(np.broadcast_to(limit, order.shape), np.float32),
            self._layer.keeps_zeros,
            self.config.has_trellis(levels),
            _DEAD_ZONE if self.config.uniform and not self.config.has_trellis(levels) else 0.0,
        )
        values = self._ordered(self._values[:, :, outputs])
        return table, round_to_codebook(values, self._feedback, codebook)

    def _steps(self, levels: float) -> tuple[Codebook, Array]:
        power = np.square(self._scaled_sample, dtype=np.float64).mean(axis=(0, 1))
        spread = math.sqrt(np.average(power, weights=self._multiplicity)) or 1.0
        step = float(np.float32(_GAUSSIAN_WIDTH * spread / levels))
        if self.config.has_trellis(levels):
            return Codebook(np.arange(256, dtype=np.uint8)[None], -127.5, step / 2), np.array(
                2 * step
            )
        stored = np.arange(2 * _UNIFORM_REACH + 1, dtype=np.uint8)[None]
        return Codebook(stored, -_UNIFORM_REACH, step), np.array(step)

    def _codebook(self, levels: int) -> tuple[Codebook, Array]:
        trellis = self.config.has_trellis(levels)
        count = 2 * levels if trellis else levels
        centroids = np.sort(np.resize(self._kmeans.centroids(count), count))
        if self._layer.keeps_zeros:
            centroids[np.abs(centroids).argmin()] = 0
        table = Codebook.of(centroids, self._layer.table_bits)
        noise = self._kmeans.bins.error(table.levels[0])
        if trellis:
            table = Codebook.of(_shrunk(centroids, self._kmeans.bins), self._layer.table_bits)
            noise *= _TRELLIS_NOISE
        if not self.config.outlier_share:
            return table, np.array(np.inf)
        return table, np.sqrt(_OUTLIER_WORTH * noise / self._values.size / self._importance)

    @cached_property
    def _kmeans(self) -> KMeans:
        """The clusterings of the values, weighted by their inputs' importance."""
        sample = self._scaled_sample
        counts = np.broadcast_to(self._multiplicity, sample.shape)
        weights = self._importance[:, :, None] * counts
        return _weighted(sample.ravel(), counts.ravel(), weights.ravel(), self.config.outlier_share)

    def _scales(self) -> tuple[Array, Array]:
        """The input scales as [inputs] and the output scales as [groups, outputs], all near 1."""
        squares = np.square(self._values)
        groups, inputs, outputs = squares.shape
        in_scale, out_scale = np.ones(inputs, np.float32), np.ones((groups, outputs), np.float32)
        # The number of distinct scales in an octave. Fewer of them compress better.
        steps = 3 if self.config.uniform else 8
        if self.config.out_scales:
            out_scale = _near_one(squares.mean(axis=1), steps)
        power = np.ones(inputs)
        if self.config.in_scales:
            power = np.einsum("gio,go->i", squares, out_scale**-2)
        if self.config.uniform:
            importance = np.empty((groups, inputs))
            np.put_along_axis(importance, self._feedback.order, self._feedback.importance, axis=1)
            power = np.sqrt(power) / np.exp(np.log(importance).mean(axis=0))
        if self.config.in_scales or self.config.uniform:
            in_scale = _near_one(power, steps)
        if self.config.out_scales and self.config.in_scales and not self.config.uniform:
            out_scale = _near_one(np.einsum("gio,i->go", squares, in_scale**-2), steps)
        return in_scale, out_scale

    @cached_property
    def _stored_scales(self) -> tuple[Array, ...]:
        sides = ((self._in_scale, False), (self._out_scale, True))
        return tuple(
            self._layer.view.broadcast(scale.astype(np.float16), of_outputs)
            for scale, of_outputs in sides
            if (scale != 1).any()
        )

    def _ordered(self, matrices: Array) -> Array:
        order = self._feedback.order
        return np.ascontiguousarray(matrices[np.arange(len(order))[:, None], order])


def _shrunk(levels: Array, bins: Bins) -> Array:
    """Shrink the levels toward the mean by the factor that gives the trellis the least error.

    The factors are tried on values drawn from `bins`.
    """
    passed = np.cumsum(bins.weight)
    shares = (np.random.default_rng(0).permutation(_SHRINK_SAMPLE) + 0.5) / _SHRINK_SAMPLE
    values = bins.mean[np.searchsorted(passed, shares * passed[-1])].astype(np.float32)
    tried: list[Array] = [values.mean() + (levels - values.mean()) * factor for factor in _SHRINKS]
    return min(tried, key=partial(trellis_error, values))


def _near_one(power: Array, steps: int) -> Array:
    """The roots of `power` over their median, rounded to `steps` float16 values an octave."""
    live = power[power > 0]
    with np.errstate(divide="ignore"):
        octaves = np.log2(power / (np.median(live) if live.size else 1)) / 2
    octaves = np.rint(np.clip(octaves, -_SCALE_OCTAVES, _SCALE_OCTAVES) * steps) / steps
    return np.asarray(np.exp2(octaves).astype(np.float16).astype(np.float32))


def _sample_outputs(peaks: Array, size: int) -> tuple[Array, Array]:
    """Pick some output channels, including the most extreme, and say how many each stands for."""
    wanted = max(_SAMPLE_OUTPUTS, _SAMPLE_ELEMENTS * peaks.size // size)
    if peaks.size <= wanted + _EXTREME_OUTPUTS:
        return np.arange(peaks.size), np.ones(peaks.size)
    extreme, rest = np.split(np.argsort(-peaks, kind="stable"), [_EXTREME_OUTPUTS])
    step = rest.size / wanted
    usual = rest[(np.arange(wanted) * step + step / 2).astype(np.intp)]
    return np.append(extreme, usual), np.repeat([1, step], [_EXTREME_OUTPUTS, wanted])


def _weighted(values: Array, counts: Array, weights: Array, share: float) -> KMeans:
    """Set up weighted k-means, leaving out the `share` of the values that lie farthest out."""
    order = np.argsort(values)
    passed = np.cumsum(counts[order])
    first, last = np.searchsorted(passed, passed[-1] * np.array([share / 2, 1 - share / 2]))
    order = order[first : last + 1]
    values, weights = values[order], weights[order]
    edges = Bins.of_sorted(values, _BINS).edges
    weight = np.add.reduceat(weights, edges[:-1])
    mean = np.add.reduceat(weights * values, edges[:-1]) / weight
    offsets = values - np.repeat(mean, np.diff(edges))
    return KMeans(Bins(edges, weight, mean, np.add.reduceat(weights * offsets**2, edges[:-1])))
