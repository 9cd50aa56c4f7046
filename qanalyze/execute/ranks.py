"""Declaring shapes in a segment, for the few operators that onnxruntime cannot run without them.

A segment's inputs are declared without shapes. So onnxruntime cannot infer the shapes that it would
know in the whole model.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import onnx
import onnx_ir as ir

from qanalyze.graph.operators import is_op
from qanalyze.graph.shapes import inferred_values, needs_ranks
from qanalyze.graph.traverse import all_nodes, name_of, reads

_Types = dict[str, onnx.TypeProto]
_needed: WeakKeyDictionary[ir.Model, _Types] = WeakKeyDictionary()
"""Inference goes over the whole model, so the segments of one model share it."""


def declare_ranks(graph: onnx.GraphProto, model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    """Declare in `graph` the shapes that such operators read. It holds these `nodes` of `model`."""
    names = [name_of(value) for node in nodes if needs_ranks(node) for value in reads(node)]
    if not names:
        return
    if (types := _needed.get(model)) is None:
        types = _needed[model] = _needed_types(model)
    declared = {value.name: value for value in graph.input}
    stored = {tensor.name for tensor in graph.initializer}
    for name in dict.fromkeys(names):
        if name in types and name in declared:  # the caller knows best which type it feeds
            declared[name].type.tensor_type.shape.CopyFrom(types[name].tensor_type.shape)
        elif name in types and name not in stored:
            graph.value_info.add(name=name, type=types[name])


def _needed_types(model: ir.Model) -> _Types:
    """Sizes stay open, as the data may vary them, except where the rank of a result needs them.

    Those are the length of a vector that may be a shape, and the sizes of a convolution's weight.
    """
    nodes = list(filter(needs_ranks, all_nodes(model.graph)))
    convolutions = (node for node in nodes if is_op(node, "CausalConvWithState"))
    weights = {name_of(node.inputs[1]) for node in convolutions}
    inferred, types = inferred_values(model), _Types()
    for name in (name_of(value) for node in nodes for value in reads(node)):
        value = inferred[name]
        if isinstance(value.type, ir.TensorType) and value.shape is not None:
            is_kept = name in weights or (len(value.shape), value.dtype) == (1, ir.DataType.INT64)
            sizes = [x if isinstance(x, int) and is_kept else None for x in value.shape]
            types[name] = onnx.helper.make_tensor_type_proto(value.type.dtype, sizes)
    return types
