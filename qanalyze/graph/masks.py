"""Finding the tensors that are additive masks, or sums with one."""

import onnx_ir as ir

from qanalyze.graph.operators import Role, data_inputs, is_op, multiplies, role
from qanalyze.graph.traverse import name_of, writes
from qanalyze.graph.weights import SENTINEL, float_constant, is_mask

_CARRIERS = ("Add", "Sum", "Sub", "Mul", "Div", "Where", "Cast", "CastLike", "Min", "Max", "Clip")


def _carries(node: ir.Node) -> bool:
    """Whether a sentinel in a node's input can come out of it."""
    kinds = (Role.RESHAPE, Role.MOVE, Role.JOIN, Role.LOOKUP)
    return role(node) in kinds or is_op(node, *_CARRIERS, "ScatterND", "ReduceMax")


def _holds_sentinel(value: ir.Value) -> bool:
    array = float_constant(value)
    # A mask starts or ends with a sentinel or a zero: this spares reading every weight.
    if array is None or not array.size or SENTINEL < array.flat[0] != 0:
        return False
    return is_mask(array)


def _holds_zero(value: ir.Value) -> bool:
    """Added to activations, a constant with no zero shifts them all, and so masks none."""
    array = float_constant(value)
    return array is not None and not array.all()


def mask_tensors(graph: ir.Graph) -> set[str]:
    """The tensors that a sentinel written in the graph can reach, whatever the data."""
    found: set[str] = set()
    computed: set[str] = set()  # downstream of a weight, so that no mask is made by scaling it
    for node in graph:
        outputs = [name_of(value) for value in writes(node)]
        sources = [value for _, value in data_inputs(node)]
        scaled = any(name_of(value) in computed for value in sources)
        if multiplies(node) or (scaled and not is_op(node, "Shape", "Equal", "Less", "Greater")):
            computed.update(outputs)
        if is_op(node, "ConstantOfShape"):
            fill = node.attributes.get_tensor("value")
            if fill is not None and fill.dtype.is_floating_point() and is_mask(fill.numpy()):
                found.update(outputs)
        elif _carries(node):
            seeded = any(map(_holds_sentinel, sources))
            bounding = is_op(node, "Max") or (scaled and is_op(node, "Mul", "Div"))
            shifting = scaled and is_op(node, "Add", "Sub") and not any(map(_holds_zero, sources))
            inherited = any(name_of(value) in found for value in sources)
            if inherited or (seeded and not bounding and not shifting):
                found.update(outputs)
    return found


def may_hold_sentinels(graph: ir.Graph) -> set[str]:
    """`mask_tensors`, and all that is added up on the way into a Softmax.

    In these, and only these, a value at or below the sentinel level is taken for a sentinel.
    """
    found = mask_tensors(graph)
    pending = [node.inputs[0] for node in graph if is_op(node, "Softmax", "LogSoftmax")]
    pending += [
        value
        for value in graph.inputs
        if "mask" in name_of(value).lower() and value.dtype and value.dtype.is_floating_point()
    ]
    seen: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if value is None or value in seen or (node is not None and not _carries(node)):
            continue
        seen.add(value)
        if node is not None:
            pending += [source for _, source in data_inputs(node)]
    return found | {name_of(value) for value in seen}
