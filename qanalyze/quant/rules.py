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
from qanalyze.quant.qdq import QdqGraph, QdqOperator, StoredParams
from qanalyze.quant.saturation import PAIR_LIMIT, is_depthwise, pair_peaks
from qanalyze.recipes.targets import Target
from qanalyze.results.check import Violation

Faults = Iterator[tuple[ir.Node | str, str]]
_NO_WORK = (*QDQ, "Identity", "Shape", "Size")


def _unknown_operators(graph: QdqGraph, target: Target) -> Faults:
    for node in (node for node in graph.nodes if node.op_type not in _NO_WORK):
        if target.only_qdq and role(node) is Role.QUANTIZED:
            yield node, f"the target takes only the QDQ format, and has no {node.op_type}"
        elif target.operators is not None and node.op_type not in target.operators:
            yield node, f"the target has no {node.op_type}"
    yield from broken_limits(graph, target, on_types=False)


def _operator_types(graph: QdqGraph, target: Target) -> Faults:
    return broken_limits(graph, target, on_types=True)


def _open_shapes(graph: QdqGraph, target: Target) -> Faults:
    if not target.static_shapes:
        return
    for spec in input_specs(graph.model):
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape):
            yield spec.name, "an input's shape is not fixed"


def _negative_indices(graph: QdqGraph, target: Target) -> Faults:
    if not target.static_shapes:
        return
    for node in graph.nodes:
        indices = constant(node.inputs[1]) if is_op(node, "Gather") else None
        if indices is not None and (indices < 0).any():
            yield node, "an index counts from the end"


def _on_chip(graph: QdqGraph, target: Target) -> list[QdqOperator]:
    """The operators that must compute in integers.

    A chip with only 8 bits may output the operands of a final Concat, each with its own scale.
    The user's program then dequantizes and joins them, so that Concat is not among these.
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
        for_weights = list(target.weights)
        if not any(qparams and qparams.shape is None for qparams in op.inputs.values()):
            for_weights += target.weights_only  # the node reads no quantized activation
        for qparams in op.weights.values():
            if qparams.type not in for_weights:
                yield op.node, f"a weight is {qparams.type}, not {_either(for_weights)}"
        for qparams in op.activations:
            may_be_weight = qparams.shape is not None and qparams.type in for_weights
            if qparams.type not in target.activations and not may_be_weight:
                yield op.node, f"an activation is {qparams.type}, not {_either(target.activations)}"


def _mixed_types(graph: QdqGraph, target: Target) -> Faults:
    for op in _on_chip(graph, target):
        exempt = op.inputs.get(1) if op.node.op_type in target.narrow_operands else None
        if len({qparams.type for qparams in op.activations if qparams is not exempt}) > 1:
            yield op.node, "an operator's activations differ in type"


def _zero_points(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        if target.symmetric_activations and any(g.offset.any() for g in op.activations):
            yield op.node, "an activation's zero point is not 0"
        signed = (qparams for qparams in op.weights.values() if not qparams.type.startswith("u"))
        if target.symmetric_weights and any(qparams.offset.any() for qparams in signed):
            yield op.node, "a weight's zero point is not 0"


def _scales(graph: QdqGraph, target: Target) -> Faults:
    for op, qparams in _all_qparams(graph):
        least_scale = target.least_range / 2**qparams.dtype.bitwidth
        if qparams.scale is None:
            # The scales of blocks may be quantized themselves, as in NVFP4.
            is_nested = qparams.block and qparams.type in target.blocks_by_type
            if target.only_qdq and qparams.type != "dynamic" and not is_nested:
                yield op.node, "a scale is not a constant"
        elif not ((scale := qparams.scale.astype(np.float64)) > 0).all() or np.isinf(scale).any():
            if target.only_qdq or not (np.isfinite(scale) & (scale != 0)).all():
                yield op.node, "a scale is not positive and finite"
        elif "int" in qparams.type and (scale < 0.99 * least_scale).any():
            yield op.node, f"a range is narrower than {target.least_range:g}"


def _powers_of_two(graph: QdqGraph, target: Target) -> Faults:
    if not target.pow2_scales:
        return
    for op, qparams in _all_qparams(graph):
        if qparams.scale is None or (np.frexp(qparams.scale.astype(np.float64))[0] != 0.5).any():
            yield op.node, "a scale is not a power of two"


def _granularity(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        node, varying = op.node, [qparams for qparams in op.activations if qparams.shape is None]
        if not target.channel_activations and not all(qparams.is_single for qparams in varying):
            yield node, "an activation has more than one scale"
        for index, qparams in op.inputs.items():
            if (
                qparams
                and qparams.shape
                and (fault := _scales_problem(node, index, qparams, target))
            ):
                yield node, fault


def _scales_problem(node: ir.Node, index: int, qparams: StoredParams, target: Target) -> str | None:
    """Say what is wrong with the channels or blocks of a weight's scales, if anything is."""
    shape = qparams.shape or ()
    axis = qparams.axis % len(shape)
    sizes = target.blocks_by_type.get(qparams.type)
    if sizes is not None and qparams.block not in sizes:
        wanted = " or ".join(f"blocks of {size}" if size else "no blocks" for size in sizes)
        return f"a weight of {qparams.type} needs {wanted}"
    if qparams.block and (sizes or target.block_sizes is not None):
        if qparams.block not in (sizes or target.block_sizes or ()):
            return f"a weight has blocks of {qparams.block}"
        if sizes and axis < len(shape) - 2:
            return "a weight's blocks do not lie along one of its last two axes"
        return "a weight's last block is short" if shape[axis] % qparams.block else None
    if qparams.block or qparams.is_single:
        return None
    if target.per_channel is not None and node.op_type not in target.per_channel:
        return f"the weight of a {node.op_type} has more than one scale"
    is_direct = qparams.node.outputs[0] is node.inputs[index] and multiplies(node)
    if is_direct and target.only_qdq and axis != weight_axes(node, index, len(shape))[0]:
        return "a weight's scales do not run along its output channels"
    return None


def _weight_range(graph: QdqGraph, target: Target) -> Faults:
    if not target.narrow_weights:
        return
    for op in graph.operators:
        for qparams in (
            qparams for qparams in op.weights.values() if qparams.type.startswith("int")
        ):
            lowest = -(2 ** (qparams.dtype.bitwidth - 1))
            if qparams.codes is not None and (qparams.codes.astype(np.int32) == lowest).any():
                yield op.node, f"a weight holds {lowest}"


def _biases(graph: QdqGraph, target: Target) -> Faults:
    for op, bias in ((one, qparams) for one in graph.operators for qparams in one.bias.values()):
        x, w = op.inputs.get(0), op.inputs.get(1)
        if target.bias == "float" and bias is not None:
            yield op.node, "a bias is quantized, and must be float"
        elif target.bias == "int32" and x and w and x.scale is not None and w.scale is not None:
            if bias is None or bias.type != "int32" or bias.scale is None or bias.offset.any():
                yield op.node, "a bias is not int32 with the zero point 0"
            elif x.is_single and not _repeats(bias.scale, x.scale.item() * w.scale):
                yield op.node, "a bias's scale is not the input's times the weight's"


def _repeats(scales: Array, wanted: Array) -> bool:
    """Whether `scales` are the `wanted` ones, which a grouped ConvTranspose repeats per group."""
    return bool(np.allclose(scales.ravel(), np.resize(wanted, scales.size), rtol=1e-3, atol=0))


def _shared_grids(graph: QdqGraph, target: Target) -> Faults:
    operators = _on_chip(graph, target) if target.placement == "everything" else graph.operators
    for op in (op for op in operators if op.node.op_type in target.shared_grid):
        if not all(qparams.is_close_to(op.activations[0]) for qparams in op.activations[1:]):
            yield op.node, "an operator's inputs and outputs differ in scale or zero point"


def _fixed_grids(graph: QdqGraph, target: Target) -> Faults:
    for op in graph.operators:
        for qparams in filter(None, op.outputs):
            if wanted := target.fixed_grids.get(op.node.op_type, {}).get(qparams.type):
                scale, zero_point = wanted
                same = qparams.scale is not None and np.allclose(qparams.scale, scale, 1e-4, 0)
                if not (same and (qparams.offset == zero_point).all()):
                    needs = f"the scale 1/{1 / scale:g} and the zero point {zero_point}"
                    yield op.node, f"the output of a {op.node.op_type} needs {needs}"


def saturating(graph: QdqGraph, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """Yield the layers whose signed weights can saturate an x86 kernel without VNNI.

    Such a kernel multiplies two neighbouring weights by their inputs, and adds both in 16 bits.
    """
    if not target.pairs:
        return
    weights = {
        op.node: qparams.codes
        for op in graph.operators
        if (x := op.inputs.get(0)) and x.type in ("uint8", "int8", "dynamic") and x.shape is None
        if multiplies(op.node) and (qparams := op.weights.get(1)) and not qparams.block
    }
    integer = (n for n in graph.nodes if role(n) is Role.QUANTIZED and n.op_type in MATRIX_WORK)
    weights |= {node: constant(operands(node)[1]) for node in integer}
    for node, codes in weights.items():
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
            yield node, "signed weights can saturate the kernel on x86 without VNNI"


def _saturation(graph: QdqGraph, target: Target) -> Faults:
    """Only onnxruntime has this rule. Other runtimes' own tools write such weights."""
    return saturating(graph, target) if target.runtime == "onnxruntime" else iter(())


def _all_qparams(graph: QdqGraph) -> Iterator[tuple[QdqOperator, StoredParams]]:
    return (
        (op, qparams)
        for op in graph.operators
        for qparams in (*op.weights.values(), *op.activations)
    )


def _either(types: list[str]) -> str:
    return " or ".join(kind for kind in types if kind != "float")


@dataclass(frozen=True)
class Rule:
    """A rule that a target may set, with the function that checks it and the advice to give."""

    name: str
    find: Callable[[QdqGraph, Target], Faults]
    fix: str


RULES = (
    Rule("operator", _unknown_operators, "Export the model without such nodes, in QDQ format."),
    Rule("operator-types", _operator_types, "Quantize these nodes as the target allows."),
    Rule("kernel", without_kernel, "Export the model with other attributes or fewer axes there."),
    Rule("static-shape", _open_shapes, "Fix every dimension, the batch too."),
    Rule("negative-index", _negative_indices, "Add the axis's length to each negative index."),
    Rule(
        "float", _floats, "Put a DequantizeLinear before the node, and a QuantizeLinear after it."
    ),
    Rule("type", _types, "Choose one of those types."),
    Rule(
        "mixed-types",
        _mixed_types,
        "Convert between them with another QuantizeLinear and DequantizeLinear.",
    ),
    Rule("zero-point", _zero_points, "Quantize symmetrically."),
    Rule("scale", _scales, "Store positive scales, and widen the range of a dead channel."),
    Rule("power-of-two", _powers_of_two, "Round each scale up to a power of two."),
    Rule(
        "granularity",
        _granularity,
        "Use one scale for the tensor, or the channels or blocks that the target takes.",
    ),
    Rule("weight-range", _weight_range, "Leave the lowest integer unused."),
    Rule("bias", _biases, "Store the bias as the target needs it."),
    Rule(
        "shared-grid",
        _shared_grids,
        "Give them one scale and zero point that cover all their ranges.",
    ),
    Rule("fixed-grid", _fixed_grids, "Use that scale and zero point, and not calibrated ones."),
    Rule("saturation", _saturation, "Use 7-bit weights (reduce_range=True) or unsigned ones."),
)


def violations(graph: QdqGraph, target: Target) -> list[Violation]:
    """Return a violation for each distinct problem, with all the nodes that have it."""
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
    """Raise an error if a model that we made breaks a rule. `only` names the one rule to check."""
    if broken := [v for v in violations(QdqGraph(model), target) if only in (None, v.rule)]:
        problems = "; ".join(f"{v.problem} ({listing(v.nodes, 3)})" for v in broken)
        if only:
            advice = "Cut the model before these nodes with `qanalyze split`"
        elif all(violation.rule == "operator-types" for violation in broken):
            advice = "Choose another --scheme, or other settings for these nodes"
        else:
            advice = "Remove any --exclude or other flag that keeps them in float"
        raise ModelError(
            f"the target {target.name} would not accept the model: {problems}. {advice}, or choose "
            "another target."
        )
