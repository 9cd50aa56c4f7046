"""Checking a model against a target's record, without data.

A rule is a function that yields each node that breaks it, with what is wrong there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.errors import ModelError, listing
from qanalyze.graph.cost import MATRIX_WORK, operands
from qanalyze.graph.inputs import input_specs
from qanalyze.graph.joins import final_joins
from qanalyze.graph.operators import Role, is_op, multiplies, role
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import QDQ
from qanalyze.quant.limits import broken_limits
from qanalyze.quant.litert import without_kernel
from qanalyze.quant.qdq import QdqGraph, QdqOperator, StoredGrid
from qanalyze.quant.saturation import PAIR_LIMIT, is_depthwise, pair_peaks
from qanalyze.recipes.targets import Target
from qanalyze.results.check import Violation

Faults = Iterator[tuple[ir.Node | str, str]]
_NO_WORK = (*QDQ, "Identity", "Shape", "Size")


def _unknown_operators(graph: QdqGraph, target: Target) -> Faults:
    for node in (node for node in graph.nodes if node.op_type not in _NO_WORK):
        if target.only_qdq and role(node) is Role.QUANTIZED:
            yield node, f"it takes QuantizeLinear and DequantizeLinear, but no {node.op_type}"
        elif target.operators is not None and node.op_type not in target.operators:
            yield node, f"it has no {node.op_type}"
    yield from broken_limits(graph, target, on_types=False)


def _operator_types(graph: QdqGraph, target: Target) -> Faults:
    return broken_limits(graph, target, on_types=True)


def _open_shapes(graph: QdqGraph, target: Target) -> Faults:
    for spec in input_specs(graph.model) if target.static_shapes else ():
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape):
            yield spec.name, "an input's shape is not fixed"


def _negative_indices(graph: QdqGraph, target: Target) -> Faults:
    for node in graph.nodes if target.static_shapes else ():
        indices = constant(node.inputs[1]) if is_op(node, "Gather") else None
        if indices is not None and (indices < 0).any():
            yield node, "an index counts from the end"


def _on_chip(graph: QdqGraph, target: Target) -> list[QdqOperator]:
    """The operators that must compute in integers.

    A chip with only 8 bits may hand over the operands of a final Concat, each with its own scale.
    Whatever dequantizes the outputs then joins them.
    """
    if target.placement != "everything":
        return []
    after = set() if target.joins_in_16_bits else set(final_joins(graph.model.graph))
    return [op for op in graph.operators if op.node not in after]


def _floats(graph: QdqGraph, target: Target) -> Faults:
    for op in _on_chip(graph, target):
        if None in (*op.inputs.values(), *op.outputs):
            yield op.node, "an operator reads or gives a tensor that is not quantized"


def _types(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        alone = not any(grid and grid.shape is None for grid in op.inputs.values())
        for_weights = [*target.weights, *(target.weights_only if alone else ())]
        for grid in op.weights.values():
            if grid.type not in for_weights:
                yield op.node, f"a weight is {grid.type}, not {_either(for_weights)}"
        for grid in op.activations:
            if grid.type not in (*target.activations, *(() if grid.shape is None else for_weights)):
                yield op.node, f"an activation is {grid.type}, not {_either(target.activations)}"


def _mixed_types(graph: QdqGraph, target: Target) -> Faults:
    for op in _on_chip(graph, target):
        apart = op.inputs.get(1) if op.node.op_type in target.narrow_operands else None
        if len({grid.type for grid in op.activations if grid is not apart}) > 1:
            yield op.node, "an operator's activations differ in type"


def _zero_points(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        if target.symmetric_activations and any(g.offset.any() for g in op.activations):
            yield op.node, "an activation's zero point is not 0"
        signed = (grid for grid in op.weights.values() if not grid.type.startswith("u"))
        if target.symmetric_weights and any(grid.offset.any() for grid in signed):
            yield op.node, "a weight's zero point is not 0"


def _scales(graph: QdqGraph, target: Target) -> Faults:
    for op, grid in _grids(graph):
        least_scale = target.least_range / 2**grid.dtype.bitwidth
        if grid.scale is None:
            # The scales of blocks may be quantized themselves, as in NVFP4.
            is_nested = grid.block and grid.type in target.blocks_by_type
            if target.only_qdq and grid.type != "dynamic" and not is_nested:
                yield op.node, "a scale is not a constant"
        elif not ((scale := grid.scale.astype(np.float64)) > 0).all() or np.isinf(scale).any():
            if target.only_qdq or not (np.isfinite(scale) & (scale != 0)).all():
                yield op.node, "a scale is not positive and finite"
        elif "int" in grid.type and (scale < 0.99 * least_scale).any():
            yield op.node, f"a range is narrower than {target.least_range:g}"


def _powers_of_two(graph: QdqGraph, target: Target) -> Faults:
    for op, grid in _grids(graph) if target.pow2_scales else ():
        if grid.scale is None or (np.frexp(grid.scale.astype(np.float64))[0] != 0.5).any():
            yield op.node, "a scale is not a power of two"


def _granularity(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        node, varying = op.node, [grid for grid in op.activations if grid.shape is None]
        if not target.channel_activations and not all(grid.is_single for grid in varying):
            yield node, "an activation has more than one scale"
        for index, grid in op.inputs.items():
            if grid and grid.shape and (fault := _of_scales(node, index, grid, target)):
                yield node, fault


def _of_scales(node: ir.Node, index: int, grid: StoredGrid, target: Target) -> str | None:
    shape = grid.shape or ()
    axis = grid.axis % len(shape)
    sizes = target.blocks_by_type.get(grid.type)
    if sizes is not None and grid.block not in sizes:
        wanted = " or ".join(f"blocks of {size}" if size else "no blocks" for size in sizes)
        return f"a weight of {grid.type} needs {wanted}"
    if grid.block and (sizes or target.block_sizes is not None):
        if grid.block not in (sizes or target.block_sizes or ()):
            return f"a weight has blocks of {grid.block}"
        if sizes and axis < len(shape) - 2:
            return "a weight's blocks do not lie along one of its last two axes"
        return "a weight's last block is short" if shape[axis] % grid.block else None
    if grid.block or grid.is_single:
        return None
    if target.per_channel is not None and node.op_type not in target.per_channel:
        return f"the weight of a {node.op_type} has more than one scale"
    is_direct = grid.node.outputs[0] is node.inputs[index] and multiplies(node)
    if is_direct and target.only_qdq and axis != weight_axes(node, index, len(shape))[0]:
        return "a weight's scales do not run along its output channels"
    return None


def _weight_range(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators if target.narrow_weights else ():
        for grid in (grid for grid in op.weights.values() if grid.type.startswith("int")):
            lowest = -(2 ** (grid.dtype.bitwidth - 1))
            if grid.codes is not None and (grid.codes.astype(np.int32) == lowest).any():
                yield op.node, f"a weight holds {lowest}"


def _biases(graph: QdqGraph, target: Target) -> Faults:
    for op, bias in ((one, grid) for one in graph.operators for grid in one.bias.values()):
        x, w = op.inputs.get(0), op.inputs.get(1)
        if target.bias == "float" and bias is not None:
            yield op.node, "a bias is quantized, and must be float"
        elif target.bias == "int32" and x and w and x.scale is not None and w.scale is not None:
            if bias is None or bias.type != "int32" or bias.scale is None or bias.offset.any():
                yield op.node, "a bias is not int32 with the zero point 0"
            elif x.is_single and not _repeats(bias.scale, x.scale.item() * w.scale):
                yield op.node, "a bias's scale is not the input's times the weight's"


def _repeats(scales: Array, wanted: Array) -> bool:
    """A grouped ConvTranspose has its weight's scales in each group."""
    return bool(np.allclose(scales.ravel(), np.resize(wanted, scales.size), rtol=1e-3, atol=0))


def _shared_grids(graph: QdqGraph, target: Target) -> Faults:
    operators = _on_chip(graph, target) if target.placement == "everything" else graph.operators
    for op in (op for op in operators if op.node.op_type in target.shared_grid):
        if not all(grid.is_close_to(op.activations[0]) for grid in op.activations[1:]):
            yield op.node, "its inputs and outputs differ in scale or zero point"


def _fixed_grids(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        for grid in filter(None, op.outputs):
            if wanted := target.fixed_grids.get(op.node.op_type, {}).get(grid.type):
                scale, zero_point = wanted
                same = grid.scale is not None and np.allclose(grid.scale, scale, 1e-4, 0)
                if not (same and (grid.offset == zero_point).all()):
                    needs = f"the scale 1/{1 / scale:g} and the zero point {zero_point}"
                    yield op.node, f"the output of a {op.node.op_type} needs {needs}"


def saturating(graph: QdqGraph, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """The products whose signed weights can overflow a 16-bit sum of two."""
    weights = {
        op.node: grid.codes
        for op in graph.operators
        if (x := op.inputs.get(0)) and x.type in ("uint8", "int8", "dynamic") and x.shape is None
        if multiplies(op.node) and (grid := op.weights.get(1)) and not grid.block
    }
    integer = (n for n in graph.nodes if role(n) is Role.QUANTIZED and n.op_type in MATRIX_WORK)
    weights |= {node: constant(operands(node)[1]) for node in integer}
    for node, codes in weights.items() if target.pairs else ():
        if (
            codes is None
            or codes.dtype != np.int8
            or codes.ndim < 2
            or is_op(node, "ConvTranspose")
        ):
            continue
        if MATRIX_WORK[node.op_type] == "convolution":
            if is_depthwise(node, codes.shape):
                continue
            rows = np.moveaxis(codes, 1, -1)
            rows = rows.reshape(-1, codes.shape[1]) if target.pairs == "channels" else rows
        else:
            rows = codes if node.attributes.get_int("transB", 0) else np.moveaxis(codes, -1, 0)
        if (pair_peaks(rows.astype(np.int16)) > PAIR_LIMIT).any():
            yield node, "its signed weights can saturate the kernel on x86 without VNNI"


def _saturation(graph: QdqGraph, target: Target) -> Faults:
    """Other runtimes' own tools write such weights, so there it is only worth a note."""
    return saturating(graph, target) if target.runtime == "onnxruntime" else iter(())


def _grids(graph: QdqGraph) -> Iterator[tuple[QdqOperator, StoredGrid]]:
    return (
        (op, grid) for op in graph.operators for grid in (*op.weights.values(), *op.activations)
    )


def _either(types: list[str]) -> str:
    return " or ".join(kind for kind in types if kind != "float")


@dataclass(frozen=True)
class Rule:
    """One thing that a record may ask for."""

    name: str
    find: Callable[[QdqGraph, Target], Faults]
    fix: str


RULES = (
    Rule("operator", _unknown_operators, "Write QDQ, and export the model without such nodes."),
    Rule("operator-types", _operator_types, "Quantize these nodes in a way that it takes."),
    Rule("kernel", without_kernel, "Export the model with other attributes or fewer axes there."),
    Rule("static-shape", _open_shapes, "Fix every dimension, the batch too."),
    Rule("negative-index", _negative_indices, "Add the axis's length to it."),
    Rule("float", _floats, "Put DequantizeLinear ahead of it, and QuantizeLinear behind."),
    Rule("type", _types, "Choose one of those types."),
    Rule("mixed-types", _mixed_types, "Convert between them with a further Q and DQ."),
    Rule("zero-point", _zero_points, "Quantize symmetrically."),
    Rule("scale", _scales, "Store positive scales, and widen the range of a dead channel."),
    Rule("power-of-two", _powers_of_two, "Round each scale up to a power of two."),
    Rule("granularity", _granularity, "Use one scale for the tensor, or the blocks that it takes."),
    Rule("weight-range", _weight_range, "Leave the lowest integer unused."),
    Rule("bias", _biases, "Store the bias in that form."),
    Rule("shared-grid", _shared_grids, "Give them one grid that holds all their ranges."),
    Rule("fixed-grid", _fixed_grids, "Use those in place of the calibrated ones."),
    Rule("saturation", _saturation, "Use 7-bit weights (reduce_range=True) or unsigned ones."),
)


def violations(graph: QdqGraph, target: Target) -> list[Violation]:
    """One for each way in which a rule is broken."""
    found = []
    for rule in RULES:
        nodes: dict[str, dict[str, None]] = defaultdict(dict)
        for node, problem in rule.find(graph, target):
            nodes[problem][node if isinstance(node, str) else name_of(node)] = None
        found += [
            Violation(rule=rule.name, nodes=list(names), problem=problem, fix=rule.fix)
            for problem, names in nodes.items()
        ]
    return found


def require_accepted(model: ir.Model, target: Target, only: str | None = None) -> None:
    """Refuse a model of ours that breaks a rule, or the rule `only`."""
    if broken := [v for v in violations(QdqGraph(model), target) if only in (None, v.rule)]:
        problems = "; ".join(f"{v.problem} ({listing(v.nodes, 3)})" for v in broken)
        advice = (
            "Cut the model ahead of them with `qanalyze split`"
            if only
            else "Choose another --scheme, or other settings for these nodes"
            if all(violation.rule == "operator-types" for violation in broken)
            else "Remove any --exclude or other flag that keeps them in float"
        )
        raise ModelError(
            f"the target {target.name} would not accept the model: {problems}. {advice}, or choose "
            "another target."
        )
