"""Weights that another tool left in float, because of where the exporter put them."""

import onnx_ir as ir

from qanalyze.graph.operators import is_op, multiplies
from qanalyze.graph.traverse import all_nodes, input_at, name_of
from qanalyze.graph.weights import float_constant, quantized_nodes
from qanalyze.results.base import Skipped

_LEAST_ELEMENTS = 256


def unreached_weights(model: ir.Model) -> list[Skipped]:
    """The layers whose weight is a float Constant node, or is in float in a subgraph."""
    if not (quantized_nodes(model.graph) or "quantize" in (model.producer_name or "")):
        return []
    found = []
    for node in all_nodes(model.graph):
        is_coded = node.op_type in ("QLinearConv", "QLinearMatMul", "QGemm")
        value = input_at(node, 3 if is_coded else 1) if is_coded or multiplies(node) else None
        # A static quantizer takes a Constant for an activation, and rounds it in every run.
        while (
            value
            and (source := value.producer())
            and is_op(source, "QuantizeLinear", "DequantizeLinear")
        ):
            value = source.inputs[0]
        weight = float_constant(value)
        if value is None or weight is None or weight.size < _LEAST_ELEMENTS:
            continue
        if node.graph is not model.graph or not value.is_initializer():
            reason = "Constant" if node.graph is model.graph else "subgraph"
            found.append(Skipped(name=name_of(node), reason=reason))
    return found
