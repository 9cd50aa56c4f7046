"""The findings of `stats` and `compare`: ranked by measured harm, with their fixes tried."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qanalyze.commands.common.fix_trials import FixTrials
from qanalyze.commands.common.next_steps import NextSteps, ranking_for, with_commands
from qanalyze.commands.common.quantizing import Repaired
from qanalyze.commands.common.rerun import StatsAgain
from qanalyze.commands.common.shortfalls import is_slower_than_float
from qanalyze.context.model import ModelContext
from qanalyze.errors import INPUT_ERRORS
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.evaluate.kernels import integer_kernels
from qanalyze.findings.causes import with_findings
from qanalyze.findings.profile import ErrorProfile
from qanalyze.metrics.figures import qsnr_of
from qanalyze.progress import remarking
from qanalyze.recipes.targets import CPU
from qanalyze.results.bench import DECODED_AT_LOAD, FLOAT_ACTIVATIONS, NOT_QUANTIZED
from qanalyze.results.findings import NO_EDIT, FixOption
from qanalyze.results.stats import StatsResult

_TRIALS = {"good": 3, "unknown": 3, "degraded": 4, "broken": 4, "large": 1}
"""How many fixes for nodes are tried, by the grade. The whole alternatives come on top."""
_FITTED_TRIALS = 2
"""Each trial on a fitted model runs all the steps again."""
_FAITHFUL = 3.0
"""In dB. The recipe of another tool's model stands in for it if it comes this near."""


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
    if context.recipe is not None and context.recipe.target != CPU.name:
        # An alternative leaves the recipe out, but must keep its target.
        target, file = context.recipe.target, options.get("recipe")
        if not isinstance(target, str) and isinstance(file, str | os.PathLike):
            target = os.fspath(file)  # a command can name the user's own record only by a file
        options = {**options, "target": options.get("target") or target}
    finished = {}
    is_quick = options["quick"] or options["shard"] is not None
    if is_quick or result.verdict is None or not result.verdict.is_measured:
        result = with_findings(result, path)
    else:
        result = with_findings(_with_unfused(context, result, model), path)
        is_cheap = may_start_over and not context.runtime.low_memory
        trials = FixTrials(context, options, repaired, may_start_over=is_cheap)
        with remarking(lambda: " (trying fixes)"):
            result, together = _with_trials(context, options, result, path, trials)
            steps = NextSteps(context, options, result, trials, may_start_over=may_start_over)
            result = steps.added_to_result(together)
        finished = trials.finished
    again = StatsAgain(context, options, finished)
    return replace(
        result,
        findings=[
            replace(with_commands(context, options, finding), _rerun=again)
            for finding in result.findings
        ],
        best_fix=result.best_fix and replace(result.best_fix, _rerun=again),
        alternatives=[replace(each, _rerun=again) for each in result.alternatives],
    )


def _with_trials(
    context: ModelContext,
    options: Mapping[str, Any],
    result: StatsResult,
    path: str | None,
    trials: FixTrials,
) -> tuple[StatsResult, FixOption | None]:
    """`result` with the fixes of its findings tried, and the best of those together.

    Nothing is tried if the recipe of another tool's model is too far from that model.
    """
    from qanalyze.findings.trying import FixSearch
    from qanalyze.search.harm import measure_harm

    verdict, recipe, ranking = result.verdict, result.recipe, ranking_for(result)
    assert verdict is not None
    assert recipe is not None
    if not result.findings:
        return result, None
    if result.coverage is not None:
        copy = trials.attempt(NO_EDIT)
        if copy is None or not abs((copy.qsnr or 0) - (verdict.qsnr or 0)) <= _FAITHFUL:
            return result, None
        ranking = replace(ranking, start=copy)
    if not decision_of(context, options["output"]).tensors:
        return result, None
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
    most = _TRIALS["large" if context.runtime.low_memory else verdict.grade]
    most = min(most, _FITTED_TRIALS) if trials.start.is_fitted else most
    search = FixSearch(ErrorProfile(result, path), ranking, trials, work, most)
    return replace(result, findings=search.findings), search.combined()


def _with_unfused(context: ModelContext, result: StatsResult, model: ir.Model) -> StatsResult:
    if result.verdict is None or not is_slower_than_float(context, result.verdict, model):
        return result
    with suppress(*INPUT_ERRORS):
        kernels = integer_kernels(model, context.runtime, context.data.subset([0]))
        harmless = NOT_QUANTIZED, DECODED_AT_LOAD, FLOAT_ACTIVATIONS
        wasted = [node for node in kernels.float_nodes if node.reason not in harmless]
        return replace(result, unfused=wasted)
    return result
