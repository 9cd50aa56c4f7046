"""Which axes of a weight are its input and output channels."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import Role, is_op, multiplies, role
from qanalyze.graph.traverse import input_at
from qanalyze.graph.weights import float_constant
from qanalyze.metrics.figures import Array


def weight_axes(node: ir.Node, index: int, rank: int) -> tuple[int | None, int | None]:
    """For a weight of `rank` at input `index`: its output-channel axis, and the summed axis.

    An embedding table's channels are its rows, and its second axis is given as the summed one.
    """
    if role(node) is Role.CONVOLUTION and index == 1:
        return (0, 1) if node.op_type == "Conv" else (1, 0)
    if role(node) is Role.PRODUCT and rank == 1:
        return None, 0
    if node.op_type == "Gemm":
        flipped = node.attributes.get_int("transB" if index else "transA", 0)
        return (0, 1) if bool(flipped) == bool(index) else (1, 0)
    if node.op_type == "MatMul":
        return (rank - 1, rank - 2) if index else (rank - 2, rank - 1)
    if role(node) is Role.LOOKUP and rank == 2:
        rows = node.attributes.get_int("axis", 0) % 2
        return rows, 1 - rows
    if role(node) is Role.RECURRENT and rank == 3:
        return 1, 2
    return _einsum_axes(node, index, rank) if is_op(node, "Einsum") else (None, None)


def _einsum_axes(node: ir.Node, index: int, rank: int) -> tuple[int | None, int | None]:
    """The last axis that only the weight brings to the output, and the last that is summed."""
    left, arrow, output = node.attributes.get_string("equation", "").partition("->")
    terms = left.replace(" ", "").split(",")
    labels = terms.pop(index)
    labels = labels.replace("...", "." * (rank - len(labels) + 3))
    others = "".join(terms)
    kept = set(output) if arrow else {label for label in labels if left.count(label) == 1}
    named = [(axis, label) for axis, label in enumerate(labels) if label != "."]
    channels = [axis for axis, label in named if label in kept and label not in others]
    summed = [axis for axis, label in named if label not in kept]
    return (channels[-1], summed[-1]) if channels and summed else (None, None)


@dataclass(frozen=True)
class WeightLayout:
    """The channels of a weight, and its view as one matrix for each group."""

    shape: tuple[int, ...]
    output_axis: int
    input_axis: int
    groups: int = 1
    convolves: bool = False
    """Whether it is a convolution's weight, whose axes after the second are kernel positions."""

    @classmethod
    def of_input(cls, node: ir.Node, index: int, shape: tuple[int, ...]) -> Self | None:
        """The layout of a node's weight at input `index`, or None if that has no channel axes."""
        output_axis, input_axis = weight_axes(node, index, len(shape))
        if output_axis is None or input_axis is None:
            return None
        groups = node.attributes.get_int("group", 1)
        return cls(shape, output_axis, input_axis, groups, role(node) is Role.CONVOLUTION)

    @classmethod
    def of(cls, node: ir.Node, shape: tuple[int, ...]) -> Self | None:
        """The layout of the second input of a Conv, ConvTranspose, Gemm or MatMul.

        None for a vector.
        """
        return cls.of_input(node, 1, shape) if multiplies(node) else None

    @property
    def channel_axes(self) -> range:
        """The axes along which a weight's scale may vary: all but the positions in a kernel."""
        return range(len(self.shape))[: 2 if self.convolves else None]

    @property
    def activation_axis(self) -> int:
        """The channel axis of the node's input and output, counted from the end."""
        return 1 - len(self.shape) if self.convolves else -1

    @property
    def inputs(self) -> int:
        """The number of input channels, over all groups."""
        return self._channels(self.input_axis)

    @property
    def outputs(self) -> int:
        """The number of output channels, over all groups."""
        return self._channels(self.output_axis)

    def scale_inputs(self, weight: Array, factors: Array) -> Array:
        """`weight` with each input channel multiplied by its factor."""
        return self._scale(weight, factors, self.input_axis)

    def scale_outputs(self, weight: Array, factors: Array) -> Array:
        """`weight` with each output channel multiplied by its factor."""
        return self._scale(weight, factors, self.output_axis)

    def input_peaks(self, weight: Array) -> Array:
        """The largest magnitude in each input channel."""
        return self._peaks(weight, self.input_axis)

    def output_peaks(self, weight: Array) -> Array:
        """The largest magnitude in each output channel."""
        return self._peaks(weight, self.output_axis)

    @property
    def outputs_first(self) -> bool:
        """Whether the output channels come before the input channels, as in Conv."""
        return self.output_axis < self.input_axis

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The shape of `matrices`. Each position in a kernel counts as a channel of its own."""
        rows, columns = math.prod(self.shape[: self._split]), math.prod(self.shape[self._split :])
        if self.outputs_first:
            return self.groups, columns, rows // self.groups
        return 1, rows, columns

    def matrices(self, tensor: Array) -> Array:
        """`tensor` as [groups, inputs, outputs], without a copy."""
        groups, inputs, outputs = self.sizes
        if self.outputs_first:
            return tensor.reshape(groups, outputs, inputs).transpose(0, 2, 1)
        return tensor.reshape(groups, inputs, outputs)

    def tensor(self, matrices: Array, order: Array) -> Array:
        """The inverse of `matrices`, for matrices whose inputs are permuted by `order`."""
        tensor = np.empty(self.shape, matrices.dtype)
        self.matrices(tensor)[np.arange(self.groups)[:, None], order] = matrices
        return tensor

    def broadcast(self, vector: Array, of_outputs: bool) -> Array:
        """One number for each input or output of `matrices`, shaped to broadcast to the tensor."""
        leads = of_outputs == self.outputs_first
        return vector.reshape(
            [size if (axis < self._split) == leads else 1 for axis, size in enumerate(self.shape)]
        )

    @property
    def _split(self) -> int:
        """The axes before this one make up one side of a matrix, and the others the other side."""
        return max(self.output_axis, self.input_axis)

    def _channels(self, axis: int) -> int:
        # Axis 0 holds the channels of all groups, and axis 1 those of one group.
        return self.shape[axis] * (self.groups if axis else 1)

    def _grouped(self, weight: Array, axis: int) -> tuple[Array, tuple[int, ...]]:
        """`weight` with the groups on a new first axis, and the axes that are not channels."""
        grouped = weight.reshape(self.groups, len(weight) // self.groups, *weight.shape[1:])
        return grouped, tuple(other for other in range(1, grouped.ndim) if other != axis + 1)

    def _scale(self, weight: Array, factors: Array, axis: int) -> Array:
        grouped, others = self._grouped(weight, axis)
        spread = np.expand_dims(factors.reshape(self.groups, -1), others)
        return np.asarray(grouped * spread).reshape(weight.shape)

    def _peaks(self, weight: Array, axis: int) -> Array:
        grouped, others = self._grouped(np.abs(weight), axis)
        return np.asarray(grouped.max(axis=others)).reshape(-1)


def weight_layout(node: ir.Node) -> WeightLayout | None:
    """The layout of a node's second input, if that is a float weight."""
    weight = float_constant(input_at(node, 1))
    return None if weight is None else WeightLayout.of(node, weight.shape)


def matrix_view(
    node: ir.Node, index: int, shape: tuple[int, ...], transposed: bool
) -> WeightLayout | None:
    """The layout of the weight at input `index`, if the node uses it as `matrices` gives it.

    `transposed` says that the weight passes a Transpose on its way to the node.
    """
    layout = WeightLayout.of_input(node, index, shape)
    if layout is None:
        return None
    if layout.convolves:
        return layout if layout.outputs_first or layout.groups == 1 else None
    if role(node) is Role.RECURRENT:
        return layout if index == 1 else None
    if len(shape) != 2 or index > 1 or is_op(node, "Einsum"):
        return None
    return WeightLayout(shape, layout.input_axis, layout.output_axis) if transposed else layout
