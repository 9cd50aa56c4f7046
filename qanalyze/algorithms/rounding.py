"""Rounding each layer's weight to integers by GPTQ.

1. Search for the scales that leave the least error, weighted by each input's mean square.
2. Round by GPTQ (`gptq.py`) with the Hessian of the training samples. Where the kernel adds pairs
   of products in 16 bits, keep each pair of weights small enough not to saturate.
3. Keep that only if it beats the nearest integers on example inputs of the validation samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from qanalyze.algorithms.gptq import ErrorFeedback, IntegerLevels, round_to_integers
from qanalyze.algorithms.layers import WIDEST_REPAIRED, Layer
from qanalyze.algorithms.step import LayerStep
from qanalyze.algorithms.sweep import InputNeeds, LayerInputs, LayerResult
from qanalyze.calibration.hessians import InputHessian
from qanalyze.graph.operators import is_op
from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array
from qanalyze.quant.qparams import QuantParams
from qanalyze.quant.saturation import PAIR_LIMIT, bound_pairs, partners
from qanalyze.quant.weights import stored_rounding, weight_qparams
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.steps import Action

_FINE_BITS = 6  # weights with at least this many bits get the `fine` effort
_LEAST_ROWS = 512  # even a narrow layer's Hessian gets this many input vectors


@dataclass(frozen=True)
class Effort:
    """How much work a weight's rounding gets."""

    rows_per_input: int
    """The Hessian gets this many input vectors for each of the layer's input channels."""
    most_rows: int
    """The Hessian gets no more vectors than this in all."""
    widest_hessian: int
    """A Hessian with more inputs keeps only blocks of at most this size along its diagonal."""
    shrinks: tuple[float, ...]
    """The factors on each min-max scale that are tried."""
    damping: float = 0.5
    """The Hessian's diagonal is raised by this share, times its inputs over its rows. With more
    damping, the rounding gains a little less on the samples, and suits other data better."""


@dataclass(frozen=True, kw_only=True)
class RoundingStep(LayerStep):
    """The base of the steps that round by GPTQ."""

    action: ClassVar[Action] = "round"

    widest: int = WIDEST_REPAIRED
    """Weights of more bits than this keep their nearest integers."""
    coarse: Effort = Effort(64, 32768, 4608, tuple(1 - step / 20 for step in range(10)), 2.0)
    """The effort for weights of under 6 bits."""
    fine: Effort = Effort(16, 4096, 768, (1,))
    """The effort for wider weights, which have far less to gain, and nothing from smaller
    scales."""

    def needs(self, layer: Layer) -> InputNeeds | None:
        if layer.config.weights[1].bits > self.widest or is_op(layer.node, "ConvTranspose"):
            return None
        effort = self._effort(layer)
        inputs = layer.weight.size // layer.layout.outputs
        rows = min(max(effort.rows_per_input * inputs, _LEAST_ROWS), effort.most_rows)
        return InputNeeds(rows, effort.widest_hessian)

    def is_done(self, layer: Layer, recipe: Recipe) -> bool:
        return layer.name in recipe.weight_scales

    def rounded(self, layer: Layer, hessian: InputHessian) -> tuple[QuantParams, Array]:
        """The scales and the integers of a layer's weight."""
        use = layer.use
        qparams = weight_qparams(layer.weight, use, None)
        # One scale for a whole tensor is coarse for most channels, so it gets the coarse effort.
        effort = self.coarse if use.axis is None and use.order is None else self._effort(layer)
        shrinks = (1, 0.5) if use.format.pow2 else effort.shrinks
        if shrinks != (1,):
            qparams = _with_best_scales(layer, qparams, hessian.power, shrinks)
        return qparams, _gptq(layer, qparams, hessian, self._effort(layer).damping)

    def _effort(self, layer: Layer) -> Effort:
        return self.coarse if layer.config.weights[1].bits < _FINE_BITS else self.fine


@dataclass(frozen=True, kw_only=True)
class GPTQ(RoundingStep):
    """Rounds each weight so that its layer's output changes least."""

    name: ClassVar[str] = "gptq"
    detail: ClassVar[str] = "GPTQ"

    min_gain: float = -1.5
    """Each layer's rounding has already won on the validation samples. Until the biases are
    corrected, the whole model's QSNR varies by a dB or so, so only a clear loss rejects the
    step."""

    def refine(self, layer: Layer, inputs: LayerInputs, recipe: Recipe) -> Iterator[LayerResult]:
        hessian, weight = inputs.exact, layer.weight.reshape(layer.use.shape)
        if hessian.examples is None:
            return
        qparams, codes = self.rounded(layer, hessian)
        nearest, rounded = (
            np.square(hessian.examples @ layer.matrices(weight - x.reshape(weight.shape))).sum()
            for x in (layer.quantized_weight(recipe), qparams.decode(codes))
        )
        if rounded < nearest:
            yield stored_rounding(weight, qparams, codes)


def _by_block(layer: Layer, parameter: Array) -> Array:
    """Scales or zero points as float32 [groups, blocks, outputs]."""
    if layer.config.weights[1].block_size is None:
        groups, _, outputs = layer.layout.sizes
        shaped = np.broadcast_to(parameter, groups * outputs).reshape(groups, 1, outputs)
    else:
        shaped = replace(layer.layout, shape=parameter.shape).matrices(parameter)
    return np.ascontiguousarray(shaped, np.float32)


def _with_best_scales(
    layer: Layer, qparams: QuantParams, power: Array, shrinks: tuple[float, ...]
) -> QuantParams:
    """Shrink each scale by the factor that leaves the least error when rounding to nearest."""
    format, values = qparams.format, np.ascontiguousarray(layer.matrices(layer.weight))
    groups, inputs, _ = values.shape
    powers = power.reshape(groups, inputs).astype(np.float32)
    numbers = format.block_size or inputs, *format.limits
    zero_point = _by_block(layer, qparams.zero_point)
    scales = [layer.use.storable(qparams.scale * np.float32(factor)) for factor in shrinks]
    totals = []
    for scale in scales:
        errors = _nearest_errors(values, _by_block(layer, scale), zero_point, powers, numbers)
        if format.block_size is None:
            totals.append(errors.sum() if qparams.axis is None else errors.reshape(-1))
        else:
            totals.append(np.empty(scale.shape, np.float32))
            replace(layer.layout, shape=scale.shape).matrices(totals[-1])[...] = errors
    best = np.take_along_axis(np.array(scales), np.argmin(totals, axis=0, keepdims=True), axis=0)
    return replace(qparams, scale=best[0, ...])


@vector_kernel
def _nearest_errors(
    values: Array, scales: Array, zero_points: Array, powers: Array, numbers: tuple[int, int, int]
) -> Array:
    """The weighted squared error of the nearest integers, for each of the scales."""
    block_size, least, most = numbers[0], np.float32(numbers[1]), np.float32(numbers[2])
    totals = np.zeros(scales.shape, np.float32)
    for group in range(values.shape[0]):
        for row in range(values.shape[1]):
            at, weights = (group, row // block_size), values[group, row]
            scale, zero, total, power = scales[at], zero_points[at], totals[at], powers[group, row]
            for i in range(weights.size):
                code = min(max(np.rint(weights[i] / scale[i]) + zero[i], least), most)
                total[i] += power * (weights[i] - (code - zero[i]) * scale[i]) ** 2
    return totals


def _gptq(layer: Layer, qparams: QuantParams, hessian: InputHessian, damping: float) -> Array:
    """Round a layer's weight by GPTQ, and return the integers in the weight's stored shape."""
    use, values = layer.use, layer.matrices(layer.weight)
    (groups, inputs, outputs), (parts, width) = values.shape, hessian.power.shape
    if hessian.covariance is None:
        feedback = ErrorFeedback.none(hessian.power)
    else:  # the fewer the vectors, the less their correlations are to be trusted
        share = float(np.clip(damping * width / hessian.rows, 0.02, 1))
        feedback = ErrorFeedback.of(hessian.covariance, share)
    # Each block of the Hessian is rounded as a group of its own, in the order of the feedback.
    order, each = feedback.order, np.arange(parts)[:, None]
    places = np.tile(np.arange(inputs), groups).reshape(parts, width)
    partner = np.full(order.shape, -1)
    if use.order is not None:
        local = partners(layer.node, layer.weight.shape, inputs)[places] - places[:, :1]
        inside = (local >= 0) & (local < width)
        partner = np.where(inside, np.argsort(order)[each, np.where(inside, local, 0)], -1)
    integers = IntegerLevels(
        np.repeat(_by_block(layer, qparams.scale), parts // groups, axis=0),
        np.repeat(_by_block(layer, qparams.zero_point), parts // groups, axis=0),
        (places // (use.format.block_size or inputs))[each, order],
        use.format.limits,
        partner[each, order],
        PAIR_LIMIT,
    )
    ordered = np.ascontiguousarray(values.reshape(parts, width, outputs)[each, order])
    unordered = np.empty(ordered.shape, np.int16)
    unordered[each, order] = round_to_integers(ordered, feedback, integers)
    codes = np.empty(layer.weight.shape, np.int16)
    layer.matrices(codes)[...] = unordered.reshape(values.shape)
    if use.order is not None:
        bound_pairs(codes.transpose(use.order))
    return codes.reshape(use.shape)
