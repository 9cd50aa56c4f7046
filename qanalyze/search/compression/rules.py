"""Giving each weight the codebook that a rule asks for."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qanalyze.codecs.elbow import auto_fit
from qanalyze.codecs.fitting import Fitter
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import thinned
from qanalyze.data.synthetic import TRIAL_BATCHES
from qanalyze.errors import DataError, ModelError, listing
from qanalyze.evaluate.objectives import search_evaluator
from qanalyze.graph.external import release
from qanalyze.graph.weights import is_large
from qanalyze.progress import track
from qanalyze.results.verdict import GOOD_DB
from qanalyze.rewrite.packed.model import decoder_bytes
from qanalyze.search.compression.channels import keeps_small_values, with_channel_scales
from qanalyze.search.compression.choice import NO_SHRINK, TensorChoice, file_bytes
from qanalyze.search.compression.guard import Guard
from qanalyze.search.compression.model import CompressedModel, CompressionPlan
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.weight_noise import WeightEvaluator
from qanalyze.search.compression.weights import UNEVEN, Weight
from qanalyze.search.compression.workers import side_by_side

_AIMS = (23.0, math.inf), (28.0, math.inf), (34.0, math.inf)
"""The guard's aims, as the dB at the output and the factor by which the coded bytes may grow. The
next aim is taken for as long as the model falls short."""
_GENERATED_AIMS = (17.0, 1.3), (12.0, math.inf)
"""The aims without data. A good model may score low on generated inputs, so those may add only few
bytes, unless the model would otherwise be refused as ruined."""
_GUARD_BATCHES = 16
_MOST_OVERHEAD = 4096  # bytes of one tensor's decoder
_FIT_BYTES = 6  # of scratch memory for each element: the sorted copy, the indices and the flags


def plan_by_rule(
    context: ModelContext,
    source: ir.Model,
    weights: Sequence[Weight],
    request: CompressionRequest,
    output: Sequence[str],
) -> CompressionPlan:
    """Fit each weight by `bits`, `min_qsnr` or `auto`, and measure the model if there is data."""

    def choose(weight: Weight) -> TensorChoice:
        choice = _choose(weight, request)
        release(weight.array)
        return choice

    fitted = side_by_side(
        choose, weights, context.runtime.workers, lambda w: _FIT_BYTES * w.array.size
    )
    chosen = list(track(fitted, "Fitting codebooks", len(weights)))
    choices = {weight.name: choice for weight, choice in zip(weights, chosen, strict=True)}
    plan = _plan(context, source, choices, request)
    if context.has_data:
        plan = _measured(context, plan, output, context.data)
    if request.is_guarded and plan.compressed.coded and _falls_short(plan):
        try:
            plan = _guarded(context, plan, weights, request, output)
        except (DataError, ModelError) as error:
            plan = replace(plan, notes=[f"The output could not be guarded: {error}"])
    return plan


def _falls_short(plan: CompressionPlan) -> bool:
    """Whether the verdict or the outputs' QSNR is not good.

    A Sigmoid's output may be used as it is.
    """
    qsnr = plan.evaluation.qsnr if plan.evaluation else None
    return not plan.verdict.looks_good or (qsnr is not None and qsnr < GOOD_DB)


def _plan(
    context: ModelContext,
    source: ir.Model,
    choices: dict[str, TensorChoice],
    request: CompressionRequest,
) -> CompressionPlan:
    coded = {name: choice.fit.coded for name, choice in choices.items() if choice.fit}
    compressed = CompressedModel(source, coded, request.archive)
    if coded and not request.force and compressed.size >= context.loaded.size:
        # The look-up tables that all decoders share can outweigh what tiny tensors save.
        untouched = CompressedModel(source, {}, request.archive)
        if untouched.size <= compressed.size:
            dropped = {n: replace(choices[n], fit=None, skipped=NO_SHRINK) for n in coded}
            return CompressionPlan(choices | dropped, untouched)
    return CompressionPlan(choices, compressed)


def _measured(
    context: ModelContext, plan: CompressionPlan, output: Sequence[str], data: Dataset
) -> CompressionPlan:
    evaluation, verdict = plan.compressed.measure(context, output, data)
    return replace(plan, evaluation=evaluation, verdict=verdict, samples=data.samples)


def _guarded(
    context: ModelContext,
    plan: CompressionPlan,
    weights: Sequence[Weight],
    request: CompressionRequest,
    output: Sequence[str],
) -> CompressionPlan:
    source, data = plan.compressed.source, context.data
    if not context.has_data and is_large(source):
        return replace(plan, notes=["So large a model's output is guarded only with --data."])
    # Nothing is fitted to samples, so the guard needs only the validation part. The rest judges.
    parts = context.holdout.for_fitting(data, data.samples) if context.has_data else None
    held_out, seen = parts or (None, data)
    seen = thinned(seen, _GUARD_BATCHES if context.has_data else TRIAL_BATCHES)
    names = [weight.name for weight in weights]
    evaluator = WeightEvaluator(search_evaluator(context), source, names, seen)

    def refit(weight: Weight, floor: float) -> TensorChoice:
        return _choose(weight, replace(request, min_qsnr=floor, auto=False))

    guard = Guard(evaluator, weights, plan.choices, refit)

    def raised_plan() -> CompressionPlan:
        inputs = "the data" if context.has_data else "generated inputs"
        raised = listing([name for name in names if name in guard.raised], 2)
        note = f"On {inputs}, the output needed more bits in {raised}. --no-guard adds none."
        made = replace(_plan(context, source, dict(guard.choices), request), notes=[note])
        if not context.has_data:
            return made
        made = _measured(context, made, output, held_out or data)
        verdict = replace(made.verdict, unseen=made.verdict.unseen and held_out is not None)
        return replace(made, verdict=verdict, search_samples=seen.samples if held_out else 0)

    for aim, growth in _AIMS if context.has_data else _GENERATED_AIMS:
        before = dict(guard.choices)
        guard.reach(aim, growth)
        if any(before[name] is not choice for name, choice in guard.choices.items()):
            plan = raised_plan()
        if not _falls_short(plan):
            break
    return plan


def _choose(weight: Weight, request: CompressionRequest) -> TensorChoice:
    overhead = None if request.archive else decoder_bytes
    fitter = Fitter(weight.array, request.fit, overhead)
    floor, search = request.floor, None
    if request.bits is not None:
        fit = fitter.at_bits(request.bits)
    else:
        assert floor is not None
        fit, search = auto_fit(fitter, floor) if request.auto else (fitter.at_qsnr(floor), None)
        del fitter
        if request.is_guarded and not request.auto:
            fit = with_channel_scales(weight, fit, floor, request.fit, overhead)
    if request.force:
        return TensorChoice(fit)
    if floor is not None and fit.qsnr < floor:
        reason = f"reaches {fit.qsnr:.1f} dB at {request.bits or 8} bits, not {floor:g} dB"
        return TensorChoice(skipped=reason, search=search)
    if weight.is_uneven and floor is not None and not keeps_small_values(weight, fit, floor):
        return TensorChoice(skipped=UNEVEN)
    coded, nbytes = fit.coded, weight.array.nbytes
    if coded.nbytes + _MOST_OVERHEAD >= nbytes and file_bytes(coded, request.archive) >= nbytes:
        return TensorChoice(skipped=NO_SHRINK, search=search)
    method = ("k-means", "channel scales") if coded.scales else ()
    return TensorChoice(fit, search=search, method=method)
