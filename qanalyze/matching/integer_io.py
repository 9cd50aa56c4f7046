"""Finding the scale and zero point of a full-integer model's inputs and outputs."""

import onnx_ir as ir

from qanalyze.graph.operators import is_known, operator
from qanalyze.graph.traverse import input_at
from qanalyze.matching.forms import form_of

Parameters = list[ir.Value]
"""A constant scale, and the zero point if there is one."""


def input_qparams(value: ir.Value) -> Parameters | None:
    """The scale and zero point with which the model reads an integer input."""
    for node, index in value.uses():
        slots = [(0, 1, 2)] if is_known(node, "DequantizeLinear") else form_of(node).inputs
        for at, scale, zero_point in slots:
            if at == index and (found := _parameters(node, scale, zero_point)):
                return found
        if index == 0 and operator(node).keeps_scale and (found := input_qparams(node.outputs[0])):
            return found
    return None


def output_qparams(value: ir.Value | None) -> Parameters | None:
    """The scale and zero point with which the model has quantized an integer output."""
    if value is None or (node := value.producer()) is None:
        return None
    if slot := (1, 2) if is_known(node, "QuantizeLinear") else form_of(node).output:
        return _parameters(node, *slot)
    return output_qparams(node.inputs[0]) if operator(node).keeps_scale else None


def _parameters(node: ir.Node, *places: int | None) -> Parameters | None:
    found = [value for at in places if (value := input_at(node, at)) is not None]
    single = all(value.const_value is not None and value.const_value.size == 1 for value in found)
    return found if input_at(node, places[0]) is not None and single else None
