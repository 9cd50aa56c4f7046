"""Turning the running sums into figures, both for a whole run and for merged shards."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qanalyze.evaluate.evaluation import Evaluation, OutputSums
from qanalyze.evaluate.exhibits.worst import WorstSamples
from qanalyze.evaluate.grading import conclude
from qanalyze.evaluate.verdict_sums import VerdictSums
from qanalyze.metrics.accumulators import AccumulatorSums
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.merging import Mergeable
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.losses import Losses
from qanalyze.results.figures import WeightRow
from qanalyze.results.stats import NodeRow, QuantizerRow, StatsResult
from qanalyze.results.verdict import passes


@dataclass(eq=False)
class Totals(Mergeable):
    """The running sums of one measurement, each list in the order of the result's rows."""

    samples: int
    outputs: list[OutputSums]
    nodes: list[ErrorSums]
    local: list[ErrorSums | None]
    """None where the local error was not measured."""
    quantizers: list[Losses]
    accumulators: list[AccumulatorSums | None] = field(default_factory=list)
    """Empty without `--acc-bits`. An entry is None for a node that is not a MatMul, Gemm or
    Conv."""
    verdict: VerdictSums | None = None
    saturation: list[RunningMean | None] = field(default_factory=list)
    worst: WorstSamples = field(default_factory=WorstSamples)


def summarize(result: StatsResult, totals: Totals) -> StatsResult:
    """`result` with every figure taken from `totals`."""
    names = [row.name for row in result.outputs]
    floats = [row.name for row in result.outputs if row.is_float]
    evaluation = Evaluation(dict(zip(names, totals.outputs, strict=True)), floats)
    quantizers = list(map(_quantizer, result.quantizers, totals.quantizers))
    weights: dict[str, list[WeightRow]] = {}
    for weight in result.weights:
        for name in weight.nodes:
            weights.setdefault(name, []).append(weight)
    nodes = [
        _node(row, sums, local, [quantizers[i] for i in row.quantizers], weights.get(row.name, []))
        for row, sums, local in zip(result.nodes, totals.nodes, totals.local, strict=True)
    ]
    if totals.accumulators:
        nodes = [_accumulator(*pair) for pair in zip(nodes, totals.accumulators, strict=True)]
    for at, mean in enumerate(totals.saturation):
        if mean is not None and mean.mean is not None:
            nodes[at] = replace(nodes[at], saturation_qsnr=qsnr_of(1, mean.mean))
    verdict, outputs = None, evaluation.rows()
    if result.verdict is not None and totals.verdict is not None:
        verdict = conclude(result.verdict, totals.verdict)
    return replace(
        result,
        verdict=verdict,
        worst_samples=totals.worst.lowest,
        changed_samples=totals.worst.changed,
        samples=totals.samples,
        output_qsnr=evaluation.qsnr,
        target_met=passes(verdict, outputs, result.settings.get("fail_below")),
        outputs=outputs,
        nodes=nodes,
        quantizers=quantizers,
        notes=list(dict.fromkeys([*result.notes, *evaluation.notes])),
    )


def _quantizer(row: QuantizerRow, losses: Losses) -> QuantizerRow:
    count, signal, noise, clipped, clip_noise, flushed, nonzero, crowded = losses.sums.tolist()
    if not count or losses.extremes is None:
        return replace(row, sentinels=losses.sentinels)
    low, high = losses.extremes
    return replace(
        row,
        qsnr=qsnr_of(signal, noise),
        clipped=clipped / count,
        clip_share=1.0 if math.isinf(noise) else clip_noise / noise if noise else 0.0,
        overflowed=None if row.format.startswith("int") else int(clipped),
        flushed=int(flushed),
        flush_share=flushed / max(nonzero, 1),
        crowded=crowded / max(nonzero, 1) if row.format.startswith("int") else None,
        sentinels=losses.sentinels,
        min=float(low.min()),
        max=float(high.max()),
        rms=math.sqrt(signal / count),
        chan_min=_finite(low),
        chan_max=_finite(high),
    )


def _finite(values: Array) -> list[float | None] | None:
    return [v if math.isfinite(v) else None for v in values.tolist()] if values.size > 1 else None


def _node(
    row: NodeRow,
    sums: ErrorSums,
    local: ErrorSums | None,
    quantizers: Sequence[QuantizerRow],
    weights: Sequence[WeightRow],
) -> NodeRow:
    figures: dict[str, Any] = {**vars(sums.figures()), "offset_share": sums.offset_share}
    if local is not None:
        figures |= {"local_qsnr": local.qsnr, "local_offset_share": local.offset_share}
    parts = [(q.qsnr, q.clip_share or 0.0) for q in quantizers if q.qsnr is not None]
    parts += [(w.qsnr, float(bool(w.overflowed))) for w in weights if w.qsnr is not None]
    if parts:
        share = _pooled_share(parts)
        clipped = max((quantizer.clipped or 0.0 for quantizer in quantizers), default=0.0)
        figures |= {"clipped": clipped, "clip_share": share, "round_share": 1 - share}
    every: list[QuantizerRow | WeightRow] = [*quantizers, *weights]
    if narrow := [part for part in every if part.overflowed is not None]:
        figures["overflowed"] = sum(part.overflowed or 0 for part in narrow)
        figures["flushed"] = sum(part.flushed or 0 for part in narrow)
    return replace(row, **figures)


def _accumulator(row: NodeRow, sums: AccumulatorSums | None) -> NodeRow:
    if sums is None:
        return row
    counted = sums.problem is None and sums.elements > 0
    return replace(
        row,
        overflow_dot=sums.dot if counted else None,
        overflow_acc=sums.acc if counted else None,
        acc_bits_needed=sums.needed if counted else None,
        acc_bits_worst=sums.worst if counted else None,
        acc_skipped=None if counted else sums.problem or "its output is empty",
    )


def _pooled_share(parts: Iterable[tuple[float, float]]) -> float:
    """The mean of shares, each weighted by the relative noise that its QSNR stands for."""
    weighted = [(10 ** (-max(qsnr, -1000) / 10), share) for qsnr, share in parts]
    total = sum(noise for noise, _ in weighted)
    return sum(noise * share for noise, share in weighted) / total if total else 0.0
