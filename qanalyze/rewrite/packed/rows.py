"""Embedding tables that stay packed: each Gather decodes only the rows that it looks up."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.coded import Coded
from qanalyze.codecs.trellis import SUBSETS
from qanalyze.execute.resuming import NodeSession
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import ancestors, name_of
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.packed import lookups
from qanalyze.rewrite.packed.nodes import PREFIX, SPARSE_OPSET, NodeWriter, is_helper
from qanalyze.rewrite.packed.planes import Joining, path_plane

_TABLE = f"{PREFIX}table:"
"""This prefix and the table's name make the name of the plane that the original Gathers read."""
# A smaller table is decoded whole at load.
_LEAST_ELEMENTS = 1 << 14
_LEAST_ROWS = 64
_MOST_PADDING = 1 / 16
_DECODED_AT_ONCE = 1 << 20


def stays_packed(table: ir.Value, coded: Coded, opset: int) -> bool:
    """Whether a constant is a table of which only rows are read, and `RowDecoder` can hold it."""
    if opset < SPARSE_OPSET or coded.sparse or len(coded.shape) != 2 or table.is_graph_output():
        return False
    rows, width = coded.shape
    by_rows = [
        is_op(node, "Gather")
        and position == 0
        and node.attributes.get_int("axis", 0) in (0, -2)
        and constant(node.inputs[1]) is None
        for node, position in table.uses()
    ]
    return (
        set(by_rows) == {True}
        and rows >= _LEAST_ROWS
        and coded.size >= _LEAST_ELEMENTS
        and coded.trellis in (None, (1, rows, width))
        and Joining.of(coded).radix > 1
        and Joining.of(coded).padded_row(width) <= width * (1 + _MOST_PADDING)
    )


class RowDecoder:
    """Stores one table, and writes what decodes some of its rows."""

    def __init__(self, writer: NodeWriter, coded: Coded, name: str) -> None:
        """Write all that does not depend on the rows now, so that it lies in the main graph."""
        self._writer, self._coded, self._op = writer, coded, writer.op
        self._joining = joining = Joining.of(coded)
        step, rows = SUBSETS if coded.trellis else 1, coded.shape[0]
        self._planes = [
            (
                writer.store(plane, None if shift else _TABLE + name),
                lookups.digits(writer, 2**width, 8 // width, 1 << shift) if width < 8 else None,
            )
            for width, shift, plane in joining.row_planes(coded.indices.reshape(rows, -1) // step)
        ]
        self._digits = lookups.digits(writer, joining.radix, joining.digits, step)
        self._levels = lookups.levels(writer, coded)
        self._scales = [
            (len(s) > 1, writer.floats(s if len(s) > 1 else s[0])) for s in coded.scales
        ]
        if coded.trellis:
            self._path = writer.store(np.pad(path_plane(coded)[0], [(1, 0), (0, 0)]))
            self._states = lookups.states(writer)
            self._subsets = writer.reshape(lookups.subsets(writer), [-1])
        self._outliers = _RowOutliers(writer, coded) if coded.outliers else None

    def replace(self, gather: ir.Node) -> list[ir.Node]:
        """Make a Gather read the packed table.

        Returns the decoding nodes that were added after it.
        """
        graph, ids, start = gather.graph, gather.inputs[1], len(self._writer.nodes)
        assert graph is not None
        assert ids is not None
        rows, first = gather.outputs[0], ir.Value(name=f"{self._writer.name()}.rows")
        decoded = self._decode(ids, first)
        name, added = rows.name, self._writer.nodes[start:]
        graph.insert_after(gather, added)
        decoded.type, decoded.shape = rows.type, rows.shape
        rows.replace_all_uses_with(decoded, replace_graph_outputs=True)
        rows.name, rows.type, rows.shape, decoded.name = first.name, None, None, name
        first.replace_all_uses_with(rows)
        gather.replace_input_with(0, self._planes[0][0])
        return added

    def _decode(self, ids: ir.Value, first: ir.Value) -> ir.Value:
        writer, coded, joining, op = self._writer, self._coded, self._joining, self._op
        leading, padded = op("Shape", ids), joining.padded_row(coded.shape[1])

        def in_rows(value: ir.Value, width: int) -> ir.Value:
            return op("Reshape", value, op("Concat", leading, writer.sizes(width), axis=0))

        parts: list[ir.Value] = []
        for plane, fields in self._planes:
            part = writer.cast(op("Gather", plane, ids) if parts else first, np.int32)
            if fields is not None:
                part = in_rows(op("Gather", fields, part), padded // joining.digits)
            parts.append(part)
        indices = in_rows(op("Gather", self._digits, reduce(partial(op, "Add"), parts)), padded)
        if padded != coded.shape[1]:
            indices = writer.first(indices, coded.shape[1], -1)
        if coded.trellis:
            indices = op("Add", indices, self._subsets_of(ids))
        values = op("Gather", self._levels, indices)
        for by_row, scale in self._scales:
            values = op("Mul", values, op("Gather", scale, ids) if by_row else scale)
        if self._outliers is not None:
            values = self._outliers.put(values, ids)
        return values if coded.dtype == np.float32 else writer.cast(values, coded.dtype)

    def _subsets_of(self, ids: ir.Value) -> ir.Value:
        """The trellis subsets of some rows.

        The path runs down each column, eight rows to a byte.
        """
        writer, op, eight = self._writer, self._op, self._writer.number(8)
        rows = op("Mod", writer.cast(ids, np.int32), writer.number(self._coded.shape[0]))
        block = op("Div", rows, eight)
        earlier, path = (
            writer.cast(op("Gather", self._path, at), np.int32)
            for at in (block, op("Add", block, writer.number(1)))
        )
        pairs = op("Add", op("Gather", self._states, earlier), path)
        column = writer.small(np.arange(8, dtype=np.int32)[:, None])
        place = op("Gather", column, op("Mod", rows, eight))
        return op("Gather", self._subsets, op("Add", op("Mul", pairs, eight), place))


class _RowOutliers:
    """Outliers in CSR form. A dummy outlier, past the row's end, fills the unused slots."""

    def __init__(self, writer: NodeWriter, coded: Coded) -> None:
        self._writer, self._width, self._count = writer, coded.shape[1], coded.outliers
        rows, columns = np.divmod(np.asarray(coded.outlier_positions), self._width)
        counts, values = np.bincount(rows, minlength=coded.shape[0]), coded.outlier_values

        def integers(array: Array) -> ir.Value:
            stored = writer.store(array.astype(np.min_scalar_type(array.max())))
            return writer.cast(stored, np.int32)

        lengths = integers(counts[:, None])
        self._ends = writer.op("CumSum", lengths, writer.number(0))
        self._starts = writer.op("Sub", self._ends, lengths)
        self._slots = integers(np.arange(counts.max()))
        self._columns = integers(np.append(columns, self._width))
        self._values = writer.floats(np.pad(np.asarray(values), (0, 1)))

    def put(self, rows: ir.Value, ids: ir.Value) -> ir.Value:
        op = self._writer.op
        slots = op("Add", op("Gather", self._starts, ids), self._slots)
        is_used = op("Less", slots, op("Gather", self._ends, ids))
        slots = op("Where", is_used, slots, self._writer.number(self._count))
        columns, values = op("Gather", self._columns, slots), op("Gather", self._values, slots)
        wider = op("ScatterElements", op("Concat", rows, values, axis=-1), columns, values, axis=-1)
        return self._writer.first(wider, self._width, -1)


def packed_tables(model: ir.Model) -> dict[str, list[ir.Node]]:
    """For each table that stays packed, its original Gather nodes."""
    return {
        name.removeprefix(_TABLE): [node for node, _ in plane.uses()]
        for name, plane in model.graph.initializers.items()
        if name.startswith(_TABLE) and plane.uses()
    }


def decode_table(model: ir.Model, gather: ir.Node, runtime: Runtime) -> Array:
    """The whole table of which `gather` decodes rows."""
    plane, ids = gather.inputs
    assert plane is not None
    assert plane.shape is not None
    rows, result = plane.shape.numpy()[0], decoded_rows(gather)
    nodes = ancestors([result], lambda value: value is ids)
    types = {name_of(ids): "tensor(int64)"}
    session = NodeSession.of_nodes(model, nodes, [name_of(result)], types, runtime)

    def run(start: int, stop: int) -> Array:
        return np.asarray(session.run({name_of(ids): np.arange(start, stop)})[name_of(result)])

    first = run(0, 1)
    table, step = np.empty((rows, first.size), first.dtype), -(-_DECODED_AT_ONCE // first.size)
    for start in range(0, rows, step):
        table[start : start + step] = run(start, min(start + step, rows))
    return table


def restore_gather(gather: ir.Node, table: ir.Value) -> list[ir.Node]:
    """Make `gather` read `table` again. Returns the nodes that decoded its rows."""
    rows, decoded = gather.outputs[0], decoded_rows(gather)
    nodes = ancestors([decoded], lambda value: value is rows or value is gather.inputs[1])
    gather.replace_input_with(0, table)
    name, decoded.name = decoded.name, f"{rows.name}.decoded"
    rows.name, rows.type, rows.shape = name, decoded.type, decoded.shape
    decoded.replace_all_uses_with(rows, replace_graph_outputs=True)
    return nodes


def decoded_rows(gather: ir.Node) -> ir.Value:
    """What `gather` would give, were its table not packed."""
    value = gather.outputs[0]
    while is_helper(value):
        value = value.consumers()[0].outputs[0]
    return value
