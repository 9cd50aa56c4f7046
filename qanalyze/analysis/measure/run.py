"""One walk of the reference, the candidate and its local path."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from qanalyze.analysis.measure import survey
from qanalyze.analysis.measure.candidate import Candidate, RowSpec
from qanalyze.analysis.measure.observers import PairObserver, QuantizerObserver
from qanalyze.analysis.measure.options import MeasureOptions
from qanalyze.analysis.measure.overflow import OverflowObserver
from qanalyze.analysis.measure.result import Shard, StatsResult
from qanalyze.analysis.measure.summary import summarize
from qanalyze.analysis.measure.totals import Totals
from qanalyze.analysis.outputs import OutputObserver, OutputRow, OutputSums, is_float_output
from qanalyze.analysis.result import Skipped
from qanalyze.analysis.subject import Subject
from qanalyze.execute.segment import is_large
from qanalyze.execute.walk import REFERENCE, Observer, Path, Walk
from qanalyze.graph.masks import may_hold_sentinels
from qanalyze.graph.traverse import name_of

CANDIDATE, UNCUT, UNCUT_FLOAT = "candidate", "uncut candidate", "uncut reference"


def measure(
    subject: Subject, candidate: Candidate, options: MeasureOptions, **settings: Any
) -> StatsResult:
    """Measure `candidate` against the subject. `settings` join those in the result."""
    candidate, beyond = _limited(subject, candidate, options.limit)
    names = subject.outputs(options.output)
    totals = _walk(subject, candidate, options, names, beyond)
    reference, specs, quantizers = subject.reference, candidate.rows, candidate.quantizers
    result = StatsResult(
        **subject.common(candidate.notes, **settings, **options.settings()),
        samples=totals.samples,
        bytes_before=subject.loaded.size,
        bytes_after=None if beyond else candidate.size,
        outputs=[OutputRow(name=name, is_float=is_float_output(subject, name)) for name in names],
        nodes=survey.node_rows(reference, specs, quantizers, options.local),
        weights=list(candidate.weights),
        quantizers=survey.quantizer_rows(specs, quantizers),
        skipped=[*candidate.skipped, *subject.unreached(), *survey.without_rows(reference)],
    )
    if options.part is not None:
        index, count = options.part
        shard = Shard(index=index, count=count, data=subject.data.fingerprint(), totals=totals)
        result = replace(result, shard=shard)
    return summarize(result, totals)


def _limited(subject: Subject, candidate: Candidate, limit: int | None) -> tuple[Candidate, bool]:
    """The candidate up to a step, and whether that left anything out."""
    steps = survey.steps(subject.reference)
    if limit is None or limit >= max(steps.values(), default=0):
        return candidate, False
    rows = [spec for spec in candidate.rows if steps[spec.unit.name] <= limit]
    used = {i: at for at, i in enumerate(sorted({i for spec in rows for i in spec.quantizers}))}
    later = [Skipped(name=name, reason="after --limit") for name in steps if steps[name] > limit]
    return replace(
        candidate,
        rows=[replace(spec, quantizers=[used[i] for i in spec.quantizers]) for spec in rows],
        quantizers=[candidate.quantizers[index] for index in used],
        weights=[w for w in candidate.weights if any(steps.get(n, 0) <= limit for n in w.nodes)],
        skipped=[*(s for s in candidate.skipped if steps.get(s.name, 0) <= limit), *later],
    ), True


def _walk(
    subject: Subject,
    candidate: Candidate,
    options: MeasureOptions,
    names: Sequence[str],
    stops_early: bool,
) -> Totals:
    specs, masks = candidate.rows, may_hold_sentinels(subject.reference.model.graph)
    inexact = [spec for spec in specs if options.local and not spec.exact]
    path, local = Path(candidate.model), {}
    if inexact:
        added = candidate.local({spec.tensor: spec.value for spec in inexact})
        path, local = Path(added.model, added.borrowed), added.outputs

    def pairs(rows: Sequence[RowSpec], values: Sequence[str], *sources: str) -> PairObserver:
        taps = [
            ((REFERENCE, spec.tensor), (sources[0], spec.tensor), (sources[1], value))
            for spec, value in zip(rows, values, strict=True)
        ]
        return PairObserver(taps, [s.grid if options.quant_compare else None for s in rows], masks)

    half = subject.reference.has_float16 and not is_large(subject.flat)
    sources = (
        UNCUT_FLOAT if half else REFERENCE,
        UNCUT if half or candidate.run_whole else CANDIDATE,
    )
    nodes = pairs(specs, [spec.value for spec in specs], *sources)
    own = pairs(inexact, [local[spec.tensor] for spec in inexact], REFERENCE, CANDIDATE)
    losses = QuantizerObserver(candidate.quantizers, masks)
    outputs, absent = _outputs(subject, candidate, names, stops_early)
    data = options.share(subject.data)
    bits = options.acc_bits
    counters = [OverflowObserver(candidate, CANDIDATE, subject.runtime, bits)] if bits else []
    observers: list[Observer] = [nodes, own, losses, *outputs, *counters]
    paths = {CANDIDATE: path, UNCUT: Path(candidate.model, whole=True)}
    paths[UNCUT_FLOAT] = Path(subject.flat, whole=True)
    walk = Walk(subject.reference, observers, paths, subject.mask)
    # BLAS threads would only get in the way of batches that run side by side.
    with threadpool_limits(subject.runtime.threads or 1) if counters else nullcontext():
        walk.run(data, "Measuring")
    found = {name: sums for observer in outputs for name, sums in observer.sums.items()}
    local_sums = dict(zip(local, own.sums, strict=True)) if inexact else {}
    return Totals(
        data.samples,
        [found.get(name) or absent[name] for name in names],
        nodes.sums,
        [local_sums.get(spec.tensor) for spec in specs],
        losses.sums,
        [sums for counter in counters for sums in counter.sums],
    )


def _outputs(
    subject: Subject, candidate: Candidate, names: Sequence[str], stops_early: bool
) -> tuple[list[Any], dict[str, OutputSums]]:
    """The outputs' observer, if they have one, and sums that say why an output has no figures."""
    absent = {name: OutputSums() for name in names}
    walked = {spec.tensor: (CANDIDATE, spec.value) for spec in candidate.rows}
    for name, sums in absent.items():
        if stops_early:
            sums.plain.problem = "the run stopped at --limit"
        elif name not in candidate.outputs:
            sums.plain.problem = "nothing in the quantized model stands for it"
    if stops_early:
        return [], absent
    pairs = {name: candidate.outputs[name] for name in names if name in candidate.outputs}
    # A tensor inside a branch can only be had from the graph in which that branch is inlined.
    top = {name_of(value) for node in subject.nested.graph for value in node.outputs}
    inner = any(name in walked and name not in top for name in pairs)
    model = candidate.model if inner else candidate.whole
    uncut = candidate.run_whole or bool(subject.branches)
    return [OutputObserver(subject, model, pairs, None if uncut else walked)], absent
