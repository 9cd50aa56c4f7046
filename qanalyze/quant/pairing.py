"""The form of QDQ that converters to TFLite turn wholly into int8. It computes the same values.

NXP's converter makes an integer operator only of a node that QuantizeLinear follows directly, and
whose DequantizeLinears have no other reader.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import drop_unused, name_of
from qanalyze.graph.weights import constant
from qanalyze.rewrite.fusion import clamp_limits


def with_plain_pairs(model: ir.Model) -> ir.Model:
    """A copy with no Relu or Clip between a node and its quantizer, and a pair for each reader."""
    model = model.clone()
    graph, names = model.graph, Names(model.graph)
    for node in list(graph):
        if is_op(node, "QuantizeLinear"):
            _absorb_clamp(node)
    drop_unused(graph)
    for node in list(graph):
        if is_op(node, "DequantizeLinear"):
            _repeat_pair(graph, node, names)
    return model


def _absorb_clamp(quantizer: ir.Node) -> None:
    """Skip a Relu or a Clip whose work is done by the limits of the quantizer's integers."""
    source, scale, zero_point = quantizer.inputs[0], *map(constant, quantizer.inputs[1:])
    clamp = source.producer() if source else None
    if clamp is None or not is_op(clamp, "Relu", "Clip") or scale is None or zero_point is None:
        return
    raw = clamp.inputs[0]
    if (
        raw is None
        or is_op(raw.producer(), "DequantizeLinear")
        or zero_point.dtype.kind not in "iu"
    ):
        return
    low, high = np.rint(np.divide(clamp_limits(clamp), scale)) + zero_point
    if low <= np.iinfo(zero_point.dtype).min and high >= np.iinfo(zero_point.dtype).max:
        quantizer.replace_input_with(0, raw)


def _repeat_pair(graph: ir.Graph, decoder: ir.Node, names: Names) -> None:
    """The first reader keeps the pair, and with it the tensor's name. An output counts as first."""

    def copy(node: ir.Node, source: ir.Value | None, reader: ir.Node) -> ir.Value:
        output = ir.Value(name=names.fresh(f"{node.outputs[0].name}_copy"))
        inputs, name = [source, *node.inputs[1:]], names.fresh(name_of(node))
        made = ir.node(node.op_type, inputs, dict(node.attributes), outputs=[output], name=name)
        graph.insert_before(reader, made)
        return output

    result, codes = decoder.outputs[0], decoder.inputs[0]
    encoder = codes.producer() if codes else None
    uses = [use for use in result.uses() if use.node.graph is graph]
    for reader, index in uses if result.is_graph_output() else uses[1:]:
        source = codes if encoder is None else copy(encoder, encoder.inputs[0], reader)
        reader.replace_input_with(index, copy(decoder, source, reader))
