"""Letting a Split read the operands of the Concat that it undoes.

On a chip without floats, every tensor between the two would have one scale for all the operands.
YOLOv8's box and class channels are instead reshaped and joined apart, which gives the same values.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.joins import Piece, Shapes, may_undo_joins, undone_joins
from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.shapes import inferred_values
from qanalyze.graph.traverse import drop_unused, name_of
from qanalyze.graph.weights import add_constant, constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.opset import opset_of

_SLICE_INPUTS = 10
"""From this opset on, a Slice takes its limits as inputs."""


def find_undone(model: ir.Model) -> tuple[dict[ir.Value, Piece], Shapes]:
    """`undone_joins` of a model, and the shapes that ONNX infers for it."""
    if not may_undo_joins(model.graph):
        return {}, {}
    shapes = {
        name: [size if isinstance(size, int) else size.value for size in value.shape]
        for name, value in inferred_values(model).items()
        if value.shape is not None
    }
    return undone_joins(model.graph, shapes), shapes


def bypass_joins(model: ir.Model) -> None:
    """Compute each result of `undone_joins` from just the operands that it needs."""
    undone, shapes = find_undone(model)
    rebuild = _Rebuild(model, shapes)
    # Go backwards, as a piece may start at an earlier result, whose readers must all exist by then.
    for result, piece in reversed(undone.items()):
        rebuild.replace(result, piece)
    drop_unused(model.graph)


class _Rebuild:
    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._graph, self._opset, self._shapes = model.graph, opset_of(model), shapes
        self._names = Names(model.graph)
        self._nodes: list[ir.Node] = []

    def replace(self, result: ir.Value, piece: Piece) -> None:
        node, self._nodes = result.producer(), []
        assert node is not None
        value = self._build(piece)
        if is_op(node, "Gather"):
            size = self._shapes[name_of(piece.value)][piece.axis]
            indices = np.asarray(constant(node.inputs[1])) % size - piece.start
            node.replace_input_with(0, value)
            node.replace_input_with(1, self._constant(node, np.asarray(indices)))
        else:
            value = value if self._nodes else self._add("Identity", node, [value])
            value.name, result.name = result.name, self._names.fresh(f"{result.name}_unused")
            value.type, value.shape = result.type, result.shape
            result.replace_all_uses_with(value, replace_graph_outputs=True)
        self._graph.insert_before(node, self._nodes)

    def _build(self, piece: Piece) -> ir.Value:
        node = piece.value.producer()
        if node is None or not piece.sources:
            return self._slice(piece)
        inputs = [self._build(source) for source in piece.sources]
        if piece.shape is not None:
            shape = self._constant(node, np.array(piece.shape, np.int64))
            return self._add("Reshape", node, [*inputs, shape])
        if is_op(node, "Concat") and len(inputs) == 1:
            return inputs[0]
        attributes = {key: attribute.value for key, attribute in node.attributes.items()}
        return self._add(node.op_type, node, inputs, attributes)

    def _slice(self, piece: Piece) -> ir.Value:
        value = piece.value
        if piece.stop - piece.start == self._shapes[name_of(value)][piece.axis]:
            return value
        limits = {"starts": [piece.start], "ends": [piece.stop], "axes": [piece.axis]}
        if self._opset < _SLICE_INPUTS:
            return self._add("Slice", value, [value], limits)
        inputs = [self._constant(value, np.array(limit, np.int64)) for limit in limits.values()]
        return self._add("Slice", value, [value, *inputs])

    def _constant(self, like: ir.Node | ir.Value, array: Array) -> ir.Value:
        return add_constant(self._graph, self._names.fresh(f"{like.name}_part_constant"), array)

    def _add(
        self,
        op: str,
        like: ir.Node | ir.Value,
        inputs: list[ir.Value],
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Value:
        name = self._names.fresh(f"{like.name}_part")
        output = ir.Value(name=self._names.fresh(f"{name}_output"))
        self._nodes.append(ir.node(op, inputs, attributes, outputs=[output], name=name))
        return output
