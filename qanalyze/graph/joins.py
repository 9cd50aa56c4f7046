"""Finding the Concats that only pack tensors together, so that nothing computes on the whole.

A detector's head has both kinds. Its final Concat packs boxes and scores into one output. And
YOLOv8 first joins box and class channels, only to split them again a few Reshapes later.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import onnx_ir as ir

from qanalyze.graph.lookups import slice_ranges
from qanalyze.graph.operators import Role, data_inputs, is_op, rearranges, role
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import constant

Dims = Sequence[int | str | None]
Shapes = Mapping[str, Dims]
"""By tensor name. A dimension is a size, a symbol, or None if nothing is known of it."""


def final_joins(graph: ir.Graph) -> list[ir.Node]:
    """The Concats whose values reach an output unchanged, and the nodes that move them there."""
    final: set[ir.Node] = set()
    for node in reversed(graph):
        if _only_moves(node) and any(
            value.is_graph_output() or not final.isdisjoint(value.consumers())
            for value in node.outputs
        ):
            final.add(node)
    joined: dict[ir.Node, None] = {}
    for node in graph:
        after_join = any(value.producer() in joined for _, value in data_inputs(node))
        if node in final and (after_join or is_op(node, "Concat")):
            joined[node] = None
    return list(joined)


def _only_moves(node: ir.Node) -> bool:
    return rearranges(node) or is_op(node, "Cast", "GatherElements", "GatherND")


@dataclass(frozen=True)
class Piece:
    """The elements of `value` from `start` to `stop` along `axis`."""

    value: ir.Value
    axis: int
    start: int
    stop: int
    sources: tuple["Piece", ...] = ()
    """The pieces of its producer's inputs that it consists of. Empty for a Concat's operand."""
    shape: tuple[int, ...] | None = None
    """If its producer reshapes: the second input of a Reshape that would give this piece."""

    def nodes(self) -> Iterator[ir.Node]:
        """The nodes that it has passed through since it was a Concat's operand."""
        for source in self.sources:
            yield from source.nodes()
        if self.sources and (producer := self.value.producer()) is not None:
            yield producer


def may_undo_joins(graph: ir.Graph) -> bool:
    """Whether `undone_joins` can find anything. This is far cheaper than inferring the shapes."""
    for node in graph:
        maker = _maker(node) if is_op(node, "Split", "Slice", "Gather") else None
        while maker is not None and (role(maker) is Role.RESHAPE or is_op(maker, "Transpose")):
            maker = _maker(maker)
        if is_op(maker, "Concat"):
            return True
    return False


def _maker(node: ir.Node) -> ir.Node | None:
    return None if node.inputs[0] is None else node.inputs[0].producer()


def undone_joins(graph: ir.Graph, shapes: Shapes) -> dict[ir.Value, Piece]:
    """Each result of a Split, Slice or Gather that needs only some operands of an earlier Concat.

    The piece is what it takes of its node's first input. A channel shuffle gives none, as each of
    its halves draws on both operands.
    """
    found = {}
    for node in graph:
        for result, (source, axis, start, stop) in _selections(node, shapes):
            if start < stop and (piece := _trace(source, axis, start, stop, shapes)):
                found[result] = piece
    return found


def _selections(
    node: ir.Node, shapes: Shapes
) -> Iterator[tuple[ir.Value, tuple[ir.Value, int, int, int]]]:
    """For each output that is a fixed stretch of one axis: the input, the axis and the ends."""
    source = node.inputs[0] if is_op(node, "Split", "Slice", "Gather") else None
    if source is None or not (dims := shapes.get(name_of(source))):
        return
    axis = node.attributes.get_int("axis", 0) % len(dims)
    if is_op(node, "Split"):
        ends = _ends(node.outputs, axis, shapes)
        for result, (start, stop) in zip(node.outputs, ends, strict=False):
            yield result, (source, axis, start, stop)
    elif is_op(node, "Gather"):
        indices, size = constant(node.inputs[1]), dims[axis]
        if indices is not None and indices.size and isinstance(size, int):
            start, last = int((indices % size).min()), int((indices % size).max())
            yield node.outputs[0], (source, axis, start, last + 1)
    elif (ranges := slice_ranges(node)) and len(ranges) == 1:
        axis, kept = ranges[0]
        if kept.step == 1 and isinstance(size := dims[axis], int):
            start, stop, _ = kept.indices(size)
            yield node.outputs[0], (source, axis % len(dims), start, stop)


def _ends(values: Sequence[ir.Value | None], axis: int, shapes: Shapes) -> list[tuple[int, int]]:
    """Where each of these starts and stops once they are joined. Empty if a size is not known."""
    sizes = [dims[axis] if (dims := shapes.get(name_of(value))) else None for value in values]
    known = [size for size in sizes if isinstance(size, int)]
    return list(pairwise([0, *accumulate(known)])) if len(known) == len(sizes) else []


def _trace(value: ir.Value, axis: int, start: int, stop: int, shapes: Shapes) -> Piece | None:
    """Follow a slice of an axis back to the Concats that joined it.

    None if it needs all operands.
    """
    node, dims = value.producer(), shapes.get(name_of(value))
    if node is None or not dims or not node.inputs or (first := node.inputs[0]) is None:
        return None
    operands = [operand for _, operand in data_inputs(node)]
    sources: list[Piece | None] = []
    shape = None
    if is_op(node, "Concat") and node.attributes.get_int("axis", 0) % len(dims) == axis:
        for operand, (low, high) in zip(operands, _ends(operands, axis, shapes), strict=False):
            if max(start, low) < min(stop, high):
                within = operand, axis, max(start, low) - low, min(stop, high) - low
                sources.append(_trace(*within, shapes) or Piece(*within))
        if len(sources) == len(operands) and not any(s and s.sources for s in sources):
            return None
    elif is_op(node, "Concat"):
        sources = [_trace(operand, axis, start, stop, shapes) for operand in operands]
    elif is_op(node, "Transpose"):
        order = node.attributes.get_ints("perm") or range(len(dims))[::-1]
        sources = [_trace(first, order[axis], start, stop, shapes)]
    elif role(node) is Role.RESHAPE:
        before = shapes.get(name_of(first), ())
        shape = _piece_shape(before, dims, axis, stop - start)
        if shape is not None and (earlier := _same_axis(before, dims, axis)) is not None:
            sources = [_trace(first, earlier, start, stop, shapes)]
    if not sources or not all(sources):
        return None
    return Piece(value, axis, start, stop, tuple(filter(None, sources)), shape)


def _same_axis(before: Dims, after: Dims, axis: int) -> int | None:
    """The axis of a Reshape's input that becomes `axis` whole, with as many elements before it."""

    def count(dims: Dims) -> tuple[int, list[str]]:
        symbols = sorted(size for size in dims if isinstance(size, str))
        return math.prod(size for size in dims if isinstance(size, int)), symbols

    for index, size in enumerate(before):
        sides = (before[:index], after[:axis]), (before[index + 1 :], after[axis + 1 :])
        if size == after[axis] and any(
            None not in (*one, *other) and count(one) == count(other) for one, other in sides
        ):
            return index
    return None


def _piece_shape(before: Dims, after: Dims, axis: int, length: int) -> tuple[int, ...] | None:
    """`after` with `length` at `axis`, for a Reshape: 0 copies a size, and -1 infers one."""
    shape = []
    for index, size in enumerate(after):
        if isinstance(size, int):
            shape.append(length if index == axis else size)
        else:
            is_copied = size is not None and index < len(before) and before[index] == size
            shape.append(0 if is_copied else -1)
    return tuple(shape) if shape.count(-1) <= 1 else None
