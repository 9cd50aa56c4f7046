"""Which layers run in integer kernels, as the runtime's fused graph shows, and if not, why."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qanalyze.data import Dataset
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.timing import can_be_timed, fused_graph
from qanalyze.execute.vendors import VendorSession
from qanalyze.graph.cost import MATRIX_WORK, is_counted, multiply_accumulates, operands
from qanalyze.graph.dependence import constant_nodes
from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.traverse import all_nodes, ancestors, input_at, name_of, values_by_name
from qanalyze.graph.weights import constant
from qanalyze.quant.coding import QdqReader
from qanalyze.results.bench import DECODED_AT_LOAD, FLOAT_ACTIVATIONS, NOT_QUANTIZED, FloatNode
from qanalyze.rewrite.branches import find_branches, inline_branches
from qanalyze.rewrite.prepare import inline_functions

_INTEGER_KERNEL = re.compile(r"^Q|Integer|^DynamicQuantize")
_MARK = re.compile(r"product\d+mark")
_INT8_LEVEL = 4
"""The accuracy level at which MatMulNBits multiplies in 8 bits."""
_decoder = QdqReader().dequantizer


@dataclass(frozen=True)
class KernelReport:
    """How much of a model's matrix work runs in integer kernels, and which nodes do not."""

    integer_share: float | None
    float_nodes: list[FloatNode]
    uncounted: list[str]
    """The nodes whose work is not known, such as those in a Loop."""
    work: float = 0
    """The multiply-accumulates of a sample."""


def integer_kernels(model: ir.Model, runtime: Runtime, data: Dataset) -> KernelReport:
    """Report which of the layers that `data` reaches run in integer kernels."""
    model = model.clone()
    inline_functions(model)
    flat = inline_branches(model, find_branches(model, [data], runtime))
    folded = constant_nodes(all_nodes(flat.graph))
    needed = all_nodes(ancestors(flat.graph.outputs))
    nodes = [node for node in needed if node.op_type in MATRIX_WORK and node not in folded]
    work = _work(flat, [n for n in nodes if n.graph is flat.graph and is_counted(n)], runtime, data)
    marked, marks = _marked(model, nodes)
    total, kernels = sum(work.values()), defaultdict[ir.Node, list[ir.Node]](list)
    if runtime.deployed_on == "onnxruntime":
        for kernel in (
            n for n in all_nodes(fused_graph(marked, runtime)) if n.op_type in MATRIX_WORK
        ):
            for mark in _MARK.findall(kernel.name or ""):
                kernels[marks[mark]].append(kernel)
        floats = [node for node in nodes if not any(map(_is_integer, [node, *kernels[node]]))]
    elif can_be_timed(runtime):
        found = set(_MARK.findall(" ".join(VendorSession(marked, runtime).integer_kernels())))
        floats = [node for mark, node in marks.items() if mark not in found]
    else:
        floats = [n for n in nodes if not (_is_integer(n) or all(map(_decoder, operands(n)[:2])))]
    rows = [
        FloatNode(
            name=name_of(node),
            op=node.op_type,
            share=work[node] / total if total and node in work else None,
            reason=_reason(node, kernels[node], folded),
        )
        for node in sorted(floats, key=lambda node: -work.get(node, 0))
    ]
    share = 1 - sum(work.get(node, 0) for node in floats) / total if total else None
    return KernelReport(
        share, rows, [name_of(node) for node in nodes if node not in work], total / data.samples
    )


def _marked(model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[ir.Model, dict[str, ir.Node]]:
    """Copy the model, and give these nodes unique names that a fused kernel's name will contain."""
    marked, marks = model.clone(), {f"product{at}mark": node for at, node in enumerate(nodes)}
    names = {node.name: mark for mark, node in marks.items()}
    for node in all_nodes(marked.graph):
        node.name = names.get(node.name, node.name)
    return marked, marks


def _is_integer(node: ir.Node) -> bool:
    level = node.attributes.get_int("accuracy_level", 0)
    return bool(_INTEGER_KERNEL.search(node.op_type)) or level == _INT8_LEVEL


def _work(
    model: ir.Model, nodes: Sequence[ir.Node], runtime: Runtime, data: Dataset
) -> dict[ir.Node, int]:
    """The multiply-accumulates of each node, from the shapes that a run gives."""
    probe = model.clone()
    names, values = Names(probe.graph), values_by_name(probe.graph)
    read = (value for node in nodes for value in (*operands(node), node.outputs[0]))
    asked = {name_of(v): names.fresh("shape") for v in read if v.name and constant(v) is None}
    for tensor, name in asked.items():
        shape, label = ir.Value(name=name), names.fresh("Shape")
        probe.graph.append(ir.node("Shape", [values[tensor]], outputs=[shape], name=label))
        probe.graph.outputs.append(shape)
    executor, work = ResumingExecutor.uncut(probe, runtime, once=True), dict.fromkeys(nodes, 0)
    for batch in data:
        made = executor.run(batch.feed)
        shapes = {tensor: tuple(made[name].tolist()) for tensor, name in asked.items()}
        for node in nodes:
            work[node] += multiply_accumulates(node, shapes)
    return work


def _reason(node: ir.Node, kernels: Sequence[ir.Node], folded: Collection[ir.Node]) -> str:
    """The first reason why a layer does not get an integer kernel."""
    if node.op_type in ("MatMulNBits", "MatMulBnb4"):
        return "only its weight is quantized, and it is decoded in every run"
    sides = operands(node)[:2]
    stored = [value.is_initializer() or value.producer() in folded for value in sides]
    types = [found.coding.dtype if found else None for found in map(_decoder, sides)]
    if not any(t for t, is_weight in zip(types, stored, strict=True) if not is_weight):
        weight = next((v for v, is_weight in zip(sides, stored, strict=True) if is_weight), None)
        return FLOAT_ACTIVATIONS if weight is None else _of_weight(weight)
    if not is_op(node, "Conv", "Gemm", "MatMul"):
        return f"onnxruntime has no integer {node.op_type} for quantizers to fuse into"
    if None in types:
        return f"its {'weight' if stored[types.index(None)] else 'other input'} is not quantized"
    if other := [kind.name.lower() for kind in types if kind and kind.bitwidth != 8]:
        return f"integer kernels take 8 bits, and it reads {other[0]}"
    return _why_unfused(node, kernels)


def _of_weight(weight: ir.Value) -> str:
    """The reason for a layer whose activation is float, from how its weight is stored."""
    makers = ancestors([weight])
    if any(node.op_type == "DequantizeLinear" for node in makers):
        return "only its weight is quantized, and it is decoded in every run"
    casts = (constant(node.inputs[0]) for node in makers if is_op(node, "Cast"))
    if any(array is not None and array.itemsize < 4 and array.size > 1 for array in casts):
        return DECODED_AT_LOAD
    return NOT_QUANTIZED


def _why_unfused(node: ir.Node, kernels: Sequence[ir.Node]) -> str:
    """The reason for a layer that stays in float though both its operands have 8 bits."""
    decoders = [_decoder(value) for value in operands(node)]
    users = node.outputs[0].consumers()
    ends = [user for user in users if user.op_type == "QuantizeLinear"]
    if any(decoder and decoder.coding.block for decoder in decoders):
        return "integer kernels take no scales by block"
    if is_op(node, "MatMul") and any("Gemm" in kernel.op_type for kernel in kernels):
        return "it was fused with the Add after it into a float Gemm. A Sum there prevents that"
    first = decoders[0]
    source = first.node.inputs[0] if first else None
    readers = [u for d in (source.consumers() if source else ()) for u in d.outputs[0].consumers()]
    if first and first.coding.dtype == ir.DataType.INT8 and readers[1:]:
        return "its input is signed and has several readers. On x86 that needs uint8"
    if is_op(node, "Conv") and any(is_op(user, "Relu", "Clip") for user in users):
        return "the activation after it is not absorbed by a quantizer that clamps at zero"
    if is_op(node, "Conv") and (not ends or users[1:] or node.outputs[0].is_graph_output()):
        return "its output is not quantized, as QLinearConv needs"
    bias = input_at(node, operator(node).bias)
    if is_op(node, "Gemm") and bias is not None and _decoder(bias) is None:
        return "its bias is float, and QGemm needs int32"
    return "its quantizers do not form a pattern that the runtime fuses"
