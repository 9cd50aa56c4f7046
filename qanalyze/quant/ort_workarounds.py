"""Graph forms that keep onnxruntime's optimiser from breaking or degrading a quantized model."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.shapes import inferred_values
from qanalyze.graph.traverse import all_nodes, input_at, name_of, writes
from qanalyze.graph.weights import constant, float_constant
from qanalyze.quant.emit import NodeBuilder
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.quant.qparams import QuantParams
from qanalyze.quant.weights import BIAS_LIMIT
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.opset import opset_of

_CARRIED_THROUGH = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_TYPED_QUANTIZERS = 21
"""From this opset on, QuantizeLinear has the attribute output_dtype."""


def repeat_quantizers(model: ir.Model, names: Names, *, typed: bool) -> None:
    """Repeat a quantizer after the float nodes that only move its values, which changes nothing.

    Otherwise the optimiser adds such a pair itself. It then fails if the pair is `typed` (see
    `has_typed_quantizers`), and aborts the process if a subgraph reads the pair.
    """
    for node in all_nodes(model.graph):
        source = input_at(node, 0) if operator(node).keeps_scale else None
        decoder = None if source is None else source.producer()
        if decoder is None or not is_op(decoder, "DequantizeLinear"):
            continue
        codes, *parameters = (value for value in decoder.inputs if value is not None)
        if not is_op(codes.producer(), "QuantizeLinear"):
            continue
        for value in _moved(node):
            users = value.consumers()
            ends = users and all(
                is_op(n, "QuantizeLinear") and n.graph is node.graph for n in users
            )
            if not ends and (typed or _enters_subgraph(value)):
                builder = NodeBuilder(node, names, name_of(value))
                copies = parameters
                if decoder.graph is not node.graph:
                    arrays = (np.asarray(constant(given)) for given in parameters)
                    copies = [builder.constant("parameter", array) for array in arrays]
                again = builder.node("QuantizeLinear", [value, *copies])
                builder.take_over(value, builder.node("DequantizeLinear", [again, *copies]))


def _moved(node: ir.Node) -> list[ir.Value]:
    """The outputs that hold some of the input's values. MaxPool's second is their indices."""
    return writes(node) if is_op(node, "Split") else writes(node)[:1]


def _enters_subgraph(value: ir.Value) -> bool:
    """Whether a subgraph reads a value, as it is or moved."""
    return any(
        node.graph is not value.graph
        or (index == 0 and operator(node).keeps_scale and any(map(_enters_subgraph, _moved(node))))
        for node, index in value.uses()
    )


def shield_outputs(model: ir.Model, names: Names) -> None:
    """Put a one-input Sum between a graph output and a quantizer that reads it after a reshape.

    The optimiser moves a quantizer upstream through a Transpose or a Reshape, and then applies it
    to the output too. A decoder's cache of keys would be rounded.
    """
    for quantizer in [node for node in all_nodes(model.graph) if is_op(node, "QuantizeLinear")]:
        value = quantizer.inputs[0]
        while value and (mover := value.producer()) and is_op(mover, *_CARRIED_THROUGH):
            if (value := mover.inputs[0]) and value.is_graph_output() and value.producer():
                builder = NodeBuilder(mover, names, name_of(value))
                builder.feed(0, builder.node("Sum", [value]))
                break


def keep_apart(rounded: ir.Value, names: Names, *, fused: bool) -> None:
    """Put a one-input Sum after a quantizer that the optimiser would fuse harmfully.

    - It fuses a Cast into the LayerNorm that follows, but has no LayerNorm for bfloat16.
    - Its integer AveragePool does not support dilations.
    - It gives each reader of a DequantizeLinear its own copy, after which a decomposed GELU or
      LayerNorm no longer fuses. That matters only with the `fused` placement.
    """
    last, users = rounded.producer(), rounded.consumers()
    pools = [node for node in users if is_op(node, "AveragePool")]
    for pool in pools:
        if set(pool.attributes.get_ints("dilations", ())) == {1}:
            del pool.attributes["dilations"]
    normalizes = is_op(last, "Cast") and any(is_op(node, "ReduceMean", "Pow") for node in users)
    normalizes |= (
        fused and len(users) > 1 and any(is_op(n, "Div", "ReduceMean", "Pow") for n in users)
    )
    if last is not None and (normalizes or any("dilations" in pool.attributes for pool in pools)):
        builder = NodeBuilder(last, names, name_of(rounded))
        builder.take_over(rounded, builder.node("Sum", [rounded]))


def keep_bias_apart(node: ir.Node, least_scale: float, names: Names, *, typed: bool) -> None:
    """Keep an integer MatMul from fusing with the Add after it into a Gemm, if that would break it.

    The optimiser rounds a Gemm's bias to int32, whether or not it fits. It also fails on the
    Reshape that it inserts before the Gemm, if the quantizer there is `typed`.
    """
    product = node.outputs[0]
    adds = [user for user in product.consumers() if is_op(user, "Add")]
    biases = [bias for add in adds for bias in map(float_constant, add.inputs) if bias is not None]
    overflows = any(
        float(np.abs(bias).max(initial=0)) > BIAS_LIMIT * least_scale for bias in biases
    )
    if overflows or (adds and typed):
        builder = NodeBuilder(node, names, name_of(product))
        builder.take_over(product, builder.node("Sum", [product]))


def gemm_prone(model: ir.Model) -> set[str]:
    """The MatMuls that the optimiser may join with an Add into a Gemm, which then stays in float.

    It does so where it knows that the input is a matrix, or knows its whole shape.
    """

    def is_open(value: ir.Value | None) -> bool:
        return value is not None and value.shape is not None and not value.shape.is_static()

    products = [node for node in all_nodes(model.graph) if is_op(node, "MatMul")]
    if not products or not any(map(is_open, model.graph.inputs)):
        return set(map(name_of, products))
    inferred = inferred_values(model)
    inputs = {name_of(node): inferred[name_of(node.inputs[0])] for node in products}
    return {name for name, x in inputs.items() if not is_open(x) or len(x.shape or ()) == 2}


def sum_biases(model: ir.Model, products: Collection[str]) -> None:
    """Turn the Add after each of these MatMuls into a Sum, which is the same but does not fuse."""
    for node in (node for node in all_nodes(model.graph) if node.name in products):
        for user in node.outputs[0].consumers():
            user.op_type = "Sum" if is_op(user, "Add") else user.op_type


def has_typed_quantizers(model: ir.Model, *, signed: bool) -> bool:
    """Whether the pairs that the optimiser adds would get a type that their zero point lacks."""
    return signed and opset_of(model) >= _TYPED_QUANTIZERS


def loses_when_fused(
    node: ir.Node, qparams: QuantParams, unit: NodeQuantConfig, recipe: Recipe
) -> bool:
    """Whether MatMulNBits would round wide activations to 8 bits. Scales on axis -1 avoid it.

    A scheme that quantizes only the weights is left to fuse, as that is how it gains speed.
    """
    weight, format = float_constant(input_at(node, 1)), qparams.format
    by_column = weight is not None and (weight.ndim, qparams.axis) == (2, 1)
    narrow = format.type == "int" and format.per == "channel" and format.bits <= 8
    wide = recipe.default.activations.bits < 32 and unit.formats[1].bits > 8
    return is_op(node, "MatMul", "Gemm") and by_column and narrow and wide


def breaks_when_fused(
    node: ir.Node, index: int, qparams: QuantParams, unit: NodeQuantConfig
) -> bool:
    """Whether the optimiser would fuse this weight into an integer MatMul that then fails.

    That kernel takes per-channel scales only for a matrix on the right. A Reshape in between
    prevents the fusion.
    """
    integers = any(quantizer.format.type == "int" for quantizer in unit.inputs.values())
    unsupported = qparams.axis is not None and (index, qparams.axis) != (1, 1)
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
    """Move an integer layer's float bias into an Add, or the optimiser would requantize it.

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
