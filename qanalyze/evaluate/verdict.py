"""Reaching the verdict: the deciding tensors of the deployed model, on samples it has not seen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import thinned
from qanalyze.errors import QAnalyzeError, listing
from qanalyze.evaluate.answers import ScorePair, add_equal, surprisals
from qanalyze.evaluate.device import device_run, vendor_graph
from qanalyze.evaluate.evaluation import Evaluation, least
from qanalyze.evaluate.evaluator import (
    UNCUT_FLOAT_MODEL,
    Evaluator,
    OutputObserver,
    deployed_graph,
    is_float_output,
)
from qanalyze.evaluate.exhibits import Exhibits, worst_of
from qanalyze.evaluate.sequences import (
    StepSums,
    add_steps,
    add_transcripts,
    character_errors,
    drift_points,
    may_be_ctc,
    takes_tokens,
)
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer, PairedGraph
from qanalyze.execute.paired import PairedExecutor
from qanalyze.execute.vendors import installed_vendor
from qanalyze.graph.deciding import Deciding, Decision
from qanalyze.graph.traverse import name_of, written
from qanalyze.memory import release_memory
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.sums import ErrorSums
from qanalyze.progress import track
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.findings import WorstSample
from qanalyze.results.verdict import (
    DEGRADED_DB,
    GOOD_AGREEMENT,
    GOOD_DB,
    Grade,
    MetricName,
    Verdict,
    VerdictMetric,
)
from qanalyze.rewrite.branches import inline_branches

NO_DATA = "there were no samples to judge by. Pass them with --data."
_RANDOM = "random inputs grade nothing. Pass real samples with --data."
_BLANK = "the data is all zeros. Pass real samples with --data."
_POOLED = "pooled cosine"
_ON_VENDOR, _MOST_SIMULATED = "on the target's runtime", 32
VOID_REASONS = (NO_DATA, _RANDOM, _BLANK)


@dataclass(eq=False)
class VerdictSums:
    """The running sums of a verdict. Two of them merge."""

    samples: int = 0
    errors: dict[str, ErrorSums] = field(default_factory=dict)
    means: dict[str, dict[str, RunningMean]] = field(default_factory=dict)
    """By metric, and then by tensor."""
    failure: str | None = None
    """Why the model does not load or run."""
    void: str | None = None
    """Why the figures say nothing."""
    simulated: dict[str, ErrorSums] = field(default_factory=dict)
    """The same as `errors` on the CPU, if those are a vendor's runtime's."""
    steps: StepSums = field(default_factory=dict)
    streams: int = 0
    worst: list[WorstSample] = field(default_factory=list)
    transcripts: dict[str, dict[str, RunningMean]] = field(default_factory=dict)

    def mean(self, metric: str, tensor: str) -> RunningMean:
        """One metric's sums, which start empty."""
        return self.means.setdefault(metric, {}).setdefault(tensor, RunningMean())

    def merge(self, other: Self) -> None:
        """Add the sums of other samples."""
        self.samples += other.samples
        self.failure, self.void = self.failure or other.failure, self.void or other.void
        for name, errors in self.errors.items():
            errors.merge(other.errors[name])
        for name in self.simulated.keys() & other.simulated.keys():
            self.simulated[name].merge(other.simulated[name])
        add_steps(self.steps, other.steps)
        self.streams += other.streams
        self.worst = worst_of([*self.worst, *other.worst])
        for tensor, means in other.transcripts.items():
            for key, mean in means.items():
                self.transcripts.setdefault(tensor, {}).setdefault(key, RunningMean()).merge(mean)
        for metric, tensors in other.means.items():
            for tensor, mean in tensors.items():
                self.mean(metric, tensor).merge(mean)


def conclude(known: Verdict, sums: VerdictSums) -> Verdict:
    """`known` with its grade and its figures."""
    blank = replace(known, grade="unknown", qsnr=None, samples=sums.samples, metrics=[])
    if known.device is not None:
        simulated = least([errors.qsnr for errors in sums.simulated.values()])
        blank = replace(blank, device=replace(known.device, simulated_qsnr=simulated))
    if sums.failure is not None:
        how = "" if known.device else "under its default options, "
        return replace(blank, grade="broken", reason=how + sums.failure)
    if sums.void is not None:
        return replace(blank, unseen=False, reason=sums.void)
    metrics = [
        _metric(name, tensor, mean)
        for name in get_args(MetricName)
        for tensor, mean in sorted(sums.means.get(name, {}).items())
        if mean.mean is not None
    ]
    for tensor, mean in sums.means.get(_POOLED, {}).items():
        metrics.append(replace(_metric("cosine", tensor, mean), pooled=True))
    for tensor, means in sums.transcripts.items():
        if (edits := character_errors(means, tensor)) is not None:
            metrics.append(_metric("cer", tensor, edits))
    blank = replace(blank, drift=drift_points(sums.steps), streams=sums.streams)
    qsnr = min((e.qsnr for e in sums.errors.values() if e.qsnr is not None), default=None)
    highs = [metric.high or 0 for metric in metrics if metric.name == "agreement"]
    changed = [name for name, errors in sums.errors.items() if errors.problem]
    reason = f"{listing(changed, 2)} could not be compared." if changed else None
    if qsnr is None and (changed or not highs):
        why = sums.errors[changed[0]].problem if changed else "no tensor has values"
        return replace(blank, reason=f"nothing could be compared: {why}.")
    grade: Grade = "good" if min(highs, default=1) >= GOOD_AGREEMENT and not changed else "degraded"
    if qsnr is not None and qsnr < GOOD_DB:
        grade = "degraded" if qsnr >= DEGRADED_DB else "broken"
    return replace(blank, grade=grade, qsnr=qsnr, metrics=metrics, reason=reason)


def _metric(name: MetricName, tensor: str, mean: RunningMean) -> VerdictMetric:
    low = high = None
    if name == "agreement":
        low, high = mean.share_interval()
    elif ends := mean.interval():
        low, high = np.clip(ends, *((-1, 1) if name == "cosine" else (0, np.inf))).tolist()
    value = mean.mean or 0.0
    if name.startswith("perplexity"):
        with np.errstate(over="ignore"):
            value, low, high = (x if x is None else float(np.exp(x)) for x in (value, low, high))  # type: ignore[assignment]
    return VerdictMetric(name=name, tensor=tensor, value=value, low=low, high=high)


class Judge(Observer[VerdictSums]):
    """Judges one model."""

    def __init__(
        self,
        context: ModelContext,
        decision: Decision,
        model: ir.Model,
        pairs: Mapping[str, str] | None = None,
        recipe: Recipe | None = None,
        *,
        optimize: bool = True,
        on_vendor: bool = True,
    ) -> None:
        """`pairs` gives `model`'s value for each reference tensor that it has, if names differ.

        `recipe` tells the samples that the model has seen. Without `on_vendor`, the CPU
        simulates the target even if its runtime is here.
        """
        self._context, self._evaluator = context, Evaluator(context, [])
        self._language = context.language
        self._recipe, self._selected = recipe or Recipe(), decision.selected
        model, has = _reachable(context, model, decision, pairs)
        self._tensors = _available(context, decision, has)
        self._is_ctc, self._pools = may_be_ctc(context, self._tensors), takes_tokens(context)
        self.exhibits: Exhibits | None = None
        """Set it to keep the worst samples."""
        self._counted: frozenset[int] | None = None
        """The batches that count, where others run for other observers or to bring a stream on."""
        self._integers = [name for name in decision.integers if name in has]
        names = [*(tensor.name for tensor in self._tensors), *self._integers]
        self._names = [name for name in names if name in has]
        values = [has[name] for name in self._names]
        self.graphs = {"judged unoptimised": PairedGraph(model)}
        if optimize and values:
            self.graphs = deployed_graph(context, model, values)
        (judged,), expected = self.graphs, REFERENCE
        self._vendor = installed_vendor(context.runtime) if on_vendor and values else None
        sides = [judged]
        if self._vendor is not None:
            self.graphs[_ON_VENDOR], sides = (
                vendor_graph(context, model, values),
                [_ON_VENDOR, judged],
            )
        if context.reference.has_float16:  # see OutputObserver
            expected = UNCUT_FLOAT_MODEL
            self.graphs[expected] = PairedGraph(context.flat, whole=True)
        self._keys = [
            key
            for name, value in zip(self._names, values, strict=True)
            for key in ((REFERENCE, name), (expected, name), *((side, value) for side in sides))
        ]
        self.known = Verdict(
            tensors=[tensor.name for tensor in self._tensors],
            zero_inputs=list(self._recipe.zero_inputs),
            selected=list(decision.selected),
            device=device_run(context),
        )
        """The part of the verdict that needs no run. A run adds whether its samples are unseen."""

    @property
    def keys(self) -> Sequence[Key]:
        return self._keys

    def start(self) -> VerdictSums:
        errors = {tensor.name: ErrorSums(per_channel=False) for tensor in self._tensors}
        for name in errors.keys() - set(self._names):
            errors[name].problem = f"nothing in the other model stands for {name!r}"
        simulated = {name: ErrorSums(per_channel=False) for name in errors if self._vendor}
        return VerdictSums(errors=errors, simulated=simulated)

    def add(self, sums: VerdictSums, values: Sequence[Any], frame: Frame) -> None:
        each = 4 if self._vendor else 3
        sides = zip(values[1::each], values[2::each], strict=True)
        pairs = dict(zip(self._names, sides, strict=True))
        simulated = dict(zip(self._names, values[each - 1 :: each], strict=True))
        step, counts = frame.batch.step, self._counted is None or frame.batch.first in self._counted
        if step is None and not counts:
            return
        sums.samples += frame.batch.size * counts
        sums.streams += step is not None and not step.index and bool(self._context.options.states)
        for _, found in pairs.values():
            if isinstance(found, QAnalyzeError):
                sums.failure = sums.failure or str(found)
                return
        for tensor in (tensor for tensor in self._tensors if tensor.name in pairs):
            name, errors = tensor.name, ErrorSums(per_channel=False)
            pair = self._evaluator.add_deciding(errors, tensor, frame, *pairs[name])
            if step is not None:
                add_steps(sums.steps, {name: {str(step.index): (errors.signal, errors.noise)}})
            if not counts:
                continue
            sums.errors[name].merge(errors)
            if self._vendor and not isinstance(simulated[name], QAnalyzeError):
                both = pairs[name][0], simulated[name]
                self._evaluator.add_deciding(sums.simulated[name], tensor, frame, *both)
            if pair is not None:
                self._add_metrics(sums, tensor, pair, frame, *pairs[name])
        if counts:
            self._add_tokens(sums, pairs, frame)

    def _add_metrics(
        self, sums: VerdictSums, tensor: Deciding, pair: ScorePair, frame: Frame, x: Any, y: Any
    ) -> None:
        name = tensor.name
        if pair.has_classes:
            divergence = sums.mean("kl", name) if tensor.centred else None
            pair.add_answers(sums.mean("agreement", name), divergence)
        elif self._pools and getattr(x, "ndim", 0) == 3 and len(x) == frame.batch.size:
            pair.add_pooled_cosines(sums.mean(_POOLED, name))
        else:
            pair.add_cosines(sums.mean("cosine", name))
        if self.exhibits and tensor is self._tensors[0] and isinstance(x, np.ndarray):
            self.exhibits.add(sums.worst, tensor, frame, x, y)
        if self._is_ctc and isinstance(x, np.ndarray) and frame.batch.step is None:
            add_transcripts(sums.transcripts.setdefault(name, {}), tensor, x, y, frame.batch.size)

    def _add_tokens(self, sums: VerdictSums, pairs: Mapping[str, Any], frame: Frame) -> None:
        """Perplexity, and the outputs that are not float."""
        if self._language is not None and self._language.logits in pairs:
            name, tokens = self._language.logits, frame.batch.feed[self._language.tokens]
            last = frame.batch.step.next_token if frame.batch.step else None
            for metric, logits in zip(("perplexity_float", "perplexity"), pairs[name], strict=True):
                if logits.shape[:2] == tokens.shape and tokens.max() < logits.shape[-1]:
                    sums.mean(metric, name).add(*surprisals(tokens, logits, frame.real, last))
        for name in self._integers:
            x, y = pairs[name]
            if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
                region, ordered = frame.region(name, x.shape), name not in self._selected
                add_equal(sums.mean("agreement", name), x, y, region, ordered=ordered)

    def run(
        self,
        data: Dataset,
        observers: Sequence[Observer[Any]] = (),
        graphs: Mapping[str, PairedGraph] | None = None,
        label: str = "Measuring",
    ) -> tuple[dict[Observer[Any], Any], VerdictSums]:
        """The sums of other observers on all of `data`, and the verdict's on its unseen part."""
        context, holdout, seen = self._context, self._context.holdout, self._recipe.seen
        part = data if data.random else holdout.unseen(data, seen)
        # A shard may hold only seen samples, though the whole data has others.
        unseen = part is not None or holdout.unseen(context.data, seen) is not None
        self.known, part = replace(self.known, unseen=unseen), part if unseen else data
        if part is not None and self._vendor is not None and self._vendor.is_simulator:
            most = max(1, _MOST_SIMULATED * len(part) // part.samples)
            part = part.subset(range(min(most, len(part)))) if part.steps else thinned(part, most)
        self._counted = None
        if part is not None and part.steps is not None:
            self._counted, part = part.firsts, part.from_the_start()
        elif part is not None and self._runs_anyway(part, observers):
            self._counted, part = part.firsts, data

        def run(batches: Dataset, who: Sequence[Observer[Any]], label: str) -> dict[Any, Any]:
            every = {**(graphs or {}), **self.graphs} if batches is data else self.graphs
            executor = PairedExecutor(context.reference, who, every, context.padding)
            return executor.run(track(batches, label)) if who else {}

        found = run(data, [*observers, *[self] * (part is data)], label)
        if part is not None and part is not data:
            if context.runtime.lean:
                release_memory()
            found |= run(part, [self], "Judging")
        sums: VerdictSums = found.pop(self, None) or self.start()
        is_whole = data.samples == context.data.samples
        sums.void = _RANDOM if data.random else _BLANK if is_whole and data.is_blank else None
        return found, sums

    def _runs_anyway(self, part: Dataset, observers: Sequence[Observer[Any]]) -> bool:
        """Whether the observers' pass has the graphs and the batches to judge."""
        read = {graph for observer in observers for graph, _ in observer.keys}
        return read >= self.graphs.keys() and part.has_whole_batches

    def measure(
        self,
        evaluator: Evaluator,
        model: ir.Model,
        data: Dataset,
        pairs: Mapping[str, str] | None = None,
        *,
        optimize: bool = True,
        label: str = "Measuring the outputs",
    ) -> tuple[Evaluation, Verdict]:
        """`Evaluator.measure`, and the verdict with it."""
        observer = OutputObserver(evaluator, model, pairs, optimize=optimize)
        found, sums = self.run(data, [observer], observer.graphs, label)
        evaluation: Evaluation = found[observer]
        sums.failure = sums.failure or evaluation.optimizer_error
        return evaluation, conclude(self.known, sums)


def sized(verdict: Verdict, before: int, after: int | None) -> Verdict:
    """With the ratio of the files' sizes."""
    return replace(verdict, size_ratio=after / before if before and after is not None else None)


def _reachable(
    context: ModelContext, model: ir.Model, decision: Decision, pairs: Mapping[str, str] | None
) -> tuple[ir.Model, dict[str, str]]:
    """The model, with its branches inlined if they hide a tensor, and its value for each name."""
    wanted = [*(tensor.name for tensor in decision.tensors), *decision.sources]
    values = {n: n if pairs is None else pairs[n] for n in wanted if pairs is None or n in pairs}

    def found_in(graph: ir.Graph) -> dict[str, str]:
        top = {*map(name_of, (*graph.inputs, *written(graph))), *graph.initializers}
        return {name: value for name, value in values.items() if value in top}

    if len(found_in(model.graph)) < len(values):
        model = inline_branches(model, context.branches)
    return model, found_in(model.graph)


def _available(context: ModelContext, decision: Decision, has: Mapping[str, str]) -> list[Deciding]:
    """The deciding tensors. Where the model lacks one, the float outputs behind it stand in."""
    behind = defaultdict(list)
    for output, sources in decision.sources.items():
        for source in sources if output in has and is_float_output(context, output) else ():
            behind[source].append(Deciding(output))
    answered = {s for name in decision.integers if name in has for s in decision.sources[name]}
    found: dict[str, Deciding] = {}
    for tensor in decision.tensors:
        others = behind[tensor.name] or [tensor] * (tensor.name not in answered)
        found |= {t.name: t for t in ([tensor] if tensor.name in has else others)}
    return list(found.values())
