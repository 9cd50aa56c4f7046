"""Moving scale from a node's input channels into its weight, which leaves its output unchanged."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from qanalyze.errors import FormatError, suggest
from qanalyze.graph.names import Names
from qanalyze.graph.operators import Role, is_op, multiplies, role
from qanalyze.graph.traverse import all_nodes, drop_unused, input_at, name_of, values_by_name
from qanalyze.graph.weight_layout import WeightLayout, weight_layout
from qanalyze.graph.weights import add_constant, float_constant
from qanalyze.metrics.figures import Array
from qanalyze.quant.gates import Gated, find_gated, restore_for_others
from qanalyze.recipes.recipe import Adjustment
from qanalyze.rewrite.fusion import replace_constant
from qanalyze.rewrite.local import LocalPath

SCALED = "_scaled"
"""The suffix for the name of a tensor that its producer now divides."""
_SCALES_THROUGH = ("Relu", "LeakyRelu", "PRelu", "Identity")
"""Operators for which f(x / s) = f(x) / s, for any s > 0. That also holds for pools, per
channel."""


@dataclass(frozen=True)
class Rescaled:
    """A tensor that an adjustment has divided, and so renamed."""

    name: str
    divisor: Array
    """The divisor, shaped to broadcast against the tensor."""


@dataclass(frozen=True)
class Adjusted:
    """An adjusted float model. `rescaled` has the tensors that it replaced, by their old names."""

    model: ir.Model
    rescaled: dict[str, Rescaled]
    divided: dict[str, tuple[str, Array]]
    """For each new tensor: the original model's tensor, and the divisor that gives the new one."""


def scalable_layout(node: ir.Node) -> WeightLayout | None:
    """The layout of a node's weight, if scale can move into it from the node's input."""
    layout = weight_layout(node)
    if layout is None or 0 in layout.shape or float_constant(node.inputs[0]) is not None:
        return None
    plain_matrix = len(layout.shape) == 2 and not node.attributes.get_int("transA", 0)
    return layout if layout.convolves or plain_matrix else None


def folding_path(node: ir.Node, others: Collection[ir.Node] | None = None) -> list[ir.Node]:
    """The nodes from the one that can divide `node`'s input for free, up to that input.

    Empty if there is none, or if anything else reads a tensor on the way, apart from the `others`
    that are adjusted with it. See `Adjustment.shared`.
    """
    return _path_to(node.inputs[0], node, others)


def gated_path(node: ir.Node) -> tuple[list[ir.Node], Gated | None]:
    """Like `folding_path`, but through a gated activation, which is returned too (`gates.py`)."""
    if (gated := find_gated(node.inputs[0])) is None:
        return [], None
    gates = [] if gated.gate in gated.products else [gated.gate]
    path = _path_to(gated.source, node, gates)
    return ([*path, *gated.products], gated) if path else ([], None)


def _path_to(
    value: ir.Value | None, node: ir.Node, others: Collection[ir.Node] | None
) -> list[ir.Node]:
    if (layout := scalable_layout(node)) is None:
        return []
    channels = layout.activation_axis, layout.inputs
    path: list[ir.Node] = []

    def counts(user: ir.Node) -> bool:
        return others is None or not (user in others or is_op(user, "Shape", "Size"))

    while value is not None and sum(counts(user) for user, _ in value.uses()) == 1:
        step = value.producer()
        if step is None or step.graph is not node.graph or value.is_graph_output() or value.index():
            break
        path.insert(0, step)
        if _can_divide(step, *channels):
            return path
        if is_op(step, "Add") and (index := _channel_constant(step, *channels)) is not None:
            value = step.inputs[1 - index]
        elif is_op(step, *_SCALES_THROUGH) or (role(step) is Role.POOL and channels[0] < -1):
            value = step.inputs[0]
        else:
            break
    return []


def kind_of(path: Sequence[ir.Node]) -> Literal["smooth", "equalize"]:
    """What to call an adjustment with this folding path."""
    is_layer = path and (multiplies(path[0]) or is_op(path[0], "BatchNormalization"))
    return "equalize" if is_layer else "smooth"


def apply_adjustments(model: ir.Model, adjustments: Sequence[Adjustment]) -> Adjusted:
    """Adjust a copy of a prepared model. Without adjustments, the model is the one given."""
    if not adjustments:
        return Adjusted(model, {}, {})
    copy = model.clone()
    names, nodes = Names(copy.graph), {name_of(node): node for node in all_nodes(copy.graph)}
    adjusted, done = Adjusted(copy, {}, {}), set[str]()
    for adjustment in adjustments:
        for name in adjustment.nodes:
            if name in done:
                raise FormatError(f"the recipe adjusts {name!r} twice. Keep one.")
            done.add(name)
        if adjustment.kind == "head":
            _adjust_head(adjusted, _checked_head(adjustment, nodes), adjustment, names)
        else:
            _adjust(adjusted, _checked(adjustment, nodes), adjustment, names)
    drop_unused(copy.graph)
    return adjusted


def restore_rescaled(
    model: ir.Model, rescaled: Mapping[str, Rescaled], wanted: Collection[str] | None = None
) -> ir.Model:
    """Return a copy that also has the `wanted` tensors undivided, or `model` if none is divided."""
    lost = [name for name in rescaled if wanted is None or name in wanted]
    if not lost:
        return model
    copy = model.clone()
    values, names = values_by_name(copy.graph), Names(copy.graph)
    for name in lost:
        value = values.get(rescaled[name].name)
        if value is not None and (maker := value.producer()) is not None:
            factors = add_constant(copy.graph, names.fresh("divisor"), rescaled[name].divisor)
            output, label = ir.Value(name=name), names.fresh(f"{name}_restore")
            maker.append(ir.node("Mul", [value, factors], outputs=[output], name=label))
    return copy


def rescale_borrowed(local: LocalPath, rescaled: Mapping[str, Rescaled]) -> LocalPath:
    """Divide each borrowed reference tensor as the adjustments have divided its counterpart."""
    graph = local.model.graph
    names, values = Names(graph), values_by_name(graph)
    for name, tensor in local.borrowed.items():
        if tensor in rescaled and (uses := list(values[name].uses())):
            node = _division(graph, values[name], rescaled[tensor].divisor, name, names)
            graph.insert_before(graph[0], node)
            for user, index in uses:
                user.replace_input_with(index, node.outputs[0])
    return local


def head_width(node: ir.Node) -> int | None:
    """The channels of a MatMul's input, or of a table's rows. None for any other node."""
    is_lookup = is_op(node, "Gather") and not node.attributes.get_int("axis", 0)
    if not (is_lookup or is_op(node, "MatMul")):
        return None
    if is_lookup and node.outputs[0].is_graph_output():
        return None
    weight = float_constant(node.inputs[0 if is_lookup else 1])
    return None if weight is None or weight.ndim != 2 else int(weight.shape[1 if is_lookup else 0])


def _named(adjustment: Adjustment, nodes: Mapping[str, ir.Node]) -> list[ir.Node]:
    for name in adjustment.nodes:
        if name not in nodes:
            raise FormatError(
                f"the recipe adjusts the unknown node {name!r}. {suggest(name, nodes)}"
            )
    return [nodes[name] for name in adjustment.nodes]


def _checked_head(adjustment: Adjustment, nodes: Mapping[str, ir.Node]) -> list[ir.Node]:
    found, size = _named(adjustment, nodes), len(adjustment.scales)
    for node in (node for node in found if head_width(node) != size):
        raise FormatError(
            f"the recipe cannot scale {node.name!r}: it is no MatMul or table of {size} channels. "
            "Quantize the model again."
        )
    return found


def _checked(adjustment: Adjustment, nodes: Mapping[str, ir.Node]) -> list[ir.Node]:
    first, *others = found = _named(adjustment, nodes)
    layouts = list(map(scalable_layout, found))
    sizes = {(layout.inputs, layout.activation_axis) for layout in layouts if layout}
    path = folding_path(first, None if adjustment.shared is None else others)
    if None in layouts:
        problem = "it does not multiply an activation by a weight"
    elif len(sizes) > 1 or any(other.inputs[0] is not first.inputs[0] for other in others):
        problem = "the nodes that share its scales read other channels"
    elif (size := sizes.pop()[0]) != len(adjustment.scales):
        problem = f"it has {size} input channels, not {len(adjustment.scales)}"
    elif adjustment.kind == "equalize" and kind_of(path) != "equalize":
        problem = "no layer feeds it alone"
    elif adjustment.kind == "gate" and not gated_path(first)[0]:
        problem = "no layer feeds it through a HardSwish or a SiLU"
    else:
        return found
    verb = "smooth" if adjustment.kind == "smooth" else "equalize"
    raise FormatError(f"the recipe cannot {verb} {first.name!r}: {problem}. Run tune again.")


def _adjust(
    adjusted: Adjusted, nodes: Sequence[ir.Node], adjustment: Adjustment, names: Names
) -> None:
    main, (first, *others) = adjusted.model.graph, nodes
    scales, source = np.array(adjustment.scales, np.float64), first.inputs[0]
    path, gated = folding_path(first, None if adjustment.shared is None else others), None
    if adjustment.kind == "gate":
        path, gated = gated_path(first)
    for node in nodes:
        weight, layout = np.asarray(float_constant(node.inputs[1])), scalable_layout(node)
        assert layout is not None
        scaled = layout.scale_inputs(weight, scales.astype(weight.dtype))
        replace_constant(main, node, 1, scaled, names)
        axis, size = layout.activation_axis, layout.inputs
    divisor = scales.reshape(-1, *[1] * (-1 - axis)).astype(weight.dtype)
    if gated is None and (not path or kind_of(path) != adjustment.kind):
        assert source is not None
        assert first.graph is not None
        division = _division(first.graph, source, divisor, f"{first.name}_input", names)
        first.graph.insert_before(first, division)
        adjusted.divided[name_of(division.outputs[0])] = name_of(source), divisor
        for node in nodes:
            node.replace_input_with(0, division.outputs[0])
        return
    if gated is not None:
        restore_for_others(gated, nodes, divisor, main, names)
    for step in path:
        constants = {} if gated and step in gated.products else _divided(step, divisor, axis, size)
        for index, array in constants.items():
            replace_constant(main, step, index, array, names)
        value = step.outputs[0]
        old, value.name = name_of(value), names.fresh(f"{value.name}{SCALED}")
        adjusted.rescaled[old] = Rescaled(name_of(value), divisor)
        adjusted.divided[name_of(value)] = old, divisor


def _adjust_head(
    adjusted: Adjusted, nodes: Sequence[ir.Node], adjustment: Adjustment, names: Names
) -> None:
    """Scale a head and its tied table alike, so that their weight is still stored only once."""
    scaled: dict[int, Array] = {}
    originals = [float_constant(node.inputs[0 if is_op(node, "Gather") else 1]) for node in nodes]
    for node, weight in zip(nodes, map(np.asarray, originals), strict=True):
        assert node.graph is not None
        is_lookup, divisor = is_op(node, "Gather"), np.array(adjustment.scales, weight.dtype)
        if id(weight) not in scaled:
            scaled[id(weight)] = weight * (divisor if is_lookup else divisor[:, None])
        replace_constant(
            adjusted.model.graph, node, 0 if is_lookup else 1, scaled[id(weight)], names
        )
        if is_lookup:
            rows = node.outputs[0]
            readers, name = list(rows.uses()), name_of(rows)
            division = _division(node.graph, rows, divisor, f"{node.name}_output", names)
            node.append(division)
            rows.name, division.outputs[0].name = names.fresh(f"{name}{SCALED}"), name
            for reader, index in readers:
                reader.replace_input_with(index, division.outputs[0])
        else:
            source = node.inputs[0]
            assert source is not None
            division = _division(node.graph, source, divisor, f"{node.name}_input", names)
            node.prepend(division)
            adjusted.divided[name_of(division.outputs[0])] = name_of(source), divisor
            node.replace_input_with(0, division.outputs[0])


def _division(graph: ir.Graph, value: ir.Value, divisor: Array, stem: str, names: Names) -> ir.Node:
    factors = add_constant(graph, names.fresh(f"{stem}_smoothing"), 1 / divisor)
    output = ir.Value(name=names.fresh(f"{stem}_smoothed"))
    return ir.node("Mul", [value, factors], outputs=[output], name=names.fresh(f"{stem}_smooth"))


def _channel_constant(node: ir.Node, axis: int, size: int) -> int | None:
    """The position of an Add's or a Mul's constant, if that has one value for each channel."""
    for index, array in enumerate(map(float_constant, node.inputs)):
        if array is not None and array.ndim >= -axis and array.shape[axis] == array.size == size:
            return index
    return None


def _can_divide(node: ir.Node, axis: int, size: int) -> bool:
    """Whether the node's constants set the scale of each channel of its output."""
    if is_op(node, "Mul"):
        return _channel_constant(node, axis, size) is not None
    arrays = [float_constant(value) for value in node.inputs[1:3] if value is not None]
    if not arrays or arrays[0] is None or arrays[-1] is None:
        return False
    factor = arrays[0]
    # A BatchNormalization has its channels last only in a matrix, as from a Gemm.
    if is_op(node, "BatchNormalization"):
        previous = node.inputs[0].producer() if node.inputs[0] is not None else None
        return factor.shape == (size,) and (axis < -1 or is_op(previous, "Gemm"))
    if is_op(node, "LayerNormalization", "RMSNormalization"):
        return axis == -1 and factor.shape == arrays[-1].shape == (size,)
    layout = weight_layout(node)
    fits = layout is not None and (layout.convolves or layout.shape[2:] == ())
    return bool(layout and fits and (layout.activation_axis, layout.outputs) == (axis, size))


def _divided(node: ir.Node, divisor: Array, axis: int, size: int) -> dict[int, Array]:
    """The new constants of a node on a folding path, by position."""
    if is_op(node, "Add", "Mul"):
        index = _channel_constant(node, axis, size) or 0
        return {index: np.asarray(float_constant(node.inputs[index])) / divisor}
    if not _can_divide(node, axis, size):
        return {}
    flat = divisor.reshape(-1)
    arrays = {i: array for i in (1, 2) if (array := float_constant(input_at(node, i))) is not None}
    layout = weight_layout(node)
    return {
        index: layout.scale_outputs(array, 1 / flat) if layout and index == 1 else array / flat
        for index, array in arrays.items()
    }
