"""Finding the range of a tensor's values that makes a difference to the nodes that read it.

HardSwish gives 0 for everything under −3, HardSigmoid is constant outside ±3, and SiLU is nearly 0
under −7. Such a function may also be spelt out in several nodes, so it is probed, not looked up:

1. Collect the elementwise nodes that compute only from the tensor and from scalars.
2. Run them on values from all over a range.
3. Cut off each end over which all their results change by under a quarter of a step.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import NodeSession
from qanalyze.graph.operators import is_known, is_op
from qanalyze.graph.traverse import ancestors, name_of, written
from qanalyze.graph.types import element_type
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import ReadRange

_FLATTENING = (
    *("Relu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid", "Swish", "Tanh", "Erf", "Elu"),
    *("Gelu", "FastGelu", "QuickGelu", "Mish", "Softplus", "Min", "Max"),
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Identity")
_PROBES = 2048
_USUAL_SPAN = 8.0
"""A function's output counts as no wider than this, as clipping may narrow its range later."""
_LEAST_CUT = 0.025
"""An end is cut only if that removes at least this share of the range."""


def read_range(
    reference: Reference, tensor: str, bounds: tuple[float, float], format: Format
) -> ReadRange:
    """The lower and upper limit within `bounds` past which readers see no change, or None for each.

    The limits have zero between them, as every range does.
    """
    value = reference.values.get(tensor)
    if value is None or not (nodes := _function_of(value)):
        return None, None
    probes = np.linspace(*bounds, _PROBES)
    first, last = _told_apart(_results(reference, nodes, value, probes), format)
    return (
        min(float(probes[first]), 0.0) if first > _PROBES * _LEAST_CUT else None,
        max(float(probes[last]), 0.0) if last < _PROBES * (1 - _LEAST_CUT) else None,
    )


def _function_of(source: ir.Value) -> list[ir.Node]:
    """The elementwise nodes that compute a function of `source` alone.

    The list is empty if other nodes read `source` too, or if none of these can saturate.
    """
    known, nodes = {source}, []
    pending = list(source.consumers())
    while pending:
        node = pending.pop()
        others = (constant(value) for value in node.inputs if value and value not in known)
        is_elementwise = is_known(node, *_FLATTENING, *_ARITHMETIC) and node.graph is source.graph
        is_alone = all(array is not None and array.size == 1 for array in others)
        if is_elementwise and is_alone and node.outputs[0] not in known:
            known.add(node.outputs[0])
            nodes.append(node)
            pending += node.outputs[0].consumers()
    flattens = any(is_known(node, *_FLATTENING) for node in nodes)
    return nodes if flattens and not _leaves(source, nodes) else []


def _leaves(value: ir.Value, nodes: list[ir.Node]) -> bool:
    """Whether anything but these nodes reads the numbers in a tensor."""
    readers = (node for node in value.consumers() if not is_op(node, "Shape", "Size"))
    return value.is_graph_output() or any(node not in nodes for node in readers)


def _results(reference: Reference, nodes: list[ir.Node], source: ir.Value, probes: Array) -> Array:
    """Run the nodes on the probes, and return what others read of them as [tensors, probes]."""
    handed_on = [value for value in written(nodes) if _leaves(value, nodes)]
    ordered = ancestors(handed_on, lambda value: value is source)
    name, outputs = name_of(source), list(map(name_of, handed_on))
    types, dtype = {name: reference.types[name]}, element_type(reference.types[name]).numpy()
    session = NodeSession.of_nodes(reference.model, ordered, outputs, types, reference.runtime)
    found = session.run({name: probes.astype(dtype)})
    return np.array([found[output].ravel() for output in outputs], np.float64)


def _told_apart(results: Array, format: Format) -> tuple[int, int]:
    """The first and the last probe that matter."""
    if not np.isfinite(results).all():
        return 0, _PROBES - 1
    span = np.minimum(np.ptp(results, axis=1, keepdims=True), _USUAL_SPAN)
    tolerance = span / 2 ** max(format.bits, 8) / 4
    first, last = (
        max(int((np.abs(side - side[:, :1]) > tolerance).any(axis=0).argmax()) - 1, 0)
        for side in (results, results[:, ::-1])
    )
    return first, _PROBES - 1 - last
