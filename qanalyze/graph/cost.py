"""Counting multiply-accumulates."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from qanalyze.graph.operators import Role, role
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import constant


def multiply_accumulates(node: ir.Node, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The count for one run of a product, convolution or recurrent node; 0 for other nodes.

    `shapes` holds the shapes that the node's activations had in that run.
    """
    if role(node) not in (Role.CONVOLUTION, Role.PRODUCT, Role.RECURRENT):
        return 0

    def shape(value: ir.Value | None) -> tuple[int, ...]:
        array = constant(value)
        return shapes[name_of(value)] if array is None else array.shape

    first, second = shape(node.inputs[0]), shape(node.inputs[1])
    if role(node) is Role.RECURRENT:
        return math.prod(first[:2]) * (math.prod(second) + math.prod(shape(node.inputs[2])))
    if node.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    outputs = math.prod(shape(node.outputs[0]))
    if node.op_type == "Conv":
        return outputs * math.prod(second[1:])
    return outputs * first[0 if node.attributes.get_int("transA", 0) else -1]
