"""Giving attention masks a value that an 8-bit scale can hold.

A mask's sentinel, such as −10,000 or the lowest float, would set the scale of the scores that it is
added to. Any value that makes the Softmax give 0 does its work. A constant is changed only where
the graph shows that it is such a mask: it is added to scores or put in their place, and reaches
nothing but a Softmax. A Clip's limit, or a marker for missing data, stays as it is.
"""

import math

import numpy as np
import onnx_ir as ir

from qanalyze.graph.masks import mask_tensors
from qanalyze.graph.names import Names
from qanalyze.graph.operators import data_inputs, is_op, rearranges
from qanalyze.graph.traverse import name_of, writes
from qanalyze.graph.weights import constant, float_constant, is_mask
from qanalyze.metrics.sentinels import SENTINEL
from qanalyze.rewrite.fusion import clamp_limits, replace_constant

MASKED = -50.0
"""The value that replaces a mask's sentinel at the input of a Softmax, which still gives 0."""


def soften_masks(graph: ir.Graph) -> None:
    """Raise the sentinels of each constant, for those of its readers that use it as a mask."""
    names, paths = Names(graph), _Paths(graph)
    changes = []
    for value in graph.initializers.values():
        if (array := float_constant(value)) is not None and is_mask(array):
            gains = {use: paths.gain_of_constant(*use) for use in value.uses()}
            changes.append((value, array, {use: gain for use, gain in gains.items() if gain}))
    for value, array, gains in changes:
        softened = np.asarray(np.maximum(array, MASKED / min([1.0, *gains.values()])))
        if gains and len(gains) == len(value.uses()) and not value.is_graph_output():
            value.const_value = ir.Tensor(softened, name=value.name)
        else:
            for node, index in gains:
                replace_constant(graph, node, index, softened, names)


class _Paths:
    """Follows a sentinel downstream.

    Its gain is the least factor by which it is scaled on the way into a Softmax. That is 0 if it
    can reach anything else, and infinite where only its shape, or its not being zero, is read.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self._masked = mask_tensors(graph)
        self._gains: dict[ir.Value, float] = {}

    def gain_of_constant(self, node: ir.Node, index: int) -> float:
        others = _other_inputs(node, index)
        if is_op(node, "Max") and not all(name_of(value) in self._masked for value in others):
            return 0.0  # the constant is a floor on ordinary values, and not on masked scores
        is_everywhere = np.asarray(constant(node.inputs[index])).all()
        if is_op(node, "Add", "Sum", "Sub") and is_everywhere:
            return 0.0  # it shifts every value, and so masks none
        return self._through(node, index)

    def _after(self, node: ir.Node) -> float:
        for value in writes(node):
            if value not in self._gains:
                gains = (self._through(*use) for use in value.uses())
                self._gains[value] = 0 if value.is_graph_output() else min(gains, default=math.inf)
        return min(self._gains[value] for value in writes(node))

    def _through(self, node: ir.Node, index: int) -> float:
        others = _other_inputs(node, index)
        if is_op(node, "Softmax"):
            return 1.0
        gives_type = is_op(node, "CastLike") and index == 1
        if gives_type or is_op(node, "Shape", "Size") or _tests_for_zero(node, others):
            return math.inf
        if is_op(node, "Mul") or (is_op(node, "Div") and index == 0):
            factor = float_constant(others[0])
            if factor is not None and factor.size == 1 and factor.item() > 0:
                scale = float(factor.item())
                return self._after(node) * (scale if is_op(node, "Mul") else 1 / scale)
            return self._after(node) if is_op(node, "Mul") and _is_switch(others[0]) else 0.0
        return self._after(node) if _passes_on(node, index) else 0.0


def _other_inputs(node: ir.Node, index: int) -> list[ir.Value]:
    return [value for at, value in enumerate(node.inputs) if at != index and value is not None]


def _tests_for_zero(node: ir.Node, others: list[ir.Value]) -> bool:
    if is_op(node, "Equal"):
        return (array := constant(others[0])) is not None and not array.any()
    return is_op(node, "Cast") and node.attributes.get_int("to") == ir.DataType.BOOL


def _passes_on(node: ir.Node, index: int) -> bool:
    """Whether a very low value in this input comes out as a very low one."""
    if is_op(node, "Pad"):
        return index in (0, 2)
    if is_op(node, "Sub", "Clip"):
        return index == 0 and clamp_limits(node)[0] <= SENTINEL
    if is_op(node, "Cast"):
        return ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
    keeps = is_op(node, "Add", "Sum", "Where", "Min", "Max", "ScatterND", "CastLike")
    return (keeps or rearranges(node)) and index in dict(data_inputs(node))


def _is_switch(value: ir.Value) -> bool:
    """Whether a factor only turns a sentinel on and off, as `1 - attention_mask` does.

    An input counts if it is named as a mask. So do integers, since a whole multiple of a softened
    sentinel still masks.
    """
    node = value.producer()
    if (array := constant(value)) is not None:
        return bool(np.isin(array, (0, 1)).all())
    if node is None:
        is_whole = value.dtype is not None and not value.dtype.is_floating_point()
        return is_whole or "mask" in name_of(value).lower()
    if is_op(node, "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or"):
        return True
    if is_op(node, "Cast") and node.attributes.get_int("to") == ir.DataType.BOOL:
        return True
    if is_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return fill is None or fill.numpy().item() in (0, 1)
    sources = [source for _, source in data_inputs(node)]
    if is_op(node, "Sub"):
        ones = constant(sources[0])
        return ones is not None and bool((ones == 1).all()) and _is_switch(sources[1])
    moves = rearranges(node) and not is_op(node, "Resize", "Upsample")
    keeps = moves or is_op(node, "Cast", "CastLike", "Mul", "Min", "Max", "Where")
    return keeps and all(map(_is_switch, sources))
