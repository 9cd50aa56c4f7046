"""Graph forms that keep onnxruntime's optimiser from breaking or degrading a quantized model."""

import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.traverse import all_nodes, input_at, name_of, writes
from qanalyze.graph.weights import float_constant
from qanalyze.quant.emit import NodeBuilder
from qanalyze.quant.grid import Grid
from qanalyze.quant.placement import NodeQuantConfig
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.opset import opset_of

_TYPED_QUANTIZERS = 21
"""From this opset on, QuantizeLinear has the attribute output_dtype."""


def repeat_quantizers(model: ir.Model, names: Names) -> None:
    """Repeat each int8 quantizer after a float node that only moves its values.

    The values stay the same. Else the optimiser adds such a pair itself, and then fails on it.
    """
    for node in all_nodes(model.graph) if opset_of(model) >= _TYPED_QUANTIZERS else ():
        source = input_at(node, 0) if operator(node).keeps_scale else None
        decoder = None if source is None else source.producer()
        if decoder is None or not is_op(decoder, "DequantizeLinear"):
            continue
        codes, *parameters = (value for value in decoder.inputs if value is not None)
        for value in writes(node) if is_op(codes.producer(), "QuantizeLinear") else ():
            if not (value.uses() and all(is_op(n, "QuantizeLinear") for n in value.consumers())):
                builder = NodeBuilder(node, names, name_of(value))
                again = builder.node("QuantizeLinear", [value, *parameters])
                builder.take_over(value, builder.node("DequantizeLinear", [again, *parameters]))


def loses_when_fused(node: ir.Node, grid: Grid, unit: NodeQuantConfig, recipe: Recipe) -> bool:
    """Whether MatMulNBits would round wide activations to 8 bits. Scales on axis -1 avoid it.

    A scheme that quantizes only the weights is left to fuse, as that is how it gains speed.
    """
    weight, format = float_constant(input_at(node, 1)), grid.format
    by_column = weight is not None and (weight.ndim, grid.axis) == (2, 1)
    narrow = format.type == "int" and format.per == "channel" and format.bits <= 8
    wide = recipe.default.activations.bits < 32 and unit.formats[1].bits > 8
    return is_op(node, "MatMul") and by_column and narrow and wide


def breaks_when_fused(node: ir.Node, index: int, grid: Grid, unit: NodeQuantConfig) -> bool:
    """The integer MatMul takes scales by channel only for a matrix on the right.

    The optimiser fuses other weights even so, and then fails, unless a Reshape is in the way.
    """
    integers = any(quantizer.format.type == "int" for quantizer in unit.inputs.values())
    unsupported = grid.axis is not None and (index, grid.axis) != (1, 1)
    return is_op(node, "MatMul") and integers and unsupported


def kernel_rank(node: ir.Node) -> int | None:
    """The number of spatial axes of a convolution, if its attributes or its float weight tell."""
    array = float_constant(input_at(node, 1))
    if array is not None:
        return array.ndim - 2
    return len(node.attributes.get_ints("kernel_shape") or ()) or None


def split_off_bias(
    node: ir.Node, unit: NodeQuantConfig, rank: int | None, names: Names
) -> ir.Value | None:
    """Add a float bias apart from an integer product, or the optimiser would requantize it.

    Returns the value that has taken over the node's output, if any.
    """
    value = input_at(node, operator(node).bias)
    bias = float_constant(value)
    if bias is None or not (0 in unit.inputs and unit.inputs[0].format.is_static_int):
        return None
    if is_op(node, "Gemm"):
        bias = bias * bias.dtype.type(node.attributes.get_float("beta", 1.0))
        node.attributes.pop("beta", None)
    elif rank is not None:
        bias = bias.reshape(-1, *[1] * rank)
    else:
        return None
    node.resize_inputs(2)
    return NodeBuilder(node, names, name_of(value)).add_to_output("apart", bias)
