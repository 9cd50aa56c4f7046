"""Bias correction: adding back the mean error that quantizing gives each output channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.errors import FormatError, OptionError
from qanalyze.graph.names import Names
from qanalyze.graph.operators import Role, is_op, multiplies, operator, role, weight_axes
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.graph.weights import float_constant
from qanalyze.quant.emit import Chain
from qanalyze.quant.formats import Format
from qanalyze.rewrite.fusion import replace_constant

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class BiasCorrection:
    """What is added to each output channel, ahead of any Relu, while a node has these formats."""

    weights: Format
    activations: Format
    shift: list[float]

    def __post_init__(self) -> None:
        if not all(abs(value) <= _LARGEST for value in self.shift):
            raise OptionError("each shift must be a finite number.")


def output_channels(node: ir.Node) -> tuple[int, int] | None:
    """For a node whose bias can be corrected: its output's channel axis, from the end, and size."""
    weight = float_constant(input_at(node, 1)) if multiplies(node) else None
    if weight is None or weight.ndim < 2:
        return None
    size = weight.shape[weight_axes(node, 1, weight.ndim)[0] or 0]
    groups = node.attributes.get_int("group", 1) if is_op(node, "ConvTranspose") else 1
    return 1 - weight.ndim if role(node) is Role.CONVOLUTION else -1, size * groups


def correct_bias(
    main: ir.Graph, node: ir.Node, correction: BiasCorrection, names: Names
) -> list[ir.Value]:
    """Shift a node whose norm has been folded. One without a bias input gets an Add behind it.

    Returns the value that has taken over the node's output, if any.
    """
    axis, size = output_channels(node) or (0, 0)
    if size != len(correction.shift) or not size:
        raise FormatError(
            f"the recipe corrects {len(correction.shift)} channels of {node.name!r}, whose weight "
            f"gives {size}. Run tune again."
        )
    dtype = np.asarray(float_constant(node.inputs[1])).dtype
    shift, index = np.array(correction.shift, np.float64), operator(node).bias
    bias = float_constant(input_at(node, index))
    if index is not None and (bias is not None or input_at(node, index) is None):
        shift = shift if bias is None else shift + bias * node.attributes.get_float("beta", 1.0)
        node.attributes.pop("beta", None)
        node.resize_inputs(index + 1)
        replace_constant(main, node, index, shift.astype(dtype), names)
        return []
    assert node.graph is not None
    chain = Chain(node.graph, names, name_of(node), signed=False)
    shaped = shift.reshape(-1, *[1] * (-1 - axis)).astype(dtype)
    shifted = chain.node("Add", [node.outputs[0], chain.constant("correction", shaped)])
    chain.take_over(node.outputs[0], shifted)
    return [shifted]
