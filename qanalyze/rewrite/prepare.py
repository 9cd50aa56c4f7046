"""Bringing a model into the plain form that every analysis starts from."""

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes.common import (
    InlinePass,
    LiftSubgraphInitializersToMainGraphPass,
)

from qanalyze.errors import ModelError
from qanalyze.execute.resuming import compute
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.defaults import set_defaults_aside
from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.names import make_names_unique
from qanalyze.graph.operators import Role, is_known, is_op, multiplies, role
from qanalyze.graph.shapes import inferred_values
from qanalyze.graph.traverse import (
    all_graphs,
    all_nodes,
    ancestors,
    drop_unused,
    name_of,
    subgraphs,
)
from qanalyze.graph.weights import add_constant, constant

_READ_CONSTANTS = ("Gather", "BatchNormalization", "Clip", "LSTM", "GRU", "RNN")


def prepare(model: ir.Model, runtime: Runtime | None = None) -> ir.Model:
    """A copy without functions, dead nodes or Constant nodes: all constants are initializers.

    With a `runtime`, weights that the graph computes from constants, as through a Cast or a
    Transpose, become initializers too, under the name that their user reads.
    """
    copy = model.clone()
    inline_functions(copy)
    set_defaults_aside(copy)
    lift_constants(copy)
    _widen_block_scales(copy)
    if runtime is not None:
        fold_weights(copy, runtime)
    drop_unused(copy.graph)
    _declare_scan_ranks(copy)
    return copy


def _widen_block_scales(model: ir.Model) -> None:
    """Fold a MatMulNBits' Cast of float16 scales and Reshape of weights, as onnxruntime does."""
    for node in [node for node in all_nodes(model.graph) if is_known(node, "MatMulNBits")]:
        for value in filter(None, node.inputs[1:3]):
            maker = value.producer()
            arrays = [constant(source) for source in maker.inputs] if maker else [None]
            if maker is None or arrays[0] is None or arrays[-1] is None:
                continue
            if is_op(maker, "Reshape") and arrays[-1].all():
                store_value(model.graph, value, ir.tensor(arrays[0].reshape(arrays[-1])))
            elif is_op(maker, "Cast") and maker.attributes.get_int("to") == ir.DataType.FLOAT:
                store_value(model.graph, value, ir.tensor(arrays[0].astype("float32")))


def _declare_scan_ranks(model: ir.Model) -> None:
    """Declare the ranks of each Scan's results, which onnxruntime cannot infer in a segment."""
    scans = (node for node in all_nodes(model.graph) if is_op(node, "Scan"))
    results = [value for node in scans for body in subgraphs(node) for value in body.outputs]
    for value in declare_shapes(model, results):
        value.shape = ir.Shape([None] * len(value.shape or ()))


def declare_shapes(model: ir.Model, values: Iterable[ir.Value]) -> list[ir.Value]:
    """Give those of `values` that have no shape the one that ONNX infers, and return them."""
    if not (lacking := [value for value in values if value.shape is None]):
        return []
    known = inferred_values(model)
    declared = [value for value in lacking if known[name_of(value)].shape is not None]
    for value in declared:
        value.type, value.shape = known[name_of(value)].type, known[name_of(value)].shape
    return declared


def inline_functions(model: ir.Model) -> None:
    """Replace calls of local functions by their bodies."""
    if not model.functions:
        return
    try:
        InlinePass()(model)
    except (ValueError, RuntimeError, ir.passes.PassError) as error:
        raise ModelError(f"the model's local functions cannot be inlined: {error}") from error
    model.functions.clear()
    make_names_unique(model.graph)


def lift_constants(model: ir.Model) -> None:
    """Make every constant, at any depth, an initializer of the main graph and not an input.

    onnx-ir's pass for Constant nodes would share their tensors with the model that this one was
    cloned from. Saving names those tensors, so that model would grow.
    """
    main = model.graph
    model.ir_version = max(model.ir_version, 4)
    for value in [value for value in main.inputs if value.is_initializer()]:
        main.inputs.remove(value)
    LiftSubgraphInitializersToMainGraphPass()(model)
    for node in list(all_nodes(main)):
        output = node.outputs[0] if is_op(node, "Constant", "Identity") else None
        if output is None or output.is_graph_output() or node.graph is None:
            continue
        source = node.inputs[0] if node.inputs else None
        if source is not None and source.is_initializer():
            output.replace_all_uses_with(source)
            node.graph.remove(node, safe=True)
        elif source is None and (tensor := ir.convenience.get_const_tensor(output)) is not None:
            store_value(main, output, tensor)
            node.graph.remove(node, safe=True)


def fold_weights(model: ir.Model, runtime: Runtime) -> None:
    """Compute the weights and biases that the graph derives from constants."""
    fixed: dict[ir.Node, None] = {}
    for graph in all_graphs(model.graph):
        fixed |= constant_nodes(graph, fixed)
    users = [
        node
        for node in all_nodes(model.graph)
        if node not in fixed and (multiplies(node) or is_op(node, *_READ_CONSTANTS))
    ]
    derived = [
        value
        for value in dict.fromkeys(value for node in users for value in node.inputs)
        if value is not None and value.producer() in fixed and constant(value) is None
    ]
    for value in derived:
        nodes = ancestors([value])
        if value.is_graph_output() or any(role(node) is Role.QUANTIZED for node in nodes):
            continue
        if (array := compute(model, value, runtime)) is not None:
            store_value(model.graph, value, ir.tensor(array))


def store_value(graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Let an initializer take the name and the uses of a computed value."""
    name = name_of(value)
    value.name = f"{name} (folded)"
    if tensor.dtype == ir.DataType.STRING:
        stored = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        graph.register_initializer(stored)
    else:
        stored = add_constant(graph, name, tensor.numpy(), tensor.dtype)
    value.replace_all_uses_with(stored)
