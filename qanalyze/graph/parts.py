"""The parts of a tensor that a final Concat joins, such as a detector's boxes and its scores."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qanalyze.graph.operators import Role, data_inputs, is_op, role
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import constant

Shape = tuple[int, ...]


def joined_parts(value: ir.Value) -> list[ir.Value]:
    """The operands of the Concats that make up a tensor. Without such a Concat, it is one part."""
    node = _join(value)
    if node is None:
        return [value]
    return [part for _, operand in data_inputs(node) for part in joined_parts(operand)]


def part_numbers(value: ir.Value, shape_of: Callable[[str], Shape | None]) -> NDArray[Any] | None:
    """For each element of a tensor, the place of its part in `joined_parts`.

    `shape_of` gives the shapes of one run. None if one of those that are needed is not known.
    """
    numbers = count()

    def numbered(tensor: ir.Value) -> NDArray[Any]:
        stored = constant(tensor)
        shape = shape_of(name_of(tensor)) if stored is None else stored.shape
        if shape is None:
            raise LookupError(tensor.name)
        node = tensor.producer()
        if node is None or _join(tensor) is None:
            return np.full(shape, next(numbers), np.int32)
        if is_op(node, "Concat"):
            operands = [numbered(operand) for _, operand in data_inputs(node)]
            return np.concatenate(operands, node.attributes.get_int("axis", 0))
        source = _source(node)
        assert source is not None
        if is_op(node, "Transpose"):
            return numbered(source).transpose(node.attributes.get_ints("perm"))
        if role(node) is Role.RESHAPE:
            return numbered(source).reshape(shape)
        return np.broadcast_to(numbered(source), shape)

    try:
        return numbered(value)
    except LookupError:
        return None


def _join(value: ir.Value | None) -> ir.Node | None:
    """The Concat that a tensor comes from, through nodes that keep its elements apart."""
    while value is not None and (node := value.producer()) is not None:
        if is_op(node, "Concat"):
            return node
        value = _source(node)
    return None


def _source(node: ir.Node) -> ir.Value | None:
    """The one computed operand of a node that reshapes, transposes or maps each element."""
    if role(node) not in (Role.RESHAPE, Role.ELEMENTWISE) and not is_op(node, "Transpose"):
        return None
    computed = [value for _, value in data_inputs(node) if constant(value) is None]
    return computed[0] if len(computed) == 1 else None
