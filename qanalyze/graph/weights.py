"""Finding constants and weights in a graph, and adding new ones."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.operators import Role, is_op, multiplies, role
from qanalyze.graph.traverse import all_graphs, all_nodes, ancestors, input_at, name_of
from qanalyze.metrics.sentinels import SENTINEL

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
"""The types that are measured and quantized."""

_LARGE_MODEL_ELEMENTS = 1 << 26
_CODE_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16")


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """The array of an initializer or a Constant node's output, without a copy; else None."""
    if value is None:
        return None
    if value.is_initializer() and value.const_value is not None:
        return value.const_value.numpy()
    if is_op(value.producer(), "Constant"):
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()
    return None


def float_constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Like `constant`, for float16, float32 and float64 only."""
    array = constant(value)
    is_float = array is not None and array.dtype in (np.float32, np.float16, np.float64)
    return array if is_float else None


def is_mask(array: NDArray[Any]) -> bool:
    """Whether a float constant is an additive mask: sentinels, and otherwise only zeros."""
    if array.size == 0 or not array.min() <= SENTINEL:
        return False
    return bool(np.all((array <= SENTINEL) | (array == 0)))


def is_embedding(node: ir.Node) -> bool:
    """Whether a node looks rows up in a constant float table."""
    if role(node) is not Role.LOOKUP or constant(input_at(node, 1)) is not None:
        return False
    table = float_constant(node.inputs[0])
    return table is not None and table.ndim == 2


def add_constant(
    graph: ir.Graph, name: str, array: NDArray[Any], dtype: ir.DataType | None = None
) -> ir.Value:
    """Register `array` as an initializer of `graph`, under a name that is free."""
    tensor = ir.Tensor(np.asarray(array, order="C"), dtype, name=name)
    value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def quantized_nodes(graph: ir.Graph) -> list[str]:
    """The nodes, at any depth, that show a model to be quantized already."""
    found = [name_of(node) for node in all_nodes(graph) if role(node) is Role.QUANTIZED]
    return found or decoding_casts(graph)


def decoding_casts(graph: ir.Graph) -> list[str]:
    """The Casts that, with a Mul by its scale, make a layer's weight from stored integers."""
    casts = [
        node
        for node in all_nodes(graph)
        if is_op(node, "Cast")
        and (stored := constant(node.inputs[0])) is not None
        and stored.ndim > 1
        and stored.dtype.name in _CODE_TYPES
    ]
    if not casts:
        return []
    fixed = constant_nodes(all_nodes(graph))
    layers = (node for node in all_nodes(graph) if multiplies(node) or is_op(node, "Gather"))
    weights = (x for node in layers for x in node.inputs[:2] if x and x.producer() in fixed)
    scalings = (node for node in ancestors(weights) if is_op(node, "Mul"))
    decoding = set(ancestors(node.outputs[0] for node in scalings))
    return [name_of(cast) for cast in casts if cast in decoding]


def is_large(model: ir.Model) -> bool:
    """Whether a second float copy of the weights would cost over 256 MiB."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.size for tensor in tensors if tensor is not None) > _LARGE_MODEL_ELEMENTS


def tensor_bytes(model: ir.Model) -> int:
    """Bytes in all initializers and Constant nodes."""
    return sum(tensor.nbytes for _, tensor in stored_tensors(model))


def stored_tensors(model: ir.Model) -> list[tuple[ir.Value | ir.Node, ir.TensorProtocol]]:
    """Each stored tensor, with the initializer or Constant node that holds it."""
    found: list[tuple[ir.Value | ir.Node, ir.TensorProtocol]] = [
        (value, value.const_value)
        for graph in all_graphs(model.graph)
        for value in graph.initializers.values()
        if value.const_value is not None
    ]
    for node in all_nodes(model.graph):
        if node.op_type == "Constant" and "value" in node.attributes:
            found.append((node, node.attributes["value"].as_tensor()))
    return found
