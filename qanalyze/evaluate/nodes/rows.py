"""The rows of a result before anything has run: their names, steps and neighbours."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from qanalyze.execute.program import Reference
from qanalyze.graph.traverse import all_nodes, name_of, reads, writes
from qanalyze.matching.candidate import RowSpec, TensorQuantizer
from qanalyze.results.base import Skipped
from qanalyze.results.stats import NodeRow, QuantizerRow
from qanalyze.rewrite.fusion import float_units


def step_numbers(reference: Reference) -> dict[str, int]:
    """The step of each node that belongs to one. Those inside a node have its step."""
    steps = {node: step for step, unit in enumerate(float_units(reference)) for node in unit.nodes}
    found, step = dict[str, int](), 0
    for top in reference.nodes:
        step = steps.get(top, step)
        found |= dict.fromkeys(map(name_of, list(all_nodes([top]))[top not in steps :]), step)
    return found


def without_rows(reference: Reference) -> list[Skipped]:
    """The nodes that have no step."""
    stepped, varying = step_numbers(reference), set(reference.nodes)

    def reason(node: ir.Node) -> str:
        kinds = [reference.types.get(name_of(value), "") for value in writes(node)]
        narrow = [kind for kind in kinds if kind.startswith(("tensor(bfloat", "tensor(float"))]
        other = f"onnxruntime cannot hand out a {narrow[0]}" if narrow else "no float output"
        return other if node in varying else "a constant"

    return [
        Skipped(name=name_of(node), reason=reason(node))
        for node in reference.model.graph
        if name_of(node) not in stepped
    ]


def node_rows(
    reference: Reference,
    specs: Sequence[RowSpec],
    quantizers: Sequence[TensorQuantizer],
    local: bool,
) -> list[NodeRow]:
    """The rows, without figures."""
    step_of, feeders = step_numbers(reference), _feeders(reference, specs)
    rows = []
    for spec in specs:
        all_qparams = [spec.qparams, *(quantizers[index].qparams for index in spec.quantizers)]
        sources = (name for value in reads(spec.unit.head) for name in feeders.get(value, ()))
        rows.append(
            NodeRow(
                step=step_of[spec.unit.name],
                name=spec.unit.name,
                op=spec.unit.head.op_type,
                tensor=spec.tensor,
                fused=[name_of(node) for node in spec.unit.nodes[1:]],
                inputs=list(dict.fromkeys(sources)),
                format=spec.format,
                q_format=next(
                    (qparams.q_format for qparams in all_qparams if qparams is not None), None
                ),
                quantizers=list(spec.quantizers),
                match=spec.match,
                lost_clamp=spec.lost_clamp,
                local_qsnr=math.inf if local and spec.exact else None,
            )
        )
    return rows


def _feeders(reference: Reference, specs: Sequence[RowSpec]) -> dict[ir.Value, list[str]]:
    """For each float value, its own row, or else the nearest rows that it was computed from."""
    row_of = {spec.tensor: [spec.unit.name] for spec in specs}
    found: dict[ir.Value, list[str]] = {}
    for node in reference.bodies.unfolded(reference.nodes):
        sources = list(dict.fromkeys(n for value in reads(node) for n in found.get(value, ())))
        for value in writes(node):
            if reference.is_float(name_of(value)):
                found[value] = row_of.get(name_of(value), sources)
    return found


def quantizer_rows(
    specs: Sequence[RowSpec], quantizers: Sequence[TensorQuantizer]
) -> list[QuantizerRow]:
    """The quantizers' rows, without figures."""
    users: list[dict[str, None]] = [{} for _ in quantizers]
    for spec in specs:
        for index in spec.quantizers:
            users[index][spec.unit.name] = None
    rows = []
    for quantizer, nodes in zip(quantizers, users, strict=True):
        qparams, format = quantizer.qparams, quantizer.qparams.format
        low, high = (None, None) if format.dynamic else qparams.bounds
        rows.append(
            QuantizerRow(
                tensor=quantizer.tensor,
                nodes=list(nodes),
                format=format.label,
                scale=float(qparams.scale) if format.needs_range else None,
                zero_point=int(qparams.zero_point) if format.is_static_int else None,
                low=low,
                high=high,
                q_format=qparams.q_format,
            )
        )
    return rows


def units_up_to(reference: Reference, limit: int | None) -> set[str] | None:
    """The names of the units up to step `limit`. None if that leaves none out."""
    units = float_units(reference)
    if limit is None or limit >= len(units) - 1:
        return None
    return {name for name, step in step_numbers(reference).items() if step <= limit}
