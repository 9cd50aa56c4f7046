"""Measuring the accumulated and the local error of each node, in one paired run."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from qanalyze.context.cache import snapshot
from qanalyze.context.model import ModelContext
from qanalyze.evaluate.device import traced
from qanalyze.evaluate.evaluator import Evaluator, OutputObserver, is_float_output
from qanalyze.evaluate.exhibits.texts import continued
from qanalyze.evaluate.exhibits.worst import WorstSampleObserver, WorstSamples
from qanalyze.evaluate.latency import timed
from qanalyze.evaluate.nodes.histograms import RowHistograms
from qanalyze.evaluate.nodes.observers import ErrorObserver, InnerErrorObserver, QuantizerObserver
from qanalyze.evaluate.nodes.overflow import overflow_observers
from qanalyze.evaluate.nodes.rows import (
    node_rows,
    quantizer_rows,
    step_numbers,
    units_up_to,
    without_rows,
)
from qanalyze.evaluate.nodes.saturation import saturation_observers
from qanalyze.evaluate.nodes.settings import MeasureSettings
from qanalyze.evaluate.nodes.summary import Totals, summarize
from qanalyze.evaluate.recognition import reading_of, task_fields
from qanalyze.evaluate.verdict import Judge, sized
from qanalyze.execute.observer import REFERENCE, Key, Observer, PairedGraph
from qanalyze.graph.masks import find_sentinels
from qanalyze.graph.traverse import name_of, written
from qanalyze.graph.weights import is_large
from qanalyze.matching.candidate import Candidate, RowSpec
from qanalyze.metrics.sentinels import NO_SENTINELS
from qanalyze.recipes.recipe import Recipe
from qanalyze.records import to_plain
from qanalyze.results.base import Skipped
from qanalyze.results.figures import OutputRow
from qanalyze.results.stats import Shard, StatsResult

# The names of the graphs in the paired run.
CANDIDATE = "candidate"
UNCUT = "uncut candidate"
UNCUT_FLOAT = "uncut reference"


def measure_nodes(
    context: ModelContext,
    candidate: Candidate,
    options: MeasureSettings,
    recipe: Recipe | None = None,
    **settings: Any,
) -> StatsResult:
    """Measure `candidate` against the float model. `settings` are added to the result's.

    `recipe` is the one that made the candidate, if we did.
    """
    candidate, beyond = _limited(context, candidate, options.limit)
    names = context.outputs(options.output)
    judge = (
        Judge(context, candidate.whole, {}, recipe)
        if beyond
        else _judge(context, candidate, recipe)
    )
    is_quick = options.quick or options.part is not None
    histograms = None if is_quick else RowHistograms(context.reference, candidate)
    further = histograms.observers if histograms else []
    totals, sums = _run(context, candidate, options, names, beyond, judge, further)
    size = None if beyond else candidate.size()
    reference, specs, quantizers = context.reference, candidate.rows, candidate.quantizers
    rowed = {name_of(node) for spec in specs if spec.alone for node in spec.unit.nodes}
    result = StatsResult(
        **task_fields(context, candidate.notes, **settings, **options.settings()),
        verdict=sized(judge.known, context.loaded.size, size),
        samples=totals.samples,
        bytes_before=context.loaded.size,
        bytes_after=size,
        outputs=[OutputRow(name=name, is_float=is_float_output(context, name)) for name in names],
        nodes=node_rows(reference, specs, quantizers, options.local),
        weights=list(candidate.weights),
        quantizers=quantizer_rows(specs, quantizers),
        skipped=[*candidate.skipped, *context.unreached(rowed), *without_rows(reference)],
    )
    if options.part is not None:
        index, count = options.part
        shard = Shard(
            index=index, count=count, data=context.data.fingerprint(), totals=to_plain(totals)
        )
        result = replace(result, shard=shard)
    result, quick = summarize(result, totals), is_quick or beyond
    result = histograms.added_to(result, sums) if histograms else result
    verdict = result.verdict and timed(context, result.verdict, candidate.whole, quick=quick)
    verdict = verdict and traced(context, verdict, candidate.whole)
    return replace(result, verdict=verdict)


def _judge(context: ModelContext, candidate: Candidate, recipe: Recipe | None) -> Judge:
    decision = reading_of(context).decision
    rows = {spec.tensor: spec.value for spec in candidate.rows}
    inner = {t.name: rows[t.name] for t in decision.tensors if t.name in rows}
    if inner.keys() <= candidate.outputs.keys():
        return Judge(context, candidate.whole, candidate.outputs, recipe)
    return Judge(context, candidate.model, {**candidate.outputs, **inner}, recipe)


def _limited(
    context: ModelContext, candidate: Candidate, limit: int | None
) -> tuple[Candidate, bool]:
    """Cut the candidate off after step `limit`, and say whether that left anything out."""
    if units_up_to(context.reference, limit) is None or limit is None:
        return candidate, False
    steps = step_numbers(context.reference)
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


def _run(
    context: ModelContext,
    candidate: Candidate,
    options: MeasureSettings,
    names: Sequence[str],
    stops_early: bool,
    judge: Judge,
    further: Sequence[Observer[Any]],
) -> tuple[Totals, dict[Observer[Any], Any]]:
    """The totals, and the sums of every observer. The `further` ones are not in the totals."""
    reference, specs, data = context.reference, candidate.rows, options.share(context.data)
    masks = find_sentinels(reference.model.graph)
    # Local errors and quantizers' losses depend on no other node, so an earlier run's still hold.
    source = reference, context.data, options.part, context.padding, snapshot(candidate.shared_key)
    known: dict[Hashable, Any] = context.cache.get("local sums", source, dict)
    local_keys = [
        (spec.tensor, spec.local_key if spec.local_key and not options.quant_compare else object())
        for spec in specs
    ]
    loss_keys = [(q.tensor, q.qparams.key, q.divisor is None, q.read) for q in candidate.quantizers]

    def error(spec: RowSpec, expected: str, found: Key) -> ErrorObserver:
        qparams = spec.qparams if options.quant_compare else None
        sentinels = masks.get(spec.tensor, NO_SENTINELS)
        return ErrorObserver(
            spec.tensor, (expected, spec.tensor), found, sentinels, qparams, spec.read
        )

    graphs = {
        CANDIDATE: PairedGraph(candidate.model),
        UNCUT: PairedGraph(candidate.model, whole=True),
        UNCUT_FLOAT: PairedGraph(context.flat, whole=True),
    }
    inexact = {
        key: s for key, s in zip(local_keys, specs, strict=True) if options.local and not s.exact
    }
    pending: dict[Hashable, Observer[Any]] = {}
    for key, spec in inexact.items():
        if spec.alone is not None and key not in known:
            itself = error(spec, REFERENCE, (REFERENCE, spec.tensor))
            pending[key] = InnerErrorObserver(itself, *spec.alone())
    if new := {key: spec for key, spec in inexact.items() if key not in known and not spec.alone}:
        local = candidate.local({spec.tensor: spec.value for spec in new.values()})
        graphs[CANDIDATE] = PairedGraph(local.model, local.borrowed)
        for key, spec in new.items():
            pending[key] = error(spec, REFERENCE, (CANDIDATE, local.outputs[spec.tensor]))
    for loss_key, quantizer in zip(loss_keys, candidate.quantizers, strict=True):
        if loss_key not in known:
            pending[loss_key] = QuantizerObserver(
                quantizer, masks.get(quantizer.tensor, NO_SENTINELS)
            )
    half = reference.has_float16 and not is_large(context.flat)
    found = UNCUT if half or candidate.run_whole else CANDIDATE
    nodes = [
        error(spec, REFERENCE, (CANDIDATE, spec.value))
        if spec.alone
        else error(spec, UNCUT_FLOAT if half else REFERENCE, (found, spec.value))
        for spec in specs
    ]
    outputs = _output_observer(context, candidate, names, stops_early)
    bits = options.acc_bits
    counters = overflow_observers(candidate, CANDIDATE, context.runtime, bits) if bits else []
    pairs = (
        saturation_observers(candidate, CANDIDATE, context.runtime)
        if candidate.may_saturate
        else []
    )
    worst = WorstSampleObserver(
        Evaluator(context, names), outputs, judge, with_content=options.show_samples
    )
    observers = [*nodes, *pending.values(), outputs, *filter(None, pairs), *further]
    observers += [worst] if worst.keys else []
    observers += [counter for counter in counters if isinstance(counter, Observer)]
    # BLAS threads would only get in the way of batches that run side by side.
    with threadpool_limits(context.runtime.threads or 1) if bits else nullcontext():
        sums, verdict = judge.run(data, observers, graphs | outputs.graphs)
    verdict.failure = verdict.failure or sums[outputs].optimizer_error
    verdict.void = "the run stopped at --limit." if stops_early else verdict.void
    latest: dict[Hashable, Any] = {
        key: sums[pending[key]] if key in pending else known[key] for key in (*inexact, *loss_keys)
    }
    known.clear()
    known.update(latest)
    for name, output in sums[outputs].sums.items():
        if stops_early:
            output.plain.problem = "the run stopped at --limit"
        elif name not in outputs.names:
            output.plain.problem = "nothing in the quantized model stands for it"
    totals = Totals(
        data.samples,
        list(sums[outputs].sums.values()),
        [sums[observer] for observer in nodes],
        [latest.get(key) for key in local_keys],
        [latest[key] for key in loss_keys],
        [sums[counter] if isinstance(counter, Observer) else counter for counter in counters],
        verdict,
        [None if observer is None else sums[observer] for observer in pairs],
        continued(context, sums.get(worst, WorstSamples()), candidate.whole),
    )
    return totals, sums


def _output_observer(
    context: ModelContext, candidate: Candidate, names: Sequence[str], stops_early: bool
) -> OutputObserver:
    running = {spec.tensor: (CANDIDATE, spec.value) for spec in candidate.rows}
    known = {spec.tensor: spec.value for spec in candidate.rows if not spec.match} | dict(
        candidate.outputs
    )
    pairs = {name: known[name] for name in names if name in known and not stops_early}
    # A tensor inside a branch can only be had from the graph in which that branch is inlined.
    top = set(map(name_of, written(context.nested.graph)))
    inner = any(
        name in running and not (name in top and name in candidate.outputs) for name in pairs
    )
    model = candidate.model if inner else candidate.whole
    uncut = candidate.run_whole or bool(context.branches)
    return OutputObserver(Evaluator(context, names), model, pairs, None if uncut else running)
