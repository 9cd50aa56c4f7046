"""Expressing an operator that a chip lacks, or would round badly, in others that it has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.shapes import inferred_values
from qanalyze.graph.traverse import name_of, writes
from qanalyze.graph.weights import add_constant, constant, float_constant
from qanalyze.metrics.figures import Array
from qanalyze.recipes.targets import Target
from qanalyze.rewrite.opset import opset_of

_AXES_AS_INPUT = 18


def substitute(model: ir.Model, target: Target) -> None:
    """Replace what can be replaced among the nodes that the target lacks, or would round badly.

    The last of the new nodes keeps the old one's name and output.
    """
    if (operators := target.operators) is None:
        return
    graph = _Graph(model)
    has_free_mean = "ReduceMean" in operators and "ReduceMean" not in target.shared_grid
    for node in list(model.graph):
        if is_op(node, "Div"):
            _multiply_by_inverse(graph, node)
        elif is_op(node, "GlobalAveragePool") and node.op_type in target.shared_grid:
            if has_free_mean:
                _mean(graph, node)
        elif is_op(node, *_SUBSTITUTES) and node.op_type not in operators:
            _SUBSTITUTES[node.op_type](graph, node)


class _Graph:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._names = model, Names(model.graph)
        self.opset = opset_of(model)
        self._inferred: dict[str, ir.Value] = {}

    def inferred(self, value: ir.Value | None) -> ir.Value:
        """The value with the type and the shape that ONNX infers."""
        self._inferred = self._inferred or inferred_values(self._model)
        return self._inferred[name_of(value)]

    def constant(self, node: ir.Node, array: Array) -> ir.Value:
        return add_constant(self._model.graph, self._names.fresh(f"{node.name}_constant"), array)

    def before(self, node: ir.Node, op: str, inputs: Sequence[ir.Value | None]) -> ir.Value:
        name = self._names.fresh(f"{node.name}_{op}")
        output = ir.Value(name=self._names.fresh(f"{name}_output"))
        node.prepend(ir.node(op, inputs, outputs=[output], name=name))
        return output


def _become(node: ir.Node, op: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> None:
    node.op_type = op
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)


def _multiply_by_inverse(graph: _Graph, node: ir.Node) -> None:
    """Few chips divide, and a small divisor could be rounded to zero."""
    divisor = float_constant(node.inputs[1])
    if divisor is not None and (np.abs(divisor) >= np.finfo(divisor.dtype).tiny).all():
        _become(node, "Mul", [node.inputs[0], graph.constant(node, np.asarray(1 / divisor))])


def _mean(graph: _Graph, node: ir.Node) -> None:
    """A pool would keep its input's scale, though averages have a much narrower range."""
    x = node.inputs[0]
    if (shape := graph.inferred(x).shape) is None:
        return
    axes = list(range(2, len(shape)))
    if graph.opset < _AXES_AS_INPUT:
        _become(node, "ReduceMean", [x], axes=axes, keepdims=1)
    else:
        _become(node, "ReduceMean", [x, graph.constant(node, np.array(axes, np.int64))], keepdims=1)


def _batch_norm(graph: _Graph, node: ir.Node) -> None:
    """As a depthwise Conv of size 1, it is rounded once, and each channel has its own scale."""
    x, parts = node.inputs[0], [float_constant(value) for value in node.inputs[1:]]
    shape = graph.inferred(x).shape
    is_training = node.attributes.get_int("training_mode", 0) or len(writes(node)) > 1
    if shape is None or is_training or any(part is None or part.ndim != 1 for part in parts):
        return
    gamma, beta, mean, variance = map(np.asarray, parts)
    factor = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    bias = graph.constant(node, beta - mean * factor)
    if len(shape) == 2:
        _become(node, "Add", [graph.before(node, "Mul", [x, graph.constant(node, factor)]), bias])
    else:
        weight = graph.constant(node, factor.reshape(-1, *[1] * (len(shape) - 1)))
        _become(node, "Conv", [x, weight, bias], group=len(factor))


def _sum(graph: _Graph, node: ir.Node) -> None:
    total, *others = node.inputs
    for other in others[:-1]:
        total = graph.before(node, "Add", [total, other])
    _become(node, "Add" if others else "Identity", [total, *others[-1:]])


def _negate(graph: _Graph, node: ir.Node) -> None:
    if (dtype := graph.inferred(node.inputs[0]).dtype) is not None:
        _become(node, "Mul", [node.inputs[0], graph.constant(node, np.array(-1, dtype.numpy()))])


def _power(graph: _Graph, node: ir.Node) -> None:
    x, exponent = node.inputs[0], constant(node.inputs[1])
    if exponent is not None and exponent.ndim == 0 and exponent in (2, 0.5):
        _become(node, *(("Mul", [x, x]) if exponent == 2 else ("Sqrt", [x])))


_SUBSTITUTES = {"BatchNormalization": _batch_norm, "Sum": _sum, "Neg": _negate, "Pow": _power}
