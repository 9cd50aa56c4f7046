"""Bias correction: adding back the mean error that quantizing gives each output channel."""

import numpy as np
import onnx_ir as ir

from qanalyze.errors import FormatError
from qanalyze.graph.names import Names
from qanalyze.graph.operators import operator
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.graph.weight_layout import weight_layout
from qanalyze.graph.weights import float_constant
from qanalyze.quant.emit import NodeBuilder
from qanalyze.recipes.recipe import BiasShift
from qanalyze.rewrite.fusion import replace_constant


def correct_bias(
    main: ir.Graph, node: ir.Node, correction: BiasShift, names: Names
) -> list[ir.Value]:
    """Add a correction to a node's bias, or with an Add after it if it takes no bias.

    Any BatchNormalization must be folded in already. The result has the value that has taken over
    the node's output, or is empty.
    """
    layout = weight_layout(node)
    axis, size = (layout.activation_axis, layout.outputs) if layout else (0, 0)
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
    shaped = shift.reshape(-1, *[1] * (-1 - axis)).astype(dtype)
    return [NodeBuilder(node, names, name_of(node)).add_to_output("correction", shaped)]
