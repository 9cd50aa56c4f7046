"""Finding the weights that the graph alone shows to be fragile, for when there are no samples.

Generated inputs are of order one, so a trial run on them misses three kinds of damage:

- A small error in the argument of Sin, Exp, Log or a division can be a large one in the result.
  A timestep of 999 times a frequency that is 0.3% off is half a period off.
- A layer that reads an income and an age has tiny weights for the one and large weights for the
  other. One scale for both rounds the income's weights to zero, or else the age itself.
- A layer that reads a pressure near 1013 has a bias that cancels that offset. Any error in its
  weights is multiplied by 1013, and the bias does not cancel that.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import Role, data_inputs, is_op, multiplies, rearranges, role
from qanalyze.graph.traverse import all_nodes, input_at, name_of
from qanalyze.graph.weight_layout import WeightLayout, weight_axes, weight_layout
from qanalyze.graph.weights import constant, float_constant
from qanalyze.metrics.figures import Array

_SENSITIVE_INPUT = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Sinh", "Cosh", "Exp", "Log", "Reciprocal", "Mod"), 0),
    **dict.fromkeys(("Div", "Pow"), 1),
}
"""For each operator that can magnify an error, the position of the input that it does so for."""
_BOUNDED = (
    *("Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Erf", "Softplus"),
    *("Sign", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)
"""These flatten an error, so a Log that follows one does not make the layer before it fragile."""
_ACTIVATION_NODES = 5
"""How many nodes before and after an operator can belong to one activation function."""
_MOST_SPREAD = 16.0
"""The limit on the largest weight of one input channel over that of another. In the first layers of
trained models that take standardised inputs, that ratio is under 10."""
DEAD_SHARE = 1e-10
"""A channel whose weights are under this share of the largest was switched off in training."""
OFFSET = "a large bias"
_MOST_OFFSET = 30.0
"""The limit on a first layer's bias over the length of its weight vectors. That ratio is about the
inputs' offset in units of their spread. At 30, it costs 30 dB of the 45 or so that 8 bits give."""
_MOST_NOISE_GAIN = 100.0
"""The limit on the factor by which uneven channels raise a hidden layer's rounding noise (20
dB)."""


def sensitive_constants(graph: ir.Graph) -> dict[str, str]:
    """The float constants that feed Sin, Exp, Log or the like, each with that operator's type.

    A constant counts if only elementwise and shape operators lie between, or if it is the weight
    of a layer from which that holds. A hidden layer does not count if it feeds an activation
    function, or an Exp as the head of a box detector does. Its results are small as a rule, and a
    trial run shows if they are not.

    The weight of a first layer whose bias cancels a large offset is listed too, under `OFFSET`.
    """
    raw = _raw_inputs(graph)
    found = dict.fromkeys(_weights_against_offsets(graph, raw), OFFSET)
    seen: set[tuple[ir.Value, str, bool]] = set()
    for node in all_nodes(graph):
        argument = input_at(node, _SENSITIVE_INPUT.get(node.op_type))
        if argument is None or _is_ordinary_exp(node):
            continue
        pending, is_activation = [argument], _rejoins(node, argument)
        while pending:
            value = pending.pop()
            if (key := (value, node.op_type, is_activation)) in seen:
                continue
            seen.add(key)
            source = value.producer()
            if float_constant(value) is not None:
                found.setdefault(name_of(value), node.op_type)
            elif source is not None and (multiplies(source) or is_op(source, "Einsum")):
                is_hidden = raw.isdisjoint(source.inputs)
                if not (is_hidden and (is_activation or node.op_type == "Exp")):
                    pending += filter(None, map(stored_source, source.inputs))
            elif source is not None and _passes_errors_on(source):
                pending += (operand for _, operand in data_inputs(source))
    return found


def _weights_against_offsets(graph: ir.Graph, raw: set[ir.Value]) -> Iterator[str]:
    for node in (node for node in all_nodes(graph) if multiplies(node) and node.inputs[0] in raw):
        added = (
            v for user in node.outputs[0].consumers() if is_op(user, "Add") for v in user.inputs
        )
        biases = (float_constant(value) for value in (input_at(node, 2), *added))
        layout, bias = weight_layout(node), next((b for b in biases if b is not None), None)
        if layout is None or bias is None or 0 in layout.shape:
            continue
        weight = np.asarray(float_constant(node.inputs[1]), np.float64)
        length = np.sqrt(np.sum(weight**2) / layout.output_peaks(weight).size)
        if np.median(np.abs(bias)) > _MOST_OFFSET * length:
            yield name_of(node.inputs[1])


def stored_source(value: ir.Value | None) -> ir.Value | None:
    """The constant that `value` is, or that it is cast, reshaped or repeated from. Else None."""
    while value is not None and constant(value) is None:
        node = value.producer()
        if node is None or not (role(node) in (Role.RESHAPE, Role.MOVE) or is_op(node, "Cast")):
            return None
        value = node.inputs[0]
    return value


def _raw_inputs(graph: ir.Graph) -> set[ir.Value]:
    """The model's inputs, and the tensors that are still in their units."""
    raw = {value for value in graph.inputs if not value.is_initializer()}
    for node in all_nodes(graph):
        if not (_passes_errors_on(node) or role(node) is Role.POOL):
            continue
        operands = [value in raw for _, value in data_inputs(node) if stored_source(value) is None]
        if any(operands) and (all(operands) or role(node) is Role.JOIN):
            raw.update(node.outputs)
    return raw


def _passes_errors_on(node: ir.Node) -> bool:
    if role(node) is Role.ELEMENTWISE:
        return not is_op(node, *_BOUNDED) and _SENSITIVE_INPUT.get(node.op_type) != 0
    return rearranges(node) or is_op(node, "CumSum")


def _is_ordinary_exp(node: ir.Node) -> bool:
    """Whether a node is the Exp of a Softmax, Sigmoid, Softplus or ELU that is spelled out.

    A Softmax sums the result, and the others add or subtract 1.
    """
    return is_op(node, "Exp") and any(
        is_op(user, "ReduceSum") or (is_op(user, "Add", "Sub") and any(map(_is_one, user.inputs)))
        for user in node.outputs[0].consumers()
    )


def _rejoins(node: ir.Node, argument: ir.Value) -> bool:
    """Whether a node's result is combined with the tensor that its argument came from.

    That makes it part of an activation function, such as Snake: x + sin²(ax) / a.
    """
    before = {value for value in _values_before(argument) if stored_source(value) is None}
    for user in _nodes_after(node):
        others = (value for _, value in data_inputs(user) if user is not node or value != argument)
        if not before.isdisjoint(others):
            return True
    return False


def _is_one(value: ir.Value | None) -> bool:
    array = constant(value)
    return array is not None and array.size == 1 and array.item() == 1


def _values_before(value: ir.Value) -> Iterator[ir.Value]:
    """`value`, and the tensors from which a few elementwise nodes compute it."""
    values = {value}
    for _ in range(_ACTIVATION_NODES):
        yield from values
        sources = filter(None, (each.producer() for each in values))
        values = {v for n in sources if role(n) is Role.ELEMENTWISE for _, v in data_inputs(n)}


def _nodes_after(node: ir.Node) -> Iterator[ir.Node]:
    """`node`, and the first few arithmetic nodes that follow it, up to the next sensitive one."""
    nodes = {node}
    for _ in range(_ACTIVATION_NODES):
        yield from nodes
        users = (user for each in nodes for user in each.outputs[0].consumers())
        nodes = {
            user
            for user in users
            if role(user) is Role.ELEMENTWISE and _SENSITIVE_INPUT.get(user.op_type) != 0
        }


def uneven_layers(graph: ir.Graph) -> dict[ir.Node, tuple[ir.Value, Array]]:
    """The nodes whose input channels differ greatly in scale.

    Each comes with its stored weight, and the largest magnitude in each input channel of that,
    which is 0 for a dead channel. A layer that reads the model's own input has only its weight to
    show this. In a hidden layer, small weights mostly belong to channels that matter little, so
    the node before it must also make those channels large.
    """
    found: dict[ir.Node, tuple[ir.Value, Array]] = {}
    raw = _raw_inputs(graph)
    for node in all_nodes(graph):
        reads_raw = any(value in raw for _, value in data_inputs(node))
        for index, value in data_inputs(node):
            weight = stored_source(value)
            if weight is None or not (reads_raw or multiplies(node)):
                continue
            if (peaks := _input_peaks(node, index, value, weight)) is None:
                continue
            if reads_raw:
                is_uneven = _is_spread(peaks, np.asarray(constant(weight)).size // peaks.size)
            else:
                is_uneven = _noise_gain(node, peaks) > _MOST_NOISE_GAIN
            if is_uneven:
                found[node] = weight, np.where(peaks > DEAD_SHARE * peaks.max(), peaks, 0)
    return found


def _input_peaks(node: ir.Node, index: int, value: ir.Value, weight: ir.Value) -> Array | None:
    """The largest magnitude in each input channel of a node's weight. None if it is no weight."""
    array = float_constant(weight)
    if array is None or not array.size:
        return None
    if value is not weight:
        if is_op(value.producer(), "Transpose") and array.ndim == 2:
            array = array.T
        elif not is_op(value.producer(), "Identity", "Cast"):
            return None
    if is_op(node, "Mul", "Sub", "Add"):  # a vector that standardises the features
        peaks = np.abs(array).reshape(-1) if array.size in array.shape else None
    elif role(node) is Role.CONVOLUTION and index == 1:
        layout = WeightLayout.of(node, array.shape)
        is_depthwise = layout is None or layout.groups == layout.inputs
        peaks = None if layout is None or is_depthwise else layout.input_peaks(array)
    elif role(node) is Role.LOOKUP or (role(node) is Role.RECURRENT and index != 1):
        peaks = None
    elif (summed := weight_axes(node, index, array.ndim)[1]) is not None:
        peaks = np.abs(array).max(axis=tuple(a for a in range(array.ndim) if a != summed))
    else:
        peaks = None
    return None if peaks is None or not np.isfinite(peaks).all() else peaks.astype(np.float64)


def _is_spread(peaks: Array, weights_in_channel: int) -> bool:
    live = peaks[peaks > DEAD_SHARE * peaks.max()]
    # Where a channel has few weights, all those of some channel are small by chance.
    by_chance = live.size ** (1 / weights_in_channel)
    return bool(live.size and live.max() > _MOST_SPREAD * by_chance * live.min())


def _noise_gain(node: ir.Node, peaks: Array) -> float:
    """A layer's rounding noise, over what it would be if its input channels had one scale.

    The noise of each weight or input is set by the largest ones, while the signal is the sum of
    each channel's own scale times its own weights.
    """
    scales = _channel_scales(node.inputs[0])
    if scales is None or scales.shape != peaks.shape or not np.isfinite(scales).all():
        return 1.0
    inputs, weights = scales.astype(np.float64) ** 2, peaks**2
    signal = np.mean(inputs * weights)
    return float(inputs.mean() * weights.mean() / signal) if signal else 1.0


def _channel_scales(value: ir.Value | None) -> Array | None:
    """The scale that the layer, normalisation or Mul before a tensor gives each of its channels."""
    while value is not None and (node := value.producer()) is not None:
        if (layout := weight_layout(node)) is not None and 0 not in layout.shape:
            return layout.output_peaks(np.asarray(float_constant(node.inputs[1])))
        factors = [array for array in map(float_constant, node.inputs) if array is not None]
        if factors and factors[0].size > 1 and (is_op(node, "Mul") or role(node) is Role.NORMALIZE):
            return np.asarray(np.abs(factors[0])).reshape(-1)
        varying = [operand for _, operand in data_inputs(node) if constant(operand) is None]
        if len(varying) != 1 or not (_passes_errors_on(node) or role(node) is Role.POOL):
            break
        value = varying[0]
    return None
