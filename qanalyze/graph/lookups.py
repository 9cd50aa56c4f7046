"""Which elements of an input index which constant table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.traverse import input_at
from qanalyze.graph.weights import constant

_CONVERSIONS = ("DequantizeLinear", "Cast", "Identity")
_KEEP_ALL = ("Transpose", "Expand", "Tile", "Cast")
Selection = tuple[int, slice | list[int]]
"""An axis, and the positions that are kept along it."""


@dataclass(frozen=True)
class Lookup:
    """A table, and the part of an input that indexes it."""

    rows: int
    selections: tuple[Selection, ...] = ()
    exact: bool = True
    """False if some of the part may never reach the table."""

    def part(self, values: NDArray[Any]) -> NDArray[Any]:
        """Those of the input's elements that index the table."""
        for axis, kept in self.selections:
            size = values.shape[axis]
            inside = kept if isinstance(kept, slice) else [i for i in kept if -size <= i < size]
            values = values.take(np.arange(size)[inside], axis)
        return values


def find_lookups(source: ir.Value) -> Iterator[Lookup]:
    """Follow a graph input to each Gather that it indexes, through operators that only move it."""
    rank = None if source.shape is None else len(source.shape)
    # Each entry has a value, the input's axis for each of its axes (None once a reshape has mixed
    # them), the selections so far, and whether those are exact.
    pending: list[tuple[ir.Value, list[int] | None, tuple[Selection, ...], bool]]
    pending = [(source, None if rank is None else list(range(rank)), (), True)]
    while pending:
        value, axes, selections, exact = pending.pop()
        for node, index in value.uses():
            if index == 1 and is_op(node, "Gather") and (rows := _table_rows(node)) is not None:
                yield Lookup(rows, selections, exact and node.graph is source.graph)
            elif index == 0 and _moves(node):
                for output in node.outputs:
                    more = after = None
                    # A faulty node is ignored here, as the runtime will report it.
                    with suppress(IndexError, ValueError):
                        more = _selected(node, output, axes, source, selections)
                        after = _axes_after(node, axes) if more is not None else None
                    known = exact and more is not None
                    pending.append((output, after, (*selections, *(more or ())), known))


def _table_rows(gather: ir.Node) -> int | None:
    table = gather.inputs[0]
    source = None if table is None else table.producer()
    if source is not None and source.op_type in _CONVERSIONS:
        table = source.inputs[0]
    array = constant(table)
    if array is None or not array.ndim:
        return None
    return int(array.shape[gather.attributes.get_int("axis", 0)])


def _moves(node: ir.Node) -> bool:
    if is_op(node, "Cast"):
        return node.attributes.get_int("to") != ir.DataType.BOOL
    return role(node) in (Role.RESHAPE, Role.MOVE, Role.LOOKUP)


def _integers(node: ir.Node, name: str, index: int, default: list[int] | None) -> list[int] | None:
    """A parameter that older opsets hold as an attribute. None if it is computed."""
    if (value := input_at(node, index)) is None:
        return list(node.attributes.get_ints(name, ())) or default
    array = constant(value)
    return None if array is None else array.ravel().tolist()


def slice_ranges(node: ir.Node) -> list[tuple[int, slice]] | None:
    """Each axis that a Slice cuts, with what it keeps there. None if that is computed."""
    starts, ends = _integers(node, "starts", 1, None), _integers(node, "ends", 2, None)
    count = len(starts or ())
    axes = _integers(node, "axes", 3, list(range(count)))
    steps = _integers(node, "steps", 4, [1] * count)
    if not (starts and ends and axes and steps and all(steps)):
        return None
    return list(zip(axes, map(slice, starts, ends, steps), strict=False))


def _selected(
    node: ir.Node,
    output: ir.Value,
    axes: list[int] | None,
    source: ir.Value,
    before: tuple[Selection, ...],
) -> list[Selection] | None:
    """What an output keeps of the node's first input. None if that is not known."""
    if role(node) is Role.RESHAPE or is_op(node, *_KEEP_ALL):
        return []
    if not axes or source.shape is None:
        return None
    axis = axes[node.attributes.get_int("axis", 0)]
    if is_op(node, "Gather"):
        indices = _integers(node, "indices", 1, None)
        return None if indices is None else [(axis, indices)]
    if is_op(node, "Split"):
        equal = None
        if isinstance(size := source.shape[axis], int):
            along = Lookup(0, tuple((0, kept) for each, kept in before if each == axis))
            equal = [-(-len(along.part(np.arange(size))) // len(node.outputs))] * len(node.outputs)
        if (sizes := _integers(node, "split", 1, equal)) is None:
            return None
        bounds = list(pairwise(accumulate(sizes, initial=0)))
        return [(axis, slice(*bounds[node.outputs.index(output)]))]
    ranges = slice_ranges(node) if is_op(node, "Slice") else None
    return None if ranges is None else [(axes[at], kept) for at, kept in ranges]


def _axes_after(node: ir.Node, axes: list[int] | None) -> list[int] | None:
    if axes is None or is_op(node, "Cast", "Identity", "Split", "Slice"):
        return axes
    if is_op(node, "Transpose"):
        return [axes[axis] for axis in node.attributes.get_ints("perm", ())] or axes[::-1]
    indices = constant(node.inputs[1]) if is_op(node, "Gather") else None
    if indices is None or indices.ndim > 1:
        return None
    gathered = axes[node.attributes.get_int("axis", 0)]
    return [axis for axis in axes if axis != gathered or indices.ndim]
