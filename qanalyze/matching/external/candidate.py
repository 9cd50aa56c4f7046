"""The other model, described for `measure_nodes` in terms of the reference."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.errors import ModelError, listing
from qanalyze.graph.operators import is_op, multiplies
from qanalyze.graph.traverse import all_nodes, drop_unused, name_of, values_by_name
from qanalyze.graph.weights import quantized_nodes
from qanalyze.matching.candidate import Candidate, RowSpec, TensorQuantizer
from qanalyze.matching.exposing import expose_floats, local_path
from qanalyze.matching.external.attribution import MatchedQuantizers, QuantizerAttribution
from qanalyze.matching.external.formats import activation_qparams, label_of
from qanalyze.matching.external.pairing import Pairing
from qanalyze.matching.external.recipe import RecipeWriter
from qanalyze.matching.external.rows import MatchedRow, find_rows
from qanalyze.matching.external.unreached import unreached_weights
from qanalyze.matching.external.weights import CODEBOOK, Weights, compare_weights
from qanalyze.matching.steps import Operation
from qanalyze.matching.view import View
from qanalyze.quant.coding import Coding
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.stats import Coverage
from qanalyze.rewrite.fusion import clamp_limits, float_units


@dataclass(frozen=True)
class MatchedCandidate:
    """All that is known of the other model before it is measured."""

    candidate: Candidate
    coverage: Coverage
    recipe: Recipe


def match_candidate(
    context: ModelContext, pairing: Pairing, judged: Sequence[str]
) -> MatchedCandidate:
    """Describe the other model as a `Candidate`. `judged` are the reference's tensors to judge."""
    matching, alignment = pairing.matching, pairing.matching.alignment
    found_rows = find_rows(context.reference, matching)
    rows, fused = found_rows.rows, {s: o for s, o in found_rows.fused.items() if s.multiplies}
    if not rows and not pairing.outputs:
        raise ModelError(
            f"{pairing.loaded.name} has no tensor or output in common with {context.loaded.name}. "
            "Compare a model with the one that it was made from, or give pairs with --match."
        )
    placement = QuantizerAttribution(alignment, rows)
    placed = {row: placement.place(row) for row in rows}
    weights = compare_weights(alignment, rows, fused, matching.rescaled, pairing.codebooks)
    model, exposed = expose_floats(alignment.other, (found.compared for found in placed.values()))
    values = {row.tensor: exposed[found.compared] for row, found in placed.items()}
    quantizers = _Quantizers()
    specs = [_spec(row, found, values, quantizers, weights) for row, found in placed.items()]
    specs = [
        replace(spec, lost_clamp=_lost_clamp(row, found, alignment.absorbed))
        for spec, (row, found) in zip(specs, placed.items(), strict=True)
    ]
    whole, outputs = _whole(pairing, model, values, judged)
    recipe, inexact = RecipeWriter(context, alignment.reference, placed, weights).write()
    candidate = Candidate(
        model=model,
        whole=whole,
        outputs=outputs,
        rows=specs,
        local=partial(local_path, model, pairs=[row.pair for row in rows if row.steps]),
        size=lambda: pairing.loaded.size,
        quantizers=quantizers.found,
        weights=weights.rows,
        skipped=[*found_rows.skipped, *weights.skipped],
        notes=[*_notes(placed), *_fusion_notes(fused)],
        run_whole=_differs_whole(pairing, placed),
        may_saturate=True,
    )
    nodes = [node for unit in float_units(context.reference) for node in unit.nodes]
    matched = {node: row.pair.evidence for row in rows for node in row.unit.nodes}
    coverage = Coverage(
        form=_form(alignment.other, placed, weights),
        recipe_gaps=inexact,
        products=sum(map(multiplies, nodes)),
        products_matched=sum(map(multiplies, matched)),
        nodes=len(nodes),
        nodes_matched=len(matched),
        by=dict(Counter(matched.values())),
        float_weights=unreached_weights(pairing.loaded.model),
    )
    return MatchedCandidate(candidate, coverage, recipe)


def expose_tensors(
    context: ModelContext, pairing: Pairing, names: Collection[str]
) -> tuple[ir.Model, dict[str, str]]:
    """The other model with float values for these reference tensors, as far as it has them."""
    alignment = pairing.matching.alignment
    rows = find_rows(context.reference, pairing.matching).rows
    placement = QuantizerAttribution(alignment, rows)
    wanted = {row.tensor: placement.place(row).compared for row in rows if row.tensor in names}
    model, exposed = expose_floats(alignment.other, wanted.values())
    return model, {name: exposed[operand] for name, operand in wanted.items()}


class _Quantizers:
    """Numbers the quantizers. Nodes that round one tensor in the same way share one."""

    def __init__(self) -> None:
        self.found: list[TensorQuantizer] = []
        self._known: dict[str, list[tuple[Coding, int]]] = {}

    def index(self, tensor: str, coding: Coding) -> int | None:
        known = self._known.setdefault(tensor, [])
        for other, index in known:
            if other.equals(coding):
                return index
        if (qparams := activation_qparams(coding)) is None:
            return None
        known.append((coding, len(self.found)))
        self.found.append(TensorQuantizer(tensor, qparams))
        return known[-1][1]


def _spec(
    row: MatchedRow,
    found: MatchedQuantizers,
    values: Mapping[str, str],
    quantizers: _Quantizers,
    weights: Weights,
) -> RowSpec:
    indices = [quantizers.index(r.ref.name, r.coding) for r in found.roundings if r.ref]
    kept = weights.stored.get(row.unit.name, [])
    activations = [label_of(rounding.coding) for rounding in found.roundings]
    if kept and not activations and row.unit.head.op_type != "Gather":
        activations = [FLOAT.label]
    labels = dict.fromkeys([stored.label for stored in kept[:1]] + activations[:1])
    qparams = activation_qparams(found.output) if found.output else None
    return RowSpec(
        row.unit,
        row.tensor,
        values[row.tensor],
        exact=found.exact,
        format="/".join(labels) or None,
        quantizers=[index for index in dict.fromkeys(indices) if index is not None],
        qparams=None if qparams is None or qparams.format.dynamic else qparams,
        match=row.pair.evidence,
    )


def _lost_clamp(
    row: MatchedRow, found: MatchedQuantizers, absorbed: Collection[Operation]
) -> str | None:
    """The name of the row's Relu or Clip, if it is gone and its quantizer clamps less."""
    if (
        not row.steps
        or (last := row.steps[-1]) not in absorbed
        or not is_op(last.node, "Relu", "Clip")
    ):
        return None
    (low, high), coding = clamp_limits(last.node), found.output or found.compared.coding
    qparams = None if coding is None else activation_qparams(coding)
    if qparams is None or not qparams.format.is_static_int:
        return None
    (least, most), step = qparams.bounds, float(qparams.scale.max())
    return name_of(last.node) if least < low - step or most > high + step else None


def _whole(
    pairing: Pairing, with_floats: ir.Model, values: Mapping[str, str], judged: Sequence[str]
) -> tuple[ir.Model, dict[str, str]]:
    """The model to run in one session, and its value for each judged tensor that it has.

    It exposes no other inner tensor, as that would keep onnxruntime from fusing nodes.
    """
    operands = pairing.matching.alignment.other.operands
    outputs = {
        name: name_of(value)
        for name, value in pairing.outputs.items()
        if not (name in values and value in operands and operands[value].encoded)
    }
    inner = {name: values[name] for name in judged if name in values and name not in outputs}
    if not inner:
        return pairing.nested, outputs
    model = with_floats.clone()
    known = values_by_name(model.graph)
    wanted = [known[name] for name in dict.fromkeys(inner.values())]
    model.graph.outputs.extend([value for value in wanted if not value.is_graph_output()])
    drop_unused(model.graph)
    return model, outputs | inner


def _differs_whole(pairing: Pairing, placed: Mapping[MatchedRow, MatchedQuantizers]) -> bool:
    """Whether a run in segments would not give what the model's user gets."""
    other = pairing.matching.alignment.other
    # onnxruntime computes float16 in float32 until it must hand a value out.
    if any(tensor.dtype == ir.DataType.FLOAT16 for tensor in other.tensors):
        return True
    exposed = {row.tensor: found.compared.value for row, found in placed.items()}
    return any(exposed.get(name, value) is not value for name, value in pairing.outputs.items())


def _notes(placed: Mapping[MatchedRow, MatchedQuantizers]) -> list[str]:
    unjudged = [
        row.unit.name
        for row, found in placed.items()
        if any(r.ref is None or activation_qparams(r.coding) is None for r in found.roundings)
    ]
    note = (
        "Some quantizers act on a tensor that the float model lacks, such as a smoothed one, or "
        "have a scale for each channel. Their error is in the figures, but their clipping is not "
        f"counted: at {listing(unjudged, 2)}."
    )
    return [note] if unjudged else []


def _fusion_notes(fused: Mapping[Operation, Operation]) -> list[str]:
    kinds = " and ".join(sorted({holder.node.op_type for holder in fused.values()}))
    note = (
        f"{len(fused)} layers have no row, as the other model computes them inside {kinds}: "
        f"{listing((step.name for step in fused), 2)}. Their error is in the row that follows."
    )
    return [note] if fused else []


def _form(other: View, placed: Mapping[MatchedRow, MatchedQuantizers], weights: Weights) -> str:
    """The usual name for the way in which the other model is quantized."""
    codings = [rounding.coding for found in placed.values() for rounding in found.roundings]
    labels = [stored.label for kept in weights.stored.values() for stored in kept]
    floats = [label for label in (*labels, *map(label_of, codings)) if label[:2] in ("fp", "bf")]
    operators = {node.op_type for node in all_nodes(other.model.graph)}
    forms = []
    if any(op.startswith(("QLinear", "QGemm")) for op in operators):
        forms.append("QOperator")
    elif "QuantizeLinear" in operators and any(c.scale is not None for c in codings):
        forms.append("QDQ")
    # If a MatMul reads a table's integers directly, dynamic quantization has no scale to compute.
    is_bare = not forms and not operators.isdisjoint(("MatMulInteger", "ConvInteger"))
    if is_bare or any(coding.scale is None for coding in codings):
        forms.append("dynamic")
    if not forms and any(label.startswith("int") for label in labels):
        forms.append("weight-only")
    if CODEBOOK in labels:
        forms.append(CODEBOOK)
    forms += sorted(set(floats))
    # Its quantizers may all be in loops, or in parts that were not matched.
    return " and ".join(forms) or ("quantized" if quantized_nodes(other.model.graph) else "float")
