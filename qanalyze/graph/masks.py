"""Finding the tensors that are additive attention masks, or sums with one.

A sentinel is the very low value, such as −10,000, with which a mask hides a position.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import data_inputs, is_op, multiplies, rearranges
from qanalyze.graph.traverse import all_nodes, name_of, writes
from qanalyze.graph.weights import constant, float_constant, is_mask
from qanalyze.metrics.sentinels import SENTINEL, Sentinels

_BOUNDING = ("Cast", "CastLike", "Max", "Clip")
_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div", *_BOUNDING)
_CARRIERS = (*_ARITHMETIC, "Where", "Min")
_LOWEST = -3e38  # about the lowest float32, which stands in for minus infinity
_MOST_SCALING = 1000.0  # the most that attention is taken to divide a sentinel by


def _carries(node: ir.Node) -> bool:
    """Whether a sentinel in a node's input can come out of it."""
    return rearranges(node) or is_op(node, *_CARRIERS, "ScatterND", "ReduceMax")


def _written_in(value: ir.Value) -> frozenset[float]:
    """The sentinels of a constant mask."""
    array = float_constant(value)
    # A mask's first value is a sentinel or a zero. Checking that first saves reading every weight.
    if array is None or not array.size or SENTINEL < array.flat[0] != 0 or not is_mask(array):
        return frozenset()
    return frozenset(np.unique(array[array != 0]).tolist())


def _holds_zero(value: ir.Value) -> bool:
    """Whether a constant has a zero. Without one, adding it shifts all values and masks none."""
    array = float_constant(value)
    return array is not None and not array.all()


def mask_tensors(graph: ir.Graph) -> dict[str, Sentinels]:
    """The tensors that a sentinel written in the graph can reach, whatever the data."""
    found: dict[str, Sentinels] = {}
    computed = _computed(graph)
    for node in all_nodes(graph):
        sources = [value for _, value in data_inputs(node)]
        inherited = [found[name] for name in map(name_of, sources) if name in found]
        fills: frozenset[float] = frozenset()
        if is_op(node, "ConstantOfShape"):
            fill = node.attributes.get_tensor("value")
            if fill is not None and fill.dtype.is_floating_point() and is_mask(fill.numpy()):
                fills = frozenset(fill.numpy().ravel().tolist())
        elif not _carries(node):
            continue
        else:
            scaled = any(value in computed for value in sources)
            bounding = is_op(node, "Max") or (scaled and is_op(node, "Mul", "Div"))
            shifting = scaled and is_op(node, "Add", "Sub") and not any(map(_holds_zero, sources))
            if not (bounding or shifting):
                fills = fills.union(*map(_written_in, sources))
        if fills:
            inherited.append(Sentinels(_floor_for(max(fills)), fills))
        if inherited:
            found |= dict.fromkeys(map(name_of, writes(node)), _after(node, inherited))
    return found


def find_sentinels(graph: ir.Graph) -> dict[str, Sentinels]:
    """Find `mask_tensors`, and the tensors that the data may bring a sentinel to.

    The data brings them in a float input that is named as a mask, and in whatever no weight has
    touched and is added up on the way into a Softmax.
    """
    computed = _computed(graph)
    pending = [node.inputs[0] for node in all_nodes(graph) if is_op(node, "Softmax", "LogSoftmax")]
    seeds = {value for value in graph.inputs if "mask" in name_of(value).lower()}
    seeds = {value for value in seeds if value.dtype and value.dtype.is_floating_point()}
    summands: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in summands:
            continue
        summands.add(value)
        if (node := value.producer()) is not None and _carries(node):
            pending += [source for _, source in data_inputs(node)]
        elif value not in computed and not _is_ordinary(value):
            seeds.add(value)
    for node in filter(_carries, all_nodes(graph)):
        if any(value in seeds for _, value in data_inputs(node)):
            scales = is_op(node, "Mul", "Div") and node.outputs[0] in computed
            seeds.update(value for value in writes(node) if value in summands or not scales)
    return mask_tensors(graph) | dict.fromkeys(map(name_of, seeds), Sentinels())


def _is_ordinary(value: ir.Value) -> bool:
    """Whether it is a constant that has no sentinel, or is a mask that `mask_tensors` knows."""
    array = constant(value)
    return array is not None and not (array.size and array.min() <= SENTINEL and not is_mask(array))


def _computed(graph: ir.Graph) -> set[ir.Value]:
    """The values downstream of a weight. Scaling one of those does not make a mask."""
    found: set[ir.Value] = set()
    for node in all_nodes(graph):
        scaled = any(value in found for _, value in data_inputs(node))
        if multiplies(node) or (scaled and not is_op(node, "Shape", "Equal", "Less", "Greater")):
            found.update(writes(node))
    return found


def _floor_for(sentinel: float) -> float:
    """The level under which a value is still this sentinel, even after additions or scaling."""
    return min(SENTINEL, max(sentinel, _LOWEST) / _MOST_SCALING)


def _after(node: ir.Node, sources: Sequence[Sentinels]) -> Sentinels:
    """The sentinels in a node's output, given those in its inputs."""
    fills = [source.fills for source in sources if source.fills is not None]
    exact = len(fills) == len(sources) and not is_op(node, *_ARITHMETIC, "Resize", "Upsample")
    floor = SENTINEL if is_op(node, *_BOUNDING) else max(source.floor for source in sources)
    return Sentinels(floor, frozenset().union(*fills) if exact else None)
