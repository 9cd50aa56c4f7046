"""Telling the rows of one sample, such as a graph's nodes or a cloud's points, from a batch.

Both are an open first axis, and its name may be anything. But a model keeps the samples of a batch
apart, while it combines the rows of one sample.

1. Give that axis a size that nothing else has, and let ONNX infer where that size turns up.
2. Look for a node that pools, compares or exchanges values along such an axis.
3. The rows interact if that changes a result for each row, or if no output is free of it.

Where inference loses track of the axis, nothing is found, and the rows stay a batch.
"""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import onnx_ir as ir

from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.shapes import infer_shapes
from qanalyze.graph.traverse import ancestors, input_at, name_of, written
from qanalyze.graph.weights import constant

_ROWS = 10007
"""A prime, so that an axis that was flattened with the rows still shows them."""
_found: WeakKeyDictionary[ir.Model, bool] = WeakKeyDictionary()


def rows_interact(model: ir.Model) -> bool:
    """Whether the model combines the rows of its inputs, so that they are all one sample."""
    if model not in _found:
        names = _inputs_with_rows(model.graph)
        _found[model] = bool(names) and _combines(model.clone(), names)
    return _found[model]


def _inputs_with_rows(graph: ir.Graph) -> list[str]:
    """Matrices of features whose first axis is open, and is not called a batch.

    Beside a list of edges, the nodes' features may also be integers, such as the types of atoms.
    """
    shapes = {v: list(v.shape) for v in graph.inputs if v.shape and not v.is_initializer()}
    floats = {value for value in shapes if value.dtype and value.dtype.is_floating_point()}
    edges = set(filter(_is_edge_list, shapes))

    def has_rows(value: ir.Value) -> bool:
        first, *others = shapes[value]
        is_open = not isinstance(first, int) or first < 0
        if not is_open or "batch" in str(first).lower() or value in edges:
            return False
        is_matrix = len(others) == 1 and isinstance(others[0], int)
        return len(others) <= 1 if edges else is_matrix and value in floats

    return [name_of(value) for value in shapes if has_rows(value)]


def _is_edge_list(value: ir.Value) -> bool:
    """Whether an input is integers in pairs: [2, edges] or [edges, 2]."""
    shape = list(value.shape or ())
    return len(shape) == 2 and 2 in shape and bool(value.dtype and value.dtype.is_integer())


def _combines(copy: ir.Model, names: Collection[str]) -> bool:
    graph = copy.graph
    for value in written(graph):
        value.shape = None
    for value in graph.inputs:
        if value.name in names and value.shape is not None:
            value.shape = ir.Shape([_ROWS, *value.shape[1:]])
    infer_shapes(copy)
    combining = {node for node in graph if _combines_rows(node)}
    mixed = [y for y in graph.outputs if combining and not combining.isdisjoint(ancestors([y]))]
    return len(mixed) == len(graph.outputs) or any(map(_row_axes, mixed))


def _row_axes(value: ir.Value | None) -> list[int]:
    sizes = enumerate(value.shape or ()) if value is not None else ()
    return [axis for axis, size in sizes if isinstance(size, int) and size and size % _ROWS == 0]


def _combines_rows(node: ir.Node) -> bool:
    source = node.inputs[0] if node.inputs else None
    if source is None or source.shape is None or not (axes := _row_axes(source)):
        return False
    rank, result = len(source.shape), node.outputs[0]

    def acts_on_rows(default: int) -> bool:
        return node.attributes.get_int("axis", default) % rank in axes

    if role(node) is Role.POOL:
        return max(axes) > 1
    if is_op(node, "TopK"):
        return acts_on_rows(-1)
    if role(node) is Role.REDUCE or is_op(node, "Einsum"):
        # One number for everything, such as a loss or a peak to scale by, is usual in a batch too.
        is_vector = any(size != 1 for size in result.shape or ())
        is_known = _open_sizes(result) <= _open_sizes(source)
        return is_vector and is_known and len(_row_axes(result)) < len(axes)
    if is_op(node, "MatMul"):
        return rank - 1 in axes
    if is_op(node, "Gemm"):
        return (0 if node.attributes.get_int("transA", 0) else 1) in axes
    if is_op(node, "Softmax", "LogSoftmax"):
        return acts_on_rows(-1)
    if is_op(node, "NonZero"):  # of a matrix that says which rows are neighbours
        return len(axes) > 1
    if role(node) is Role.RECURRENT:
        return node.attributes.get_int("layout", 0) in axes
    if role(node) is Role.CONVOLUTION and (kernel := constant(input_at(node, 1))) is not None:
        return any(size > 1 and axis in axes for axis, size in enumerate(kernel.shape[2:], 2))
    if is_op(node, "Gather", "GatherElements", "GatherND"):
        return acts_on_rows(0) and _names_rows(input_at(node, 1))
    return False


def _open_sizes(value: ir.Value) -> int:
    return sum(not isinstance(size, int) for size in value.shape or ())


def _names_rows(indices: ir.Value | None) -> bool:
    """Whether indices come from an input of integers, as the ends of edges do.

    A batch is indexed too, by counting through it, or by finding the samples that meet a condition.
    """
    if indices is None:
        return False
    nodes = ancestors([indices], lambda value: is_op(value.producer(), "Shape", "Size"))
    read = filter(None, (indices, *(value for node in nodes for value in node.inputs)))
    fed = [value for value in read if value.is_graph_input() and not value.is_initializer()]
    integers = [value for value in fed if value.dtype and value.dtype.is_integer()]
    has_pairs = any(map(_is_edge_list, fed))  # self-loops are added to those by counting
    is_counted = any(is_op(node, "Range", "NonZero") for node in nodes)
    return bool(fed) and fed == integers and (has_pairs or not is_counted)
