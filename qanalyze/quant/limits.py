"""Checking the ranks, attributes and types of each node against the limits of a target.

A node has a list of values for each property, such as both numbers of `dilations`. The list is
empty where the property does not apply or the file does not tell, and so breaks no limit.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import input_at
from qanalyze.graph.weights import constant
from qanalyze.quant.coding import QDQ
from qanalyze.quant.qdq import QdqGraph, QdqOperator, StoredParams
from qanalyze.recipes.targets.record import TYPE_PROPERTIES, Limit, Target, Values


def broken_limits(
    graph: QdqGraph, target: Target, *, on_types: bool
) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node that breaks a limit, with the problem in words.

    With `on_types`, check the limits on how a node is quantized. Without it, check the others,
    which a float model can already break.
    """
    limits = [limit for limit in target.limits if _is_on_types(limit) == on_types]
    for op in graph.operators:
        for limit in limits:
            if limit.operators is None or op.node.op_type in limit.operators:
                yield from ((op.node, problem) for problem in _problems(graph, op, limit))


def _is_on_types(limit: Limit) -> bool:
    return any(name in TYPE_PROPERTIES for name in (*limit.allows, *limit.where))


def _problems(graph: QdqGraph, op: QdqOperator, limit: Limit) -> Iterator[str]:
    conditions = []
    for name, wanted in limit.where.items():
        if not (met := [value for value in _values(graph, op, name) if value in wanted]):
            return
        if name not in limit.allows and met != ["no"]:
            conditions.append(f"{name} {met[0]!r}")
    subject = op.node.op_type + (f" with {' and '.join(conditions)}" if conditions else "")
    for name, allowed in limit.allows.items():
        if wrong := [value for value in _values(graph, op, name) if value not in allowed]:
            choice = f", but only {', '.join(map(repr, allowed))}" if allowed else ""
            yield f"the target's {subject} does not take {name} {wrong[0]!r}{choice}"


def _values(graph: QdqGraph, op: QdqOperator, name: str) -> Values:
    return _PROPERTIES[name](graph, op) if name in _PROPERTIES else _attribute(graph, op.node, name)


def _attribute(graph: QdqGraph, node: ir.Node, name: str) -> Values:
    if name in node.attributes:
        return _listed(node.attributes[name].value)
    opset = graph.model.opset_imports.get(node.domain)
    return _listed(_default(node.op_type, node.domain, opset, name))


def _listed(value: Any) -> Values:
    return [] if value is None else list(np.ravel(value).tolist())


@cache
def _default(op_type: str, domain: str, opset: int | None, name: str) -> object:
    if opset is None or not onnx.defs.has(op_type, opset, domain):
        return None
    attribute = onnx.defs.get_schema(op_type, opset, domain).attributes.get(name)
    if attribute is None or not attribute.default_value.type:
        return None
    value = onnx.helper.get_attribute_value(attribute.default_value)
    return value.decode() if isinstance(value, bytes) else value


def _shape(value: ir.Value | None) -> ir.Shape | None:
    return None if value is None else value.shape


def _rank(graph: QdqGraph, op: QdqOperator) -> Values:
    shapes = map(_shape, (input_at(op.node, 0), *op.node.outputs))
    ranks = [len(shape) for shape in shapes if shape is not None]
    return [max(ranks)] if ranks else []


def _axis(graph: QdqGraph, op: QdqOperator) -> Values:
    """The axis that a node works along, counted from the end."""
    node, shape = op.node, _shape(input_at(op.node, 0))
    is_input = is_op(node, "CumSum")
    given = _listed(constant(input_at(node, 1))) if is_input else _attribute(graph, node, "axis")
    return [int(axis) % len(shape) - len(shape) for axis in given] if shape else []


def _shuffle(graph: QdqGraph, op: QdqOperator) -> Values:
    """Whether a node belongs to a Reshape, Transpose and Reshape that keep a batch of 1 in front.

    Pixel shuffles are exported so. A compiler can drop the batch axis there, and so take one more.
    """

    def after(node: ir.Node) -> ir.Node | None:
        users = node.outputs[0].consumers()
        return None if len(users) != 1 else after(users[0]) if users[0].op_type in QDQ else users[0]

    def before(node: ir.Node) -> ir.Node | None:
        maker = value.producer() if (value := input_at(node, 0)) else None
        return before(maker) if maker is not None and maker.op_type in QDQ else maker

    for node in (op.node, after(op.node), before(op.node)):
        if node is not None and is_op(node, "Transpose") and (shape := node.outputs[0].shape):
            stays = shape[0] == 1 and (node.attributes.get_ints("perm") or [-1])[0] == 0
            if stays and is_op(before(node), "Reshape") and is_op(after(node), "Reshape"):
                return ["yes"]
    return ["no"]


def _matrix_product(graph: QdqGraph, op: QdqOperator) -> Values:
    """Whether an Einsum is a matrix product: two operands, with one axis that is summed over."""
    terms, _, result = op.node.attributes.get_string("equation", "").partition("->")
    operands = terms.replace(" ", "").split(",")
    summed = set("".join(operands)) - set(result)
    return ["yes" if (len(operands), len(summed)) == (2, 1) else "no"]


def _changed_axes(graph: QdqGraph, op: QdqOperator) -> Values:
    before, after = _shape(input_at(op.node, 0)), op.node.outputs[0].shape
    if before is None or after is None or len(before) != len(after):
        return []
    sizes = enumerate(zip(before, after, strict=True))
    return [axis for axis, (a, b) in sizes if isinstance(a, int) and isinstance(b, int) and a != b]


def _last_window(graph: QdqGraph, op: QdqOperator) -> Values:
    """Whether `ceil_mode` lets a pool's last window reach beyond the padded input."""
    attributes, shape = op.node.attributes, _shape(input_at(op.node, 0))
    if not attributes.get_int("ceil_mode", 0) or shape is None or not shape.is_static():
        return []
    kernel = np.array(attributes.get_ints("kernel_shape", ()))
    pads = np.reshape(attributes.get_ints("pads") or [0, 0], (2, -1)).sum(0)
    rest = (shape.numpy()[2:] + pads - kernel) % np.array(attributes.get_ints("strides") or 1)
    return ["partial" if rest.any() else "whole"]


def _is_float(op: QdqOperator) -> bool:
    return None in (*op.inputs.values(), *op.outputs)


def _activations(graph: QdqGraph, op: QdqOperator) -> Values:
    return ["float"] if _is_float(op) else [qparams.type for qparams in op.activations]


def _scales_per(qparams: StoredParams) -> str:
    return "block" if qparams.block else "tensor" if qparams.is_single else "channel"


def _zero_points(all_qparams: Iterable[StoredParams]) -> Values:
    return ["other" if qparams.offset.any() else "zero" for qparams in all_qparams]


def _agreement(op: QdqOperator, alike: Callable[[StoredParams, StoredParams], bool]) -> Values:
    all_qparams = [] if _is_float(op) else op.activations
    return [
        "same" if alike(qparams, all_qparams[0]) else "different" for qparams in all_qparams[1:]
    ]


_PROPERTIES: dict[str, Callable[[QdqGraph, QdqOperator], Values]] = {
    "domain": lambda graph, op: [op.node.domain or "ai.onnx"],
    "rank": _rank,
    "axis": _axis,
    "changed_axes": _changed_axes,
    "last_window": _last_window,
    "padded": lambda graph, op: ["yes" if any(op.node.attributes.get_ints("pads", ())) else "no"],
    "pad_value": lambda graph, op: _listed(constant(input_at(op.node, 2))),
    "shuffle": _shuffle,
    "matrix_product": _matrix_product,
    "input_count": lambda graph, op: [
        max((i + 1 for i, v in enumerate(op.node.inputs) if v), default=0)
    ],
    "computed_inputs": lambda graph, op: [
        i for i, value in enumerate(op.node.inputs) if value is not None and graph.varies(value)
    ],
    "unstored_inputs": lambda graph, op: [
        i for i, value in enumerate(op.node.inputs) if value and constant(value) is None
    ],
    "outputs": lambda graph, op: [i for i, value in enumerate(op.node.outputs) if value.name],
    "activations": _activations,
    "activation_types": lambda graph, op: _agreement(op, lambda a, b: a.type == b.type),
    "activation_scales": lambda graph, op: _agreement(op, StoredParams.is_close_to),
    "activation_zero_points": lambda graph, op: _zero_points(op.activations),
    "second_input": lambda graph, op: [qparams.type] if (qparams := op.inputs.get(1)) else [],
    "weights": lambda graph, op: [qparams.type for qparams in op.weights.values()],
    "weight_scales": lambda graph, op: [_scales_per(qparams) for qparams in op.weights.values()],
    "weight_zero_points": lambda graph, op: _zero_points(op.weights.values()),
    "last_block": lambda graph, op: [
        "partial" if qparams.shape[qparams.axis] % qparams.block else "whole"
        for qparams in op.inputs.values()
        if qparams and qparams.shape and qparams.block
    ],
    "quantized_inputs": lambda graph, op: [
        index for index, qparams in op.inputs.items() if qparams
    ],
    "bias": lambda graph, op: [
        qparams.type if qparams else "float" for qparams in op.bias.values()
    ],
}
