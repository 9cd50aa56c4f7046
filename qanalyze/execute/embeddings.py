"""Looking an embedding's rows up before they are dequantized.

onnxruntime dequantizes the whole table on every run. Dequantizing only the rows that are gathered
gives the same bits. The default placement writes that, and any other model is measured that way.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import all_nodes, input_at, remove_node
from qanalyze.graph.weights import add_constant, constant

_LEAST_ELEMENTS = 1 << 20
"""A smaller table is dequantized so quickly that the model is left as it is."""


def gather_first(model: ir.Model, keep: Collection[str]) -> ir.Model:
    """A copy of `model` that gathers the rows of each large table before it dequantizes them.

    The dequantized tables named in `keep` stay available. Without a large table, no copy is made.
    """
    if not any(_table(node, _LEAST_ELEMENTS) for node in model.graph):
        return model
    copy = model.clone()
    gather_rows_first(copy.graph, keep, _LEAST_ELEMENTS)
    return copy


def gather_rows_first(graph: ir.Graph, keep: Collection[str] = (), least: int = 0) -> None:
    """Do what `gather_first` does, in place, for each table of at least `least` elements."""
    found = [(node, decoder) for node in all_nodes(graph) if (decoder := _table(node, least))]
    if not found:
        return
    names = Names(graph)
    for node, decoder in found:
        _dequantize_rows(graph if node.graph is None else node.graph, node, decoder, names)
        table = decoder.outputs[0]
        if not (table.uses() or table.is_graph_output() or table.name in keep):
            remove_node(graph if decoder.graph is None else decoder.graph, decoder)


def _dequantize_rows(graph: ir.Graph, node: ir.Node, decoder: ir.Node, names: Names) -> None:
    """Gather and dequantize the rows. `node` becomes the final Mul, and so keeps its output."""
    codes, scale, zero_point = (input_at(decoder, index) for index in range(3))

    def add(op: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        name = names.fresh(f"{node.name}_{op}")
        output = ir.Value(name=names.fresh(f"{name}_output"))
        graph.insert_before(node, ir.node(op, inputs, attributes, outputs=[output], name=name))
        return output

    def of_rows(parameter: ir.Value | None) -> ir.Value:
        column = np.asarray(constant(parameter), np.float32)[:, None]
        return add("Gather", add_constant(graph, names.fresh("by_row"), column), node.inputs[1])

    rows = add("Cast", add("Gather", codes, node.inputs[1]), to=int(ir.DataType.FLOAT))
    node.replace_input_with(
        0,
        rows
        if zero_point is None or not np.any(constant(zero_point))
        else add("Sub", rows, of_rows(zero_point)),
    )
    node.replace_input_with(1, of_rows(scale))
    node.op_type = "Mul"
    node.attributes.clear()


def _table(node: ir.Node, least: int) -> ir.Node | None:
    """The DequantizeLinear of the table that a Gather reads, if it has a scale for each row."""
    by_index = is_op(node, "Gather") and not node.attributes.get_int("axis", 0)
    source = node.inputs[0] if by_index else None
    decoder = None if source is None else source.producer()
    if decoder is None or not is_op(decoder, "DequantizeLinear"):
        return None
    codes, scale, *zero_point = (constant(v) for v in decoder.inputs if v is not None)
    if codes is None or scale is None or any(array is None for array in zero_point):
        return None
    by_row = codes.ndim == 2 and decoder.attributes.get_int("axis", 1) % 2 == 0
    plain = codes.dtype.kind in "iu" and codes.itemsize <= 2 and scale.dtype == np.float32
    fits = scale.shape == codes.shape[:1] and "output_dtype" not in decoder.attributes
    return decoder if by_row and plain and fits and codes.size >= least else None
