"""The findings of `stats` and `compare`: ranked by measured harm, with their fixes tried."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qanalyze.commands.common.fix_trials import FixTrials, edited_options
from qanalyze.commands.common.quantizing import Repaired
from qanalyze.commands.common.rerun import StatsAgain, quantize_command
from qanalyze.context.model import ModelContext
from qanalyze.errors import INPUT_ERRORS
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.evaluate.kernels import integer_kernels
from qanalyze.findings.causes import with_findings
from qanalyze.findings.profile import ErrorProfile
from qanalyze.metrics.figures import qsnr_of
from qanalyze.progress import remarking
from qanalyze.results.bench import DECODED_AT_LOAD, NOT_QUANTIZED
from qanalyze.results.findings import NO_EDIT, FixOption
from qanalyze.results.stats import StatsResult

_TRIALS = {"good": 3, "unknown": 3, "degraded": 7, "broken": 7, "large": 1}
_FITTED_TRIALS = 2
"""Each trial on a fitted model runs all the steps again."""
_FAITHFUL = 3.0
"""In dB. The recipe of another tool's model stands in for it if it comes this near."""
_SLOW, _LEAST_WORK, _LEAST_BYTES = 0.9, 4e6, 1e6
"""The time of a model that is smaller in both ways is mostly that of calling it."""


def advised(
    context: ModelContext,
    options: Mapping[str, Any],
    result: StatsResult,
    model: ir.Model,
    repaired: Repaired,
    *,
    may_start_over: bool = True,
) -> StatsResult:
    """`result` with its findings.

    `repaired` is the finished recipe of `model`, or for another tool's model the nearest recipe.
    `may_start_over` is as for `FixTrials`.
    """
    data = context.sources[1]
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    finished = {}
    is_quick = options["quick"] or options["shard"] is not None
    if is_quick or result.verdict is None or not result.verdict.is_measured:
        result = with_findings(result, path)
    else:
        result = with_findings(_with_unfused(context, result, model), path)
        if result.findings:
            may_start_over &= not context.runtime.lean
            trials = FixTrials(context, options, repaired, may_start_over=may_start_over)
            with remarking(lambda: " (trying fixes)"):
                result = _with_trials(context, options, result, path, trials)
            finished = trials.finished
    again = StatsAgain(context, options, finished)
    return replace(
        result,
        findings=[replace(finding, _rerun=again) for finding in result.findings],
        best_fix=result.best_fix and replace(result.best_fix, _rerun=again),
    )


def _with_trials(
    context: ModelContext,
    options: Mapping[str, Any],
    result: StatsResult,
    path: str | None,
    trials: FixTrials,
) -> StatsResult:
    """`result` with its fixes tried, or as it is if its recipe cannot stand in for the model."""
    from qanalyze.findings.trying import FixSearch
    from qanalyze.search.harm import measure_harm

    verdict, recipe = result.verdict, result.recipe
    assert verdict is not None
    assert recipe is not None
    start = FixOption(
        flags=[], qsnr=verdict.qsnr, bytes_after=result.bytes_after, speedup=verdict.speedup
    )
    if result.coverage is not None:
        copy = trials.attempt(NO_EDIT)
        if copy is None or not abs((copy.qsnr or 0) - (verdict.qsnr or 0)) <= _FAITHFUL:
            return result
        start = copy
    if not decision_of(context, options["output"]).tensors:
        return result
    work: dict[str, float] = {}
    with suppress(*INPUT_ERRORS):  # as for a judged tensor that is folded away
        # A fitted weight also holds what it makes up for others, which is no harm of its own.
        unfitted = replace(recipe, weight_scales={}, bias_corrections={})
        harm = measure_harm(trials.fork(options), unfitted if trials.start.is_fitted else recipe)
        rows = [
            replace(
                row,
                harm_qsnr=qsnr_of(1, harm.noises[row.name]),
                harm_estimated=row.name not in harm.measured,
            )
            if row.name in harm.noises
            else row
            for row in result.nodes
        ]
        result, work = replace(result, nodes=rows, weights_share=harm.weights_share), harm.work
    most = _TRIALS["large" if context.runtime.lean else verdict.grade]
    most = min(most, _FITTED_TRIALS) if trials.start.is_fitted else most
    search = FixSearch(ErrorProfile(result, path), start, trials, work, most)
    if (best := search.combined()) is not None and result.coverage is None:
        best = replace(best, command=quantize_command(context, edited_options(options, best._edit)))
    return replace(result, findings=search.findings, best_fix=best)


def _with_unfused(context: ModelContext, result: StatsResult, model: ir.Model) -> StatsResult:
    if result.verdict is None or not (result.verdict.speedup or 1) < _SLOW:
        return result
    with suppress(*INPUT_ERRORS):
        kernels = integer_kernels(model, context.runtime, context.data.subset([0]))
        if kernels.work >= _LEAST_WORK or context.loaded.size >= _LEAST_BYTES:
            harmless = NOT_QUANTIZED, DECODED_AT_LOAD
            wasted = [node for node in kernels.float_nodes if node.reason not in harmless]
            return replace(result, unfused=wasted)
    return result
