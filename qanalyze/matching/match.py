"""Matching two models: the user's pairs, then structure, then names and values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.execute.observer import PairedGraph
from qanalyze.execute.program import Reference
from qanalyze.graph.traverse import name_of
from qanalyze.matching import stored
from qanalyze.matching.exposing import expose_floats, local_path
from qanalyze.matching.hints import Hints, resolve
from qanalyze.matching.steps import Tensor
from qanalyze.matching.structure import Alignment, Pair
from qanalyze.matching.trace import GraphTrace, Sketch, sketch, trace_graph
from qanalyze.matching.values import pairs_by_values
from qanalyze.matching.view import ViewBuilder
from qanalyze.matching.weights import pair_weight
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.metrics.sentinels import SENTINEL
from qanalyze.quant.adjust import SCALED

_MOST_RERUNS = 32
_RECOVERY_DB = 8.0
_RUINED_DB = 15.0


@dataclass(frozen=True)
class Matching:
    """The outcome of matching."""

    alignment: Alignment
    pairs: list[Pair]
    """The real-valued tensors that nodes of the reference compute and the other model has."""
    refused: frozenset[Tensor]
    """The reference tensors that the user said have no match."""
    rescaled: frozenset[Tensor]
    """The reference tensors that the other model rescales on purpose, for the next weight to
    undo."""


def match_models(
    reference: Reference, ref_trace: GraphTrace, other: ir.Model, batch: Batch, hints: Hints
) -> Matching:
    """Match `other` to `reference`. Both take `batch`, and `ref_trace` is the reference's run."""
    runtime = reference.runtime
    program = Reference(other, runtime)
    other, other_trace = program.model, trace_graph(program, batch)
    del program
    traced_models = (reference.model, ref_trace), (other, other_trace)
    views = [ViewBuilder(model, trace, runtime).read() for model, trace in traced_models]
    alignment = Alignment(*views)
    inputs = {tensor.name: tensor for tensor in views[0].inputs}
    for tensor in views[1].inputs:
        alignment.pin(inputs[tensor.name], tensor, "name")
    given = resolve(hints, *views)
    refused = frozenset(ref for ref, partner in given.items() if partner is None)
    for ref, partner in given.items():
        if partner is not None:
            alignment.pin(ref, partner, "file")
    alignment.advance()

    def pairs() -> list[Pair]:
        real = (pair for pair in alignment.pairs() if pair.ref.is_real and pair.other.is_real)
        return [pair for pair in real if pair.ref.step and pair.ref not in refused]

    # The traced values hold all the error accumulated so far. Feeding the other model from the
    # reference at each matched tensor leaves only the error since then, which shows more matches.
    ref_values = _real_values(views[0].tensors, ref_trace.sketches)
    traced = other_values = _real_values(views[1].tensors, other_trace.sketches)
    for rerun in range(_MOST_RERUNS):
        if not alignment.is_open():
            break
        if rerun:
            other_values = traced | _fed_values(reference, alignment, pairs(), batch)
        found = pairs_by_values(alignment, ref_values, other_values)
        for pair in found:
            if pair.other not in alignment.quantity:
                alignment.pin(pair.ref, pair.other, pair.evidence)
                alignment.advance()
        if rerun and not found:
            break
    rescaled = frozenset(find_rescaled(alignment, pairs(), ref_values, traced))
    kept = [pair for pair in pairs() if pair.ref not in rescaled]
    return Matching(alignment, kept, refused, rescaled)


def _real_values(tensors: Iterable[Tensor], sketches: Mapping[str, Sketch]) -> dict[Tensor, Array]:
    values = {}
    for tensor in tensors:
        final = tensor.final
        found = sketches.get(name_of(final.value))
        if not tensor.is_real or found is None:
            continue
        if not (final.encoded and final.coding):
            values[tensor] = found.values
        elif final.coding.scale is not None and final.coding.scale.size == 1:
            with np.errstate(over="ignore"):
                values[tensor] = final.coding.decode(found.values)
    return values


def _fed_values(
    reference: Reference, alignment: Alignment, pairs: list[Pair], batch: Batch
) -> dict[Tensor, Array]:
    """The other model's unmatched tensors, computed from the reference's matched ones."""
    wanted = [
        tensor.final
        for tensor in alignment.other.tensors
        if tensor.is_real and tensor.size and tensor not in alignment.quantity
    ]
    candidate, exposed = expose_floats(alignment.other, wanted)
    local = local_path(candidate, {f"{name} ": name for name in exposed.values()}, pairs)
    keys = [("local", name) for name in local.outputs.values()]
    seen = sketch(reference, batch, keys, {"local": PairedGraph(local.model, local.borrowed)})
    found = {final.tensor: seen.get(local.outputs[f"{name} "]) for final, name in exposed.items()}
    return {t: s.values for t, s in found.items() if t and s and s.shape == t.shape}


def find_rescaled(
    alignment: Alignment,
    pairs: Sequence[Pair],
    ref: Mapping[Tensor, Array],
    other: Mapping[Tensor, Array],
) -> set[Tensor]:
    """The reference tensors whose counterparts were changed on purpose.

    Our own models say so in their names. In others, the sampled values show it.
    """
    quality = {
        pair.ref: _qsnr(ref[pair.ref], other[pair.other])
        for pair in pairs
        if pair.ref in ref and pair.other in other and pair.ref.shape == pair.other.shape
    }
    found = {pair.ref for pair in pairs if pair.other.name.startswith(pair.ref.name + SCALED)}
    for step in alignment.heads:
        if not step.multiplies or len(step.sources) != 1:
            continue
        result: Tensor | None = step.outputs[0]
        while result is not None and result not in quality:
            result = result.follower.outputs[0] if result.follower else None
        bar = -np.inf if result is None else min(quality[result] - _RECOVERY_DB, _RUINED_DB)
        if not quality.get(step.sources[0], np.inf) < bar:
            continue
        weight = pair_weight(alignment, step, stored.weight_indices(step)[0])
        if weight is None or _qsnr(weight.ref, weight.other) >= bar:
            continue
        pending = list(step.sources)
        while pending:
            tensor = pending.pop()
            is_inner = tensor.follower in alignment.absorbed
            if tensor not in found and (is_inner or quality.get(tensor, np.inf) < bar):
                found.add(tensor)
                pending += tensor.step.sources if tensor.step else []
    return found - {pair.ref for pair in pairs if pair.evidence == "file"}


def _qsnr(ref: Array, other: Array) -> float:
    counted = np.isfinite(ref) & (ref > SENTINEL)
    x, y = ref[counted].astype(np.float64), other[counted].astype(np.float64)
    with np.errstate(all="ignore"):
        return qsnr_of(float(x @ x), float((x - y) @ (x - y)))
