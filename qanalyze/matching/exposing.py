"""Making the other model's tensors readable as floats, and feedable from the reference."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.graph.weights import FLOAT_TYPES, add_constant
from qanalyze.matching.steps import Operand, Tensor
from qanalyze.matching.structure import Pair
from qanalyze.matching.view import View
from qanalyze.quant.coding import Coding
from qanalyze.rewrite.local import LocalPath, add_local_path


def expose_floats(other: View, operands: Iterable[Operand]) -> tuple[ir.Model, dict[Operand, str]]:
    """A copy of the model, and the float value in it that holds each of `operands`.

    Nodes are only added at the side, so the model computes exactly what it did.
    """
    model = other.model.clone()
    values, names = values_by_name(model.graph), Names(model.graph)
    exposed = {}
    for operand in dict.fromkeys(operands):
        value = values[name_of(operand.value)]
        if operand.encoded and operand.coding is not None:
            node = _qdq_node("DequantizeLinear", value, operand.coding, model, names)
        elif other.conversions.dtype(operand.value) not in FLOAT_TYPES:
            node = _cast(value, ir.DataType.FLOAT, names)
        else:
            exposed[operand] = name_of(value)
            continue
        model.graph.append(node)
        exposed[operand] = name_of(node.outputs[0])
    return model, exposed


def local_path(candidate: ir.Model, targets: Mapping[str, str], pairs: Iterable[Pair]) -> LocalPath:
    """Like `add_local_path`, but each reference tensor is first stored as the other model does."""
    entries = {pair.ref.name: pair for pair in pairs}
    decoded = {name: rows for name, pair in entries.items() if (rows := _decoded_rows(pair.other))}
    starts = {decoded.get(name, pair.other.name): name for name, pair in entries.items()}
    path = add_local_path(candidate, targets, starts)
    graph, names = path.model.graph, Names(path.model.graph)
    first = next(iter(graph), None)
    for value in [value for value in graph.inputs if value.name in path.borrowed]:
        if path.borrowed[name_of(value)] in decoded:
            continue
        pair = entries[path.borrowed[name_of(value)]]
        coding, uses = pair.other.coding, list(value.uses())
        dtype = ir.DataType.FLOAT if coding else pair.other.dtype
        nodes = [_cast(value, dtype, names)] if dtype and dtype != pair.ref.dtype else []
        if coding is not None:
            source = nodes[-1].outputs[0] if nodes else value
            nodes.append(_qdq_node("QuantizeLinear", source, coding, path.model, names))
        if nodes and first is not None:
            graph.insert_before(first, nodes)
            for user, index in uses:
                user.replace_input_with(index, nodes[-1].outputs[0])
    return path


def _decoded_rows(tensor: Tensor) -> str | None:
    """For rows that are looked up with their own scales: the value that has them as floats."""
    value, scale = tensor.value, tensor.coding.scale if tensor.coding else None
    if scale is None or scale.size == 1 or not is_op(value.producer(), "Gather"):
        return None
    while len(users := value.consumers()) == 1 and is_op(users[0], "Cast", "Sub", "Mul"):
        value = users[0].outputs[0]
        if is_op(users[0], "Mul"):
            return name_of(value)
    return None


def _cast(value: ir.Value, dtype: ir.DataType, names: Names) -> ir.Node:
    name = names.fresh(f"{value.name}:{dtype.name.lower()}")
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[ir.Value(name=name)], name=name)


def _qdq_node(op: str, value: ir.Value, coding: Coding, model: ir.Model, names: Names) -> ir.Node:
    name = names.fresh(f"{value.name}:{op}")
    scale = np.asarray(coding.scale, np.float32)
    zero = np.zeros(scale.shape) if coding.zero_point is None else coding.zero_point
    shape = () if scale.size == 1 else scale.shape
    zero = zero.astype(coding.dtype.numpy()).reshape(shape)
    inputs = [
        value,
        add_constant(model.graph, names.fresh(f"{name}:scale"), scale.reshape(shape)),
        add_constant(model.graph, names.fresh(f"{name}:zero_point"), zero, coding.dtype),
    ]
    attributes = {"axis": coding.axis} if shape else {}
    if coding.block:
        attributes["block_size"] = coding.block
    # Before opset 21, only onnxruntime's own operators take 16 bits or 4.
    is_contrib = coding.dtype.bitwidth in (4, 16) and model.opset_imports.get("", 0) < 21
    domain = "com.microsoft" if is_contrib else ""
    return ir.node(op, inputs, attributes, domain=domain, outputs=[ir.Value(name=name)], name=name)
