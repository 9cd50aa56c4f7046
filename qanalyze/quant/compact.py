"""Storing as float16 the float32 constants that lose nothing by it. They are widened at load.

These are the scales of large blocked weights, and whatever a float16 source keeps in float.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_known, is_op
from qanalyze.graph.traverse import all_graphs, name_of
from qanalyze.graph.weights import add_constant, constant
from qanalyze.metrics.figures import Array

LEAST_HALF_SCALES = 4096
"""Fewer scales than this save too little to be worth two more nodes."""
_LEAST_VALUES = 256
_BLOCKED = "MatMulNBits", "GatherBlockQuantized"


def compacted(model: ir.Model, *, every_constant: bool) -> ir.Model:
    """Return a copy with block scales in float16, or the model itself if there are none.

    With `every_constant`, other large constants that float16 holds exactly are narrowed too.
    """

    def narrowed(graph: ir.Graph) -> list[ir.Value]:
        values = graph.initializers.values()
        return [value for value in values if _can_narrow(value, every_constant=every_constant)]

    if not any(map(narrowed, all_graphs(model.graph))):
        return model
    model = model.clone()
    names = Names(model.graph)
    for graph in all_graphs(model.graph):
        for value in narrowed(graph):
            # With constant integers and computed scales, MatMulNBits gives wrong values wherever
            # the optimiser is off. If both are computed, it is only slower there.
            products = (node for node in value.consumers() if is_known(node, "MatMulNBits"))
            for codes in dict.fromkeys(node.inputs[1] for node in products):
                if codes is not None and (array := constant(codes)) is not None:
                    _compute(
                        codes,
                        "Reshape",
                        [array.reshape(-1), np.array(array.shape, np.int64)],
                        names,
                    )
            half = np.asarray(constant(value)).astype(np.float16)
            _compute(value, "Cast", [half], names, to=int(ir.DataType.FLOAT))
    return model


def _can_narrow(value: ir.Value, *, every_constant: bool) -> bool:
    array, readers = constant(value), value.consumers()
    if array is None or array.dtype != np.float32 or value.is_graph_output():
        return False
    if any(is_known(node, *_BLOCKED) and index == 2 for node, index in value.uses()):
        is_wanted = array.size >= LEAST_HALF_SCALES
    else:  # the optimiser fuses a quantizer only if it finds the scale as a constant
        is_scale = any(is_op(node, "QuantizeLinear", "DequantizeLinear") for node in readers)
        is_wanted = every_constant and array.size >= _LEAST_VALUES and not is_scale
    with np.errstate(over="ignore"):
        return is_wanted and np.array_equal(array.astype(np.float16), array)


def _compute(
    value: ir.Value, op: str, arrays: list[Array], names: Names, **attributes: int
) -> None:
    """Replace an initializer by a node that computes it from others."""
    graph, name = value.graph, name_of(value)
    assert graph is not None
    stored = [add_constant(graph, names.fresh(f"{name}_stored"), array) for array in arrays]
    node = ir.node(op, stored, attributes, name=names.fresh(f"{name}_{op}"))
    graph.insert_before(graph[0], node)
    value.replace_all_uses_with(node.outputs[0])
    del graph.initializers[name]
    node.outputs[0].name = name
