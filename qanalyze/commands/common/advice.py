"""The findings of `stats` and `compare`: ranked by measured harm, with their fixes tried."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from qanalyze.calibration.calibration import Calibration
from qanalyze.calibration.ranges import TensorHistogram
from qanalyze.commands.common.recipe import simulate
from qanalyze.commands.common.rerun import StatsAgain, quantize_command, with_flags
from qanalyze.context.model import ModelContext
from qanalyze.data.split import thinned
from qanalyze.errors import QAnalyzeError
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.evaluate.grading import conclude
from qanalyze.evaluate.kernels import integer_kernels
from qanalyze.evaluate.latency import Stopwatch
from qanalyze.evaluate.verdict import Judge
from qanalyze.findings.causes import with_findings
from qanalyze.findings.fixes import FOR_NODES
from qanalyze.findings.profile import ErrorProfile
from qanalyze.graph.save import saved_size
from qanalyze.metrics.figures import qsnr_of
from qanalyze.metrics.moments import coarse_bins
from qanalyze.progress import remarking
from qanalyze.results.bench import DECODED_AT_LOAD, NOT_QUANTIZED
from qanalyze.results.findings import FixOption
from qanalyze.results.ranges import HistogramBins
from qanalyze.results.stats import StatsResult

_TRIALS = {"good": 3, "unknown": 3, "degraded": 7, "broken": 7, "large": 1}
_FAITHFUL = 3.0
"""In dB. The recipe of another tool's model stands in for it if it comes this near."""
_SLOW, _LEAST_WORK, _LEAST_BYTES = 0.9, 4e6, 1e6
"""The time of a model that is smaller in both ways is mostly that of calling it."""
_BINS, _HISTOGRAM_BATCHES = 48, 2


def advised(
    context: ModelContext, options: Mapping[str, Any], result: StatsResult, model: ir.Model
) -> StatsResult:
    """`result` with its findings. `stats` gives its `model` again under `options`, or nearly so."""
    data = context.sources[1]
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    if is_quick(options) or result.verdict is None or not result.verdict.is_measured:
        result = with_findings(result, path)
    else:
        result = replace(result, histograms=_histograms(context, result))
        result = with_findings(_with_unfused(context, result, model), path)
        if result.findings:
            with remarking(lambda: " (trying fixes)"):
                result = _Advisor(context, options, result, path).tried() or result
    again = StatsAgain(context, options)
    return replace(
        result,
        findings=[replace(finding, _rerun=again) for finding in result.findings],
        best_fix=result.best_fix and replace(result.best_fix, _rerun=again),
    )


def is_quick(options: Mapping[str, Any]) -> bool:
    """Whether no fix is tried."""
    return bool(options["quick"]) or options["shard"] is not None


class _Advisor:
    def __init__(
        self,
        context: ModelContext,
        options: Mapping[str, Any],
        result: StatsResult,
        path: str | None,
    ) -> None:
        self._context, self._options, self._result, self._path = context, options, result, path

    def tried(self) -> StatsResult | None:
        """None if the model cannot be simulated."""
        from qanalyze.findings.trying import FixSearch
        from qanalyze.search.harm import measure_harm

        context, result, verdict = self._context, self._result, self._result.verdict
        assert verdict is not None
        start: FixOption | None = FixOption(
            flags=[], qsnr=verdict.qsnr, bytes_after=result.bytes_after, speedup=verdict.speedup
        )
        if result.coverage is not None:
            start = self._attempt([])
            if not start or not abs((start.qsnr or 0) - (verdict.qsnr or 0)) <= _FAITHFUL:
                return None
        tensors = decision_of(context, self._options["output"]).tensors
        if start is None or result.recipe is None or not tensors:
            return None
        work: dict[str, float] = {}
        with suppress(QAnalyzeError):  # as for a judged tensor that is folded away
            harm = measure_harm(self._fork(self._options), result.recipe)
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
        search = FixSearch(ErrorProfile(result, self._path), start, self._attempt, work, most)
        if (best := search.combined()) is not None and result.coverage is None:
            command = quantize_command(context, with_flags(self._options, best.flags))
            best = replace(best, command=command)
        return replace(result, findings=search.findings, best_fix=best)

    def _fork(self, options: Mapping[str, Any]) -> ModelContext:
        return ModelContext(*self._context.sources, options, self._context.cache.fork())

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._context)

    def _attempt(self, flags: Sequence[str]) -> FixOption | None:
        if self._context.runtime.lean and not set(flags[::2]) <= FOR_NODES.keys():
            return None  # it would be calibrated and rounded anew
        options = with_flags(self._options, flags)
        with suppress(QAnalyzeError):
            context = self._fork(options)
            simulation, decision = (
                simulate(context, options)[1],
                decision_of(context, options["output"]),
            )
            model = simulation.with_float_names([tensor.name for tensor in decision.tensors])
            judge = Judge(context, model, None, simulation.recipe)
            sums = judge.run(context.data, only_unseen=True)[1]
            qsnr, speedup = conclude(judge.known, sums).qsnr, None
            if qsnr is not None:
                speedup = self._stopwatch.speedup(simulation.model, tried=True)
            return FixOption(
                flags=list(flags),
                qsnr=qsnr,
                bytes_after=saved_size(simulation.model),
                speedup=speedup,
            )
        return None


def _with_unfused(context: ModelContext, result: StatsResult, model: ir.Model) -> StatsResult:
    if result.verdict is None or not (result.verdict.speedup or 1) < _SLOW:
        return result
    with suppress(QAnalyzeError):
        kernels = integer_kernels(model, context.runtime, context.data.subset([0]))
        if kernels.work >= _LEAST_WORK or context.loaded.size >= _LEAST_BYTES:
            harmless = NOT_QUANTIZED, DECODED_AT_LOAD
            wasted = [node for node in kernels.float_nodes if node.reason not in harmless]
            return replace(result, unfused=wasted)
    return result


def _histograms(context: ModelContext, result: StatsResult) -> dict[str, HistogramBins]:
    rows = (row.tensor for row in result.nodes if row.format and not row.sentinels)
    names = dict.fromkeys([*(q.tensor for q in result.quantizers if not q.sentinels), *rows])
    some = Calibration(
        context.reference, thinned(context.data, _HISTOGRAM_BATCHES), context.padding
    )
    found = {}
    for statistic, histogram in some.gather(
        map(TensorHistogram, names), "Taking histograms"
    ).items():
        if histogram.total > histogram.zeros:
            start, width, counts = coarse_bins(histogram, _BINS)
            found[statistic.tensor] = HistogramBins(
                start=start, width=width, counts=counts, zeros=histogram.zeros
            )
    return found
