"""`compare` on two quantized models of one float model: where do they part?

The second model is treated as a device that runs the first. So each node of the first also runs
alone on the second's tensors, which shows where a difference begins.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import numpy as np

from qanalyze.commands.declare import flag_of
from qanalyze.context.model import ModelContext
from qanalyze.data.dumps.dump import Dump, DumpReader, TensorFile
from qanalyze.errors import ModelError, OptionError
from qanalyze.evaluate.nodes.own_error import OwnErrors, Side
from qanalyze.execute.program import Reference
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.graph.operators import is_op
from qanalyze.matching import stored
from qanalyze.matching.device.graph import DeviceGraph, Saved, fused_into, step_of
from qanalyze.matching.exposing import expose_floats
from qanalyze.matching.external.pairing import Pairing
from qanalyze.matching.hints import Hints
from qanalyze.matching.match import Matching, match_models
from qanalyze.matching.steps import Tensor
from qanalyze.matching.trace import trace_graph
from qanalyze.matching.view import View
from qanalyze.matching.weights import pair_weight
from qanalyze.metrics.sums import compare_arrays
from qanalyze.progress import track
from qanalyze.quant.adjust import SCALED
from qanalyze.results.base import Skipped
from qanalyze.results.diff import DiffResult, DiffRow, first_wrong, passes_gate

T = TypeVar("T")
_FOLDED = ("BatchNormalization", "Relu", "Clip")
_SAME_WEIGHT_DB = 80.0
"""Above this, two weights differ only by the rounding of float32."""
_NEED_FLOAT = (
    *("output", "task", "labels", "classes", "decode", "limit", "no_local"),
    *("quant_compare", "acc_bits", "show_samples", "shard"),
)


def compare_quantized(
    context: ModelContext, pairing: Pairing, hints: Hints, options: Mapping[str, Any]
) -> DiffResult:
    """A row for each tensor that the context's model and the paired one have in common."""
    for key in (key for key in _NEED_FLOAT if options[key] not in (None, False)):
        raise OptionError(
            f"{flag_of(key)} needs a float model to measure against, but both models are "
            "quantized. Leave it out, or compare each with the float model."
        )
    counterparts = _Counterparts.of(context, pairing, hints)
    (first, second), found = counterparts.views, counterparts.tensors()
    graph = DeviceGraph(context.reference, first)
    pairs = {tensor: found[tensor] for tensor in graph.tensors if tensor in found}
    if not any(tensor.step for tensor in pairs):
        raise ModelError(
            f"{pairing.loaded.name} has no tensor in common with {context.loaded.name}. Compare "
            "two models that were made from one, or give pairs with --match."
        )
    model, exposed = expose_floats(second, (other.final for other in pairs.values()))
    executor = ResumingExecutor.uncut(model, context.runtime, exposed.values())
    keys = {tensor: Saved(graph.label(tensor), tensor.final) for tensor in pairs}
    errors = OwnErrors(graph, keys)
    for batch in track(context.data, "Running each node"):
        values = executor.run(batch.feed)
        run = {
            keys[tensor].name: [TensorFile.of(values[exposed[other.final]], step_of(other.final))]
            for tensor, other in pairs.items()
        }
        feed = context.reference.constants | batch.feed
        inputs = {tensor: feed[tensor.name] for tensor in graph.view.inputs}
        errors.add(inputs, {}, Side(DumpReader(Dump(run)), keys), None)
    weights = counterparts.weight_qsnr(pairs)
    rows = [_explained(row, weights) for row in errors.rows().values()]
    covered = {name for row in rows for name in (row.node, *row.fused)}
    lone = [s.name for s in graph.view.steps if s.name not in covered and s.outputs[0].is_real]
    names = {"a": context.loaded.name, "b": pairing.loaded.name, "other": pairing.loaded.name}
    return DiffResult(
        tensors=rows,
        first_wrong=first_wrong(rows),
        samples=context.data.samples,
        skipped=[Skipped(name=name, reason="no match in B") for name in lone],
        target_met=passes_gate([replace(row, wrong=None) for row in rows], options["fail_below"]),
        **context.result_fields(
            (), pairing.loaded.files, **names, match=hints or None, fail_below=options["fail_below"]
        ),
    )


def _explained(row: DiffRow, weights: Mapping[str, float | None]) -> DiffRow:
    """Add to a row what differs at its nodes. If they have several weights, the worst counts."""
    figures = (weights.get(name) for name in (row.node or "", *row.fused))
    weight = min((figure for figure in figures if figure is not None), default=None)
    causes: list[Literal["weight", "scale", "values"]] = []
    if weight is not None and weight < _SAME_WEIGHT_DB:
        causes.append("weight")
    if not math.isclose(row.scale_a or 0, row.scale_b or 0, rel_tol=1e-4):
        causes.append("scale")
    if row.wrong:
        causes.append("values")
    return replace(row, weight_qsnr=weight, differs_in=causes, wrong=bool(causes))


@dataclass(frozen=True)
class _Counterparts:
    """Two matched models. Either of them may have been the reference in the matching."""

    matching: Matching
    is_reversed: bool

    @classmethod
    def of(cls, context: ModelContext, pairing: Pairing, hints: Hints) -> Self:
        """Put the less folded model first, as matching allows for folding only in the second."""
        alignment = pairing.matching.alignment
        first, second = (
            sum(is_op(step.plain, *_FOLDED) for step in view.steps)
            for view in (alignment.reference, alignment.other)
        )
        if second <= first or None in hints.values():
            return cls(pairing.matching, is_reversed=False)
        program, batch = Reference(alignment.other.model, context.runtime), next(iter(context.data))
        inputs = {tensor.name for tensor in alignment.reference.inputs}
        back: Hints = {to: name for name, to in hints.items() if to and name not in inputs}
        matching = match_models(program, trace_graph(program, batch), context.flat, batch, back)
        return cls(matching, is_reversed=True)

    def in_order(self, reference: T, other: T) -> tuple[T, T]:
        """Sort two items of the matching so that the first model's comes first."""
        return (other, reference) if self.is_reversed else (reference, other)

    @property
    def views(self) -> tuple[View, View]:
        return self.in_order(self.matching.alignment.reference, self.matching.alignment.other)

    def tensors(self) -> dict[Tensor, Tensor]:
        """The second model's tensor for each of the first's, where both store one."""
        first, second = self.views
        inputs = {tensor.name: tensor for tensor in second.inputs}
        found = {t: inputs[t.name] for t in first.inputs if t.is_real and t.name in inputs}
        for pair in self.matching.pairs:
            ours, theirs = self.in_order(fused_into(pair.ref), fused_into(pair.other))
            if ours.shape == theirs.shape and not _are_rescaled([ours], [theirs]):
                found[ours] = theirs
        return found

    def weight_qsnr(self, paired: Collection[Tensor]) -> dict[str, float | None]:
        """For each node of the first model, the second's weight against its own.

        A weight whose input is not `paired` is left out, as it may undo a rescaling of that input.
        """
        found, alignment = {}, self.matching.alignment
        for step, other in alignment.heads.items():
            ours, theirs = self.in_order(step, other)
            is_smoothed = any(source in alignment.smoothed for source in other.sources)
            is_comparable = all(source in paired or not source.is_real for source in ours.sources)
            if not (is_comparable or is_smoothed) or _are_rescaled(ours.outputs, theirs.outputs):
                continue
            for index in stored.weight_indices(step)[:1]:
                if (pair := pair_weight(alignment, step, index)) is not None:
                    x, y = map(np.ascontiguousarray, self.in_order(pair.ref, pair.other))
                    found[ours.name] = compare_arrays(x, y).qsnr
        return found


def _are_rescaled(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether `quantize` has rescaled channels among these, and not alike in both models."""
    first, second = (
        [(t.name, step_of(fused_into(t).final)) for t in tensors if SCALED in t.name]
        for tensors in (ours, theirs)
    )
    return first != second
