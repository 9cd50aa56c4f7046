"""`compress_weights`: replace a model's weights by codebooks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Final

import onnx_ir as ir

from qanalyze.codecs.entropy import range_coder
from qanalyze.commands.common.metric import refuse_unused_metric
from qanalyze.commands.common.ruin import ESTIMATED_BATCHES, tried_without_data
from qanalyze.commands.options import CompressOptions
from qanalyze.context.conversion import check_conversion
from qanalyze.context.model import ModelContext
from qanalyze.context.trial import checked_file
from qanalyze.data.split import thinned
from qanalyze.errors import ModelError, OptionError
from qanalyze.evaluate.latency import timed
from qanalyze.evaluate.recognition import checked_reading, task_fields
from qanalyze.evaluate.references import check_metric
from qanalyze.evaluate.verdict import sized
from qanalyze.graph.names import as_list
from qanalyze.results.compress import CompressResult
from qanalyze.rewrite.opset import opset_of
from qanalyze.rewrite.packed.model import is_packed
from qanalyze.rewrite.prepare import inline_functions
from qanalyze.search.compression.choice import TensorChoice, tensor_row
from qanalyze.search.compression.model import CompressedModel
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.rules import plan_by_rule
from qanalyze.search.compression.weights import (
    EXCLUDED,
    Weight,
    find_weights,
    fragile_notes,
    protect_fragile,
)

_RECORDED = (
    *("bits", "auto", "min_output_qsnr", "force", "no_guard"),
    *("sparse", "threshold", "archive"),
)
_LISTS: Final = ("include", "exclude", "output")


def run(context: ModelContext, options: CompressOptions) -> CompressResult:
    """Choose a codebook for each weight, by a rule or within a budget."""
    request, output = CompressionRequest.of(options), options["output"]
    needs = {"--min-output-qsnr": request.min_output_qsnr, "--max-drop": request.max_drop}
    flag = next((f for f, x in (needs | {"--output": output or None}).items() if x is not None), "")
    if flag and not context.has_data:
        raise OptionError(f"{flag} measures the model's output, so it needs samples. Pass --data.")
    if request.archive:
        range_coder()  # its absence is reported before the work
    max_drop, metric = request.max_drop, options["metric"]
    refuse_unused_metric(options)
    source = _source(context)
    weights = find_weights(source, options["include"], options["exclude"], request.force)
    if not context.has_data:
        weights = protect_fragile(source, weights, request, as_list(options["include"]))
    if output:
        context.outputs(output)  # a wrong name is refused before the work
    reading = checked_reading(context)
    task = reading.main if reading and max_drop is not None else None
    metric_name = task and check_metric(context, task, metric)
    open_weights = [weight for weight in weights if weight.skipped is None]
    if request.has_budget:
        from qanalyze.search.compression.budget import plan_budget

        excluded = frozenset(weight.name for weight in weights if weight.skipped == EXCLUDED)
        request = replace(request, excluded=excluded)
        scored = None if task is None else (task, metric)
        plan = plan_budget(context, source, open_weights, request, as_list(output), scored)
    else:
        plan = plan_by_rule(context, source, open_weights, request, as_list(output))
    compressed, evaluation = plan.compressed, plan.evaluation
    choices = {w.name: TensorChoice(skipped=w.skipped) for w in weights} | dict(plan.choices)
    rows = [tensor_row(w, choices[w.name], compressed.sizes.get(w.name)) for w in weights]
    notes = [*plan.notes, *(evaluation.notes if evaluation else ())]
    verdict, missed = plan.verdict, plan.missed
    samples = plan.samples
    if compressed.coded and not context.runtime.low_memory and context.has_stand_ins:
        some = thinned(context.data, ESTIMATED_BATCHES)
        (evaluation, verdict), samples = (
            compressed.measure(context, as_list(output), some),
            some.samples,
        )
    if compressed.coded and not (request.no_guard or request.force):
        model_with, coarse = partial(compressed.with_tensors, context), request.is_coarse
        verdict, untried = tried_without_data(context, verdict, output, model_with, coarse=coarse)
        notes += untried
    if missed is None and verdict.grade == "broken" and not request.no_guard:
        missed = "the model is broken. Allow it more bits, or leave the widths to the default."
    recorded: dict[str, Any] = {key: options.get(key) for key in _RECORDED}
    recorded |= {key: as_list(options[key]) for key in _LISTS}
    verdict = timed(context, verdict, compressed.model, quick=options["quick"])
    return CompressResult(
        verdict=sized(verdict, context.loaded.size, compressed.size),
        bytes_before=context.loaded.size,
        bytes_after=compressed.size,
        format="qnz" if request.archive else "onnx",
        samples=samples,
        search_samples=plan.search_samples,
        output_qsnr=evaluation.qsnr if evaluation else None,
        missed=missed,
        score=plan.score,
        outputs=evaluation.rows() if evaluation else [],
        tensors=rows,
        curve=plan.curve,
        curve_of=plan.curve_of,
        _model=checked_file(context, compressed.model),
        _archive=compressed.archive,
        **task_fields(
            context,
            [*notes, *_notes(context, compressed, weights)],
            **recorded,
            max_drop=max_drop,
            metric=metric_name,
            min_qsnr=request.floor,
            max_size=plan.max_size,
            table_bits=options["table_bits"] if request.has_budget else request.fit.table_bits,
        ),
    )


def _source(context: ModelContext) -> ir.Model:
    """The user's graph, changed as little as reaching all its weights allows."""
    if is_packed(context.loaded.model):
        raise ModelError(
            f"{context.loaded.name} is already compressed. Pass the original model, or run "
            "`qanalyze decompress` first."
        )
    source = context.loaded.model.clone()
    inline_functions(source)
    context.require_float(source)
    return source


def _notes(
    context: ModelContext, compressed: CompressedModel, weights: Sequence[Weight]
) -> list[str]:
    notes = fragile_notes(weights, compressed.coded)
    if not weights:
        notes.append("There is nothing to compress: the model has no float weights.")
    elif not compressed.coded:
        notes.append("There is nothing to compress: every tensor stays as it is.")
    if compressed.opset != opset_of(compressed.source):
        note = check_conversion(context, compressed.source, compressed.converted)
        notes += [] if compressed.as_archive else [note]
    return notes
