"""Giving each output channel of a grouped ConvTranspose a scale of its own.

ONNX stores that weight as [inputs, outputs of one group, *kernel]. No axis runs along all the
output channels, so the groups must share their scales, and a depthwise weight has only one. Each
channel's weights are therefore brought to the same size, and a Mul after the node undoes that.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import all_nodes, drop_unused, input_at, name_of
from qanalyze.graph.weight_layout import weight_layout
from qanalyze.graph.weights import add_constant, float_constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.fusion import fold_norms, replace_constant

_UNEVEN = 2.0
"""The Mul is worth its time if some channel's weights are this many times smaller than the rest."""
_LEAST_FACTOR = 1e-4
"""The least factor for a channel. It is still a normal number in float16."""


def balance_groups(model: ir.Model) -> ir.Model:
    """Balance a copy of a prepared model. Return the model itself if no such weight is uneven."""
    if not (grouped := {name_of(node) for node in all_nodes(model.graph) if _is_grouped(node)}):
        return model
    copy = model.clone()
    fold_norms(copy, grouped)
    found = {node: _factors(node) for node in all_nodes(copy.graph) if node.name in grouped}
    uneven = {node: factors for node, factors in found.items() if factors.min() < 1 / _UNEVEN}
    names = Names(copy.graph)
    for node, factors in uneven.items():
        _move_out(copy.graph, node, factors, names)
    drop_unused(copy.graph)
    return copy if uneven else model


def _is_grouped(node: ir.Node) -> bool:
    weight = float_constant(node.inputs[1]) if is_op(node, "ConvTranspose") else None
    is_sound = weight is not None and weight.any() and np.isfinite(weight).all()
    return bool(is_sound) and node.attributes.get_int("group", 1) > 1


def _factors(node: ir.Node) -> Array:
    """The largest weight of each output channel, over the largest of all."""
    layout = weight_layout(node)
    assert layout is not None
    peaks = layout.output_peaks(np.asarray(float_constant(node.inputs[1])))
    return np.where(peaks > 0, np.maximum(peaks / peaks.max(), _LEAST_FACTOR), 1)


def _move_out(main: ir.Graph, node: ir.Node, factors: Array, names: Names) -> None:
    """Move the factors into a Mul after the node, and the bias into an Add after that.

    If the bias were divided too, it could give a small channel the widest range.
    """
    weight, layout = np.asarray(float_constant(node.inputs[1])), weight_layout(node)
    assert layout is not None
    factors, by_channel = factors.astype(weight.dtype), (-1, *[1] * (weight.ndim - 2))
    replace_constant(main, node, 1, layout.scale_outputs(weight, 1 / factors), names)
    operands = {"Mul": factors}
    if (bias := float_constant(input_at(node, 2))) is not None:
        operands["Add"] = bias
        node.resize_inputs(2)
    for op, array in operands.items():
        old, name = node.outputs[0], names.fresh(f"{node.name}_{op}")
        new = ir.Value(name=old.name, type=old.type, shape=old.shape)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name = names.fresh(f"{name}_input")
        operand = add_constant(main, names.fresh(f"{name}_operand"), array.reshape(by_channel))
        added = ir.node(op, [old, operand], outputs=[new], name=name)
        node.append(added)
        node = added
