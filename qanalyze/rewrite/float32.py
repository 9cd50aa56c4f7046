"""Having a float16 model compute in float32, between inputs and outputs that stay float16.

onnxruntime fuses quantizers into integer kernels only around float32 operators. On a CPU it runs
float16 ones in float32 anyway, so this costs no time.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op, multiplies
from qanalyze.graph.traverse import all_nodes, name_of, values_by_name
from qanalyze.graph.weights import constant
from qanalyze.rewrite.lowering import drop_identities

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT


def in_float32(model: ir.Model) -> ir.Model:
    """Convert a copy of a prepared model. Return the model itself if no layer is float16."""
    stored = (constant(v) for n in all_nodes(model.graph) if multiplies(n) for v in n.inputs)
    ends = (*model.graph.inputs, *model.graph.outputs)
    # A Cast cannot convert a sequence.
    has_sequence = any(v.dtype == _HALF and not isinstance(v.type, ir.TensorType) for v in ends)
    if has_sequence or not any(x is not None and x.dtype == np.float16 for x in stored):
        return model
    model = model.clone()
    graph, names = model.graph, Names(model.graph)
    inputs, outputs = (
        [v for v in side if v.dtype == _HALF] for side in (graph.inputs, graph.outputs)
    )
    for node in all_nodes(graph):
        _widen_attributes(node)
    for value in values_by_name(graph).values():
        if value.dtype == _HALF and value not in inputs:
            value.type = _widened(value.type)
            if value.const_value is not None:
                value.const_value = ir.tensor(
                    value.const_value.numpy().astype("f4"), name=value.name
                )
    for value in inputs:
        uses, cast = list(value.uses()), _cast(value, _FLOAT, f"{value.name}_float32", names)
        graph.insert_before(graph[0], cast)
        for user, index in uses:
            user.replace_input_with(index, cast.outputs[0])
    for value in dict.fromkeys(value for value in outputs if value not in inputs):
        name, value.name = name_of(value), names.fresh(f"{value.name}_float32")
        graph.append(cast := _cast(value, _HALF, name, names))
        cast.outputs[0].name = name
        for index in [index for index, output in enumerate(graph.outputs) if output is value]:
            graph.outputs[index] = cast.outputs[0]
    for node in graph:
        source = node.inputs[0] if is_op(node, "Cast") else None
        if source is not None and source.dtype == _FLOAT == node.attributes.get_int("to"):
            node.op_type = "Identity"
            node.attributes.clear()
    drop_identities(graph)
    return model


def _widened(kind: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened(kind.elem_type))
    return ir.TensorType(_FLOAT)


def _widen_attributes(node: ir.Node) -> None:
    for key, attribute in list(node.attributes.items()):
        if key in ("to", "dtype", "output_datatype") and attribute.value == _HALF:
            node.attributes[key] = ir.AttrInt64(key, _FLOAT)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _HALF:
            wide = attribute.as_tensor().numpy().astype(np.float32)
            node.attributes[key] = ir.AttrTensor(key, ir.tensor(wide))


def _cast(value: ir.Value, dtype: ir.DataType, wish: str, names: Names) -> ir.Node:
    output = ir.val(names.fresh(wish), dtype, value.shape)
    name = names.fresh(f"{wish}_cast")
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output], name=name)
