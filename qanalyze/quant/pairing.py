"""The form of QDQ that TFLite converters can turn wholly into int8. It computes the same values.

NXP's converter makes a node an integer operator only if a QuantizeLinear follows it directly, and
its DequantizeLinears have no other reader. It has no integer HardSigmoid.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import drop_unused, input_at, name_of
from qanalyze.graph.weights import constant
from qanalyze.quant.emit import NodeBuilder
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import Format
from qanalyze.rewrite.fusion import clamp_limits

_INT8 = Format(bits=8)


def with_plain_pairs(model: ir.Model) -> ir.Model:
    """A copy with no Relu or Clip between a node and its quantizer, and a pair for each reader."""
    model = model.clone()
    graph, names = model.graph, Names(model.graph)
    for node in list(graph):
        if is_op(node, "HardSigmoid"):
            _spell_out(node, names)
        elif is_op(node, "QuantizeLinear"):
            _absorb_clamp(node)
    drop_unused(graph)
    for node in list(graph):
        if is_op(node, "DequantizeLinear"):
            _repeat_pair(graph, node, names)
    return model


def _parameters(quantizer: ir.Node) -> tuple[float, int] | None:
    """The scale and the zero point of a QuantizeLinear to int8."""
    scale, zero_point = (constant(input_at(quantizer, index)) for index in (1, 2))
    if scale is None or zero_point is None or zero_point.dtype != np.int8:
        return None
    return (scale.item(), zero_point.item()) if is_op(quantizer, "QuantizeLinear") else None


def _clamps(scale: float, zero_point: int, limits: tuple[float, float]) -> bool:
    """Whether quantizing to int8 already clamps to these limits, so that a Clip is not needed."""
    low, high = np.rint(np.divide(limits, scale)) + zero_point
    return bool(low <= _INT8.limits[0] and high >= _INT8.limits[1])


def _absorb_clamp(quantizer: ir.Node) -> None:
    source, parameters = quantizer.inputs[0], _parameters(quantizer)
    clamp = source.producer() if source else None
    if clamp is None or not is_op(clamp, "Relu", "Clip") or parameters is None:
        return
    raw = clamp.inputs[0]
    is_fused = raw is not None and not is_op(raw.producer(), "DequantizeLinear")
    if is_fused and _clamps(*parameters, clamp_limits(clamp)):
        quantizer.replace_input_with(0, raw)


def _spell_out(node: ir.Node, names: Names) -> None:
    """Rewrite a HardSigmoid as (x + β/α) × α.

    The sum is quantized with the output's scale over α, so it has the output's integers.
    """
    alpha, beta = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
    x, (quantizer, *others) = node.inputs[0], node.outputs[0].consumers() or [node]
    parameters = None if others else _parameters(quantizer)
    if x is None or parameters is None or alpha <= 0 or not _clamps(*parameters, (0, 1)):
        return
    builder = NodeBuilder(node, names, name_of(node), "signed", qdq=True)

    def qparams(scale: float, zero_point: int = 0) -> QuantParams:
        return QuantParams(_INT8, np.array(scale, np.float32), np.array(zero_point, np.int32))

    def exact(value: float) -> ir.Value:
        most = _INT8.limits[1]
        code = builder.constant("constant", np.array([np.sign(value) * most], np.int8))
        return builder.decode(code, 1, ir.DataType.FLOAT, qparams(abs(value) / most or 1))

    total = builder.node("Add", [x, exact(beta / alpha)])
    total = builder.round(total, ir.DataType.FLOAT, qparams(parameters[0] / alpha, parameters[1]))
    node.op_type = "Mul"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(1, exact(alpha))
    builder.feed(0, total)


def _repeat_pair(graph: ir.Graph, decoder: ir.Node, names: Names) -> None:
    """Give each reader of a QDQ pair its own copy.

    The first, or a graph output, keeps the original.
    """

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
