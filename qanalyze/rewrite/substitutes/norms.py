"""Substitutes for the normalization layers."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qanalyze.graph.traverse import input_at, writes
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.replacement import Results
from qanalyze.rewrite.substitutes.formula import Formula

_EPSILON = 1e-5
_GROUP_NORM_PER_CHANNEL = 21
"""Before this opset, a GroupNormalization has a scale and a bias for each group."""


def _vectors(node: ir.Node) -> list[Array] | None:
    """The inputs after the first, if they are all constant vectors."""
    arrays = (float_constant(value) for value in node.inputs[1:])
    vectors = [array for array in arrays if array is not None and array.ndim == 1]
    return vectors if len(vectors) == len(node.inputs) - 1 else None


def _per_channel(
    new: Formula, x: ir.Value | None, rank: int, factor: Array, bias: Array
) -> ir.Value:
    """x × factor + bias. A depthwise Conv of size 1 rounds once, with a scale for each channel."""
    if rank == 2:
        return new("Add", new("Mul", x, factor), bias)
    return new("Conv", x, factor.reshape(-1, *[1] * (rank - 1)), bias, group=len(factor))


def _standardized(node: ir.Node, new: Formula, x: ir.Value | None, axes: Sequence[int]) -> ir.Value:
    """(x − mean) / √(variance + ε). RMSNormalization does not subtract the mean."""
    if node.op_type != "RMSNormalization":
        x = new("Sub", x, new.reduce("ReduceMean", x, axes))
    variance = new.reduce("ReduceMean", new("Mul", x, x), axes)
    epsilon = node.attributes.get_float("epsilon", _EPSILON)
    return new("Div", x, new("Sqrt", new("Add", variance, epsilon)))


def _in_three_axes(new: Formula, x: ir.Value | None, groups: int = 0) -> ir.Value:
    """As [batch, channels, the rest], whatever its rank is. `groups` may replace the channels."""
    return new("Reshape", x, [0, groups, -1])


def _shaped_like(new: Formula, y: ir.Value, x: ir.Value | None) -> ir.Value:
    return new("Reshape", y, new("Shape", x))


def _batch_norm(node: ir.Node, new: Formula) -> Results:
    is_training = node.attributes.get_int("training_mode", 0) or len(writes(node)) > 1
    if (vectors := _vectors(node)) is None or is_training:
        return None
    x, (gamma, beta, mean, variance) = node.inputs[0], vectors
    factor = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", _EPSILON))
    bias = beta - mean * factor
    if (shape := new.shape(x)) is not None:
        return [_per_channel(new, x, len(shape), factor, bias)]
    return [_shaped_like(new, _per_channel(new, _in_three_axes(new, x), 3, factor, bias), x)]


def _instance_norm(node: ir.Node, new: Formula) -> Results:
    if (vectors := _vectors(node)) is None:
        return None
    x, (gamma, beta) = node.inputs[0], vectors
    shape = new.shape(x)
    y, rank = (_in_three_axes(new, x), 3) if shape is None else (x, len(shape))
    y = _standardized(node, new, y, range(2, rank))
    if (gamma != 1).any() or beta.any():
        y = _per_channel(new, y, rank, gamma, beta)
    return [_shaped_like(new, y, x) if shape is None else y]


def _group_norm(node: ir.Node, new: Formula) -> Results:
    if (vectors := _vectors(node)) is None:
        return None
    x, (gamma, beta) = node.inputs[0], vectors
    grouped = _in_three_axes(new, x, node.attributes.get_int("num_groups", 1))
    y = _standardized(node, new, grouped, [2])
    if new.opset >= _GROUP_NORM_PER_CHANNEL:
        y = _in_three_axes(new, y, len(gamma))
    return [_shaped_like(new, _per_channel(new, y, 3, gamma, beta), x)]


def _layer_norm(node: ir.Node, new: Formula) -> Results:
    """LayerNormalization and RMSNormalization."""
    x, axis = node.inputs[0], node.attributes.get_int("axis", -1)
    if axis >= 0 and (shape := new.shape(x)) is not None:
        axis -= len(shape)
    if axis >= 0 or len(writes(node)) > 1:
        return None
    y = new("Mul", _standardized(node, new, x, range(axis, 0)), node.inputs[1])
    bias = input_at(node, 2)
    return [y if bias is None else new("Add", y, bias)]


SUBSTITUTES = {
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
}
