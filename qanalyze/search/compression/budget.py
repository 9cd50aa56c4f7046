"""Compressing a model to a size, to an output QSNR, or to a drop in a metric.

1. Split the samples, keeping near-duplicates together. 1/8 are held out for the reported figures,
   3/16 (32 batches at most) judge the options, and the rest give each weight's Hessian.
2. List each tensor's options, as bytes and output noise (`encodings.py`, `rate_distortion.py`).
3. Pick one option of each tensor (`allocate.py`), and code the tensors.
4. The picks rest on estimates, so correct the budget by the real file's size or measured noise,
   and pick again until the result is close.
5. If the errors are large enough to compound, code the tensors once more, each fitted to what the
   earlier ones give it (`layer_fit.py`). Keep that if it is better.
6. Measure on the held-out samples. If a QSNR target is missed there, aim higher and repeat.

A metric is too coarse to rank options by, so it only chooses the output noise, by bisection.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.fitting import Fit
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import DataSplit, thinned
from qanalyze.errors import listing
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.objectives import Objective, search_evaluator
from qanalyze.evaluate.tasks.task import Metric, Task
from qanalyze.evaluate.verdict import NO_DATA
from qanalyze.graph.weights import is_large
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.results.compress import CurvePoint
from qanalyze.results.metrics import Score
from qanalyze.results.verdict import Verdict, gate_failure
from qanalyze.search.compression.biases import with_constants
from qanalyze.search.compression.choice import NO_SHRINK, TensorChoice
from qanalyze.search.compression.encodings import method_of
from qanalyze.search.compression.hessians import SiteHessians
from qanalyze.search.compression.layer_fit import FittedCoding, find_biases
from qanalyze.search.compression.model import CompressedModel, CompressionPlan
from qanalyze.search.compression.rate_distortion import RateDistortionTable
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.weight_noise import WeightEvaluator
from qanalyze.search.compression.weights import Weight, site_of
from qanalyze.units import parse_size

_ROUNDS = 6
_FITTED_BELOW = 25.0  # dB: smaller errors hardly compound, so the fit is not worth its time
_FITTED_ROUNDS, _CLOSE_FITTED = 2, 1.0  # each takes a sweep, so a result may be 1 dB too good
_USUAL_FIT = 1.4  # the noise that a model can bear more with the fit
_SPARE_SIZE = 0.001  # of the budget
_CLOSE_SIZE = {False: 0.998, True: 0.99}  # of the budget, by whether the model is large
_CLOSE_DECIBELS = 0.25
_MARGIN_DECIBELS = (0.1, 1.0)  # two standard errors of the validation samples, within these bounds
_UNKNOWN_GAP = 3.0  # dB, where the figures pass but an integer output differs
_CURVE_POINTS = 48
_SURVEY_BITS = (2.5, 6.0)  # configs are compared within this range, where noise is still additive
_USUAL_BITS = 4.5
_HELD_OUT_SHARE, _VALIDATION_SHARE = 1 / 8, 3 / 16
_MOST_VALIDATED = 32  # batches: each runs several times for every tensor, and its outputs are held
_LARGE_VALIDATED = 4
_FEW_SAMPLES = 16
_DROP_DECIBELS = 10.0, 50.0
_RAISED = (
    "The first choice fell short on the confirming samples, so the aim was raised to {:.1f} dB. "
    "They have had that much influence on the search."
)
_NO_DATA = (
    "Without --data the bits were allocated by each weight's own error, which says little about "
    "the output. Pass samples with --data."
)


@dataclass(frozen=True)
class _Attempt:
    """One option of each tensor, really coded."""

    picks: Sequence[int]
    fits: dict[int, Fit]
    compressed: CompressedModel
    fitted: Collection[int] = ()
    """The tensors that were fitted to their compressed input."""
    biases: Mapping[str, Array] = field(default_factory=dict)
    """The constants that this has changed."""


def plan_budget(
    context: ModelContext,
    source: ir.Model,
    weights: Sequence[Weight],
    request: CompressionRequest,
    output: Sequence[str],
    scored: tuple[Task, str | Metric | None] | None = None,
) -> CompressionPlan:
    """Meet the request's budget, or come as near as possible. `scored` is for `max_drop`."""
    budget = None if request.max_size is None else parse_size(request.max_size, context.loaded.size)
    search = _BudgetSearch(context, source, weights, request, output)
    if budget is not None:
        return search.to_size(budget)
    if scored is not None and request.max_drop is not None:
        return search.to_drop(request.max_drop, *scored)
    assert request.min_output_qsnr is not None
    return search.to_quality(request.min_output_qsnr)


def _split(context: ModelContext, large: bool) -> DataSplit:
    data = context.data
    most = _MOST_VALIDATED * data.samples // len(data)
    validation = min(max(round(data.samples * _VALIDATION_SHARE), 1), most)
    split = context.holdout.split(data, round(data.samples * _HELD_OUT_SHARE), validation)
    fit, judging = split.fit, split.validation
    if context.language:
        # A decoding step adds one vector to each Hessian, and a whole cache to the memory.
        fit, judging = (part.subset(part.stream_starts) for part in (fit, judging))
    return replace(
        split, fit=fit, validation=thinned(judging, _LARGE_VALIDATED) if large else judging
    )


def _data_notes(data: Dataset, split: DataSplit) -> list[str]:
    if split.held_out is None:
        return [
            "The data cannot be divided, so the search and the reported quality share it, and "
            "other data will do worse. Pass more samples."
        ]
    few = (
        f"With only {data.samples} samples, both the search and its figures are rough. "
        "64 or more work well."
    )
    return [few] if data.samples < _FEW_SAMPLES else []


class _BudgetSearch:
    def __init__(
        self,
        context: ModelContext,
        source: ir.Model,
        weights: Sequence[Weight],
        request: CompressionRequest,
        output: Sequence[str],
    ) -> None:
        self._context, self._source, self._weights = context, source, weights
        self._request, self._output = request, output
        self._large = is_large(source)
        self._split = _split(context, self._large) if context.has_data else None
        self._notes = [_NO_DATA] if self._split is None else _data_notes(context.data, self._split)
        observable = () if self._split is None else context.reference.stage
        sites = [site_of(weight, observable) for weight in weights]
        self._biases = find_biases(sites, request.excluded)
        self._evaluator: WeightEvaluator | None = None
        if self._split is not None:
            names = [weight.name for weight in weights]
            names += [bias.name for bias in self._biases.values()]
            evaluator = search_evaluator(context)
            if not output and request.min_output_qsnr is None:
                evaluator = Objective(context, automatic=True).evaluator
            self._evaluator = WeightEvaluator(evaluator, source, names, self._split.validation)
        hessians, workers = SiteHessians(context, self._split), context.runtime.workers
        self._table = RateDistortionTable(
            sites, hessians, self._evaluator, request, workers, self._large
        )

    def to_size(self, budget: int) -> CompressionPlan:
        """The least noise in a file of at most `budget` bytes."""
        table = self._table
        fixed = max(self._context.loaded.size - sum(w.array.nbytes for w in self._weights), 0)
        bits = 8 * (budget - fixed) / max(sum(w.array.size for w in self._weights), 1)
        table.survey(float(np.clip(bits, *_SURVEY_BITS)))
        attempt = self._attempt(table.allocator().within(budget - fixed))
        best, room = attempt, math.inf
        for turn in range(4 * _ROUNDS):
            allocator = table.allocator()
            wish = budget - self._fixed(attempt)
            over = attempt.compressed.size - budget
            # While nothing has fitted, aim ever lower: the bytes that tensors share vary a little.
            room = min(wish, room - over * 2**turn / 64) if best.compressed.size > budget else wish
            picks = allocator.within(room)
            if picks != attempt.picks:
                attempt = self._attempt(picks)
                best = min(best, attempt, key=partial(self._rank, budget=budget))
            elif over <= 0 or picks == allocator.smallest:
                break
            close = _CLOSE_SIZE[self._large] * budget <= attempt.compressed.size <= budget
            if best.compressed.size <= budget and (close or turn >= _ROUNDS):
                break
        if best.compressed.size <= budget:
            best = self._fitted_within(best, budget)
        missed = None
        if best.compressed.size > budget:
            missed = (
                f"the smallest file has {best.compressed.size:,} bytes, and --max-size allows "
                f"{budget:,}. Allow more{'' if self._request.archive else ', or write a .qnz'}."
            )
        return replace(self._plan(best, self._confirm(best)), max_size=budget, missed=missed)

    def _fitted_within(self, alone: _Attempt, budget: int) -> _Attempt:
        """The better of an attempt and its fitted form."""
        if self._coding is None or not self._compounds(noise := self._measured(alone).noise):
            return alone
        room = budget - self._fixed(alone)
        for turn in range(_FITTED_ROUNDS):
            attempt = self._attempt(alone.picks, fitted=True, room=room)
            if (over := attempt.compressed.size - budget) <= 0:
                return attempt if self._measured(attempt).noise < noise else alone
            room -= over + budget * _SPARE_SIZE * 2**turn
        return alone

    @cached_property
    def _coding(self) -> FittedCoding | None:
        """None without separate samples to choose each ridge on, or without a layer to fit."""
        split = self._split
        if split is None or split.validation is split.fit:
            return None
        coding = FittedCoding(self._context, self._source, self._table.sites, self._biases, split)
        return coding if len(coding.order) > 1 else None

    @staticmethod
    def _compounds(noise: float) -> bool:
        return qsnr_of(1, noise) < _FITTED_BELOW

    def _measured(self, attempt: _Attempt) -> Evaluation:
        """On the validation samples."""
        assert self._evaluator is not None
        decoded = {name: coded.decode() for name, coded in attempt.compressed.coded.items()}
        return self._evaluator.measure({**decoded, **attempt.biases})

    def _rank(self, attempt: _Attempt, budget: int) -> tuple[int, float]:
        return max(attempt.compressed.size - budget, 0), self._estimate(attempt)

    def to_quality(self, target: float) -> CompressionPlan:
        """The smallest file whose worst output reaches `target` dB."""
        table = self._table
        table.survey(_USUAL_BITS)
        aim = target
        for retry in range(_ROUNDS):
            attempt = self._reach(aim)
            if attempt.compressed.size >= self._context.loaded.size:  # decoders outweigh the gain
                lossless = self._attempt(table.allocator().reaching(0))
                attempt = min(attempt, lossless, key=lambda a: a.compressed.size)
            confirmed = self._confirm(attempt)
            assert confirmed is not None
            verdict, rows = confirmed[1], confirmed[0].rows()
            failure = gate_failure(verdict, rows, target)
            if failure is None or verdict.fault is not None or not attempt.fits:
                break
            figures = [row.qsnr for row in rows if row.name not in verdict.selected]
            reached = min((x for x in (*figures, verdict.qsnr) if x is not None), default=target)
            lacking = target - reached if reached < target else _UNKNOWN_GAP
            aim += lacking + _CLOSE_DECIBELS * 2**retry if reached > 0 else 10
        if retry:
            self._notes.append(_RAISED.format(aim))
        missed = None
        if failure is not None:
            missed = failure + ("" if verdict.fault else " Lower the target.")
        elif not attempt.fits:
            missed = f"no smaller file still has {target:g} dB. Lower the target."
        return replace(self._plan(attempt, confirmed), missed=missed)

    def to_drop(self, max_drop: float, task: Task, metric: str | Metric | None) -> CompressionPlan:
        """The smallest file that is not broken, and whose metric worsens by at most `max_drop`."""
        table, split = self._table, self._split
        assert split is not None

        def at(decibels: float) -> _Attempt:
            return self._attempt(table.allocator().reaching(10 ** (-decibels / 10)))

        def judged(attempt: _Attempt, data: Dataset) -> tuple[Evaluation, Verdict, Score, bool]:
            evaluation, verdict = attempt.compressed.measure(
                self._context, self._output, data, task
            )
            assert evaluation.task is not None
            score = evaluation.task.metrics(metric)[0].score()
            return evaluation, verdict, score, score.within(max_drop) and verdict.grade != "broken"

        table.survey(_USUAL_BITS)
        low, high = _DROP_DECIBELS
        while high - low > 1:
            attempt = at(middle := (low + high) / 2)
            passes = all(judged(attempt, data)[-1] for data in (split.validation, split.fit))
            low, high = (low, middle) if passes else (middle, high)
        for retry in range(_ROUNDS + 1):
            attempt = at(high + 2**retry - 1)
            evaluation, verdict, score, passes = judged(attempt, split.held_out or split.fit)
            if passes or not attempt.fits:
                break
        if retry:
            self._notes.append(_RAISED.format(high + 2**retry - 1))
        missed = None
        if not (passes and attempt.fits):
            missed = f"no smaller file keeps {score.name} within {max_drop:g}. Allow a larger drop."
        return replace(self._plan(attempt, (evaluation, verdict)), missed=missed, score=score)

    def _reach(self, target: float) -> _Attempt:
        """The smallest attempt that passes on the validation samples, with a margin for others."""
        allowed = 10 ** (-target / 10)
        passed, last = self._passing(target, allowed, fitted=False)
        best = min(passed or [last], key=lambda a: a.compressed.size)
        if passed and self._compounds(allowed) and self._coding is not None:
            passed += self._passing(target, _USUAL_FIT * self._estimate(best), fitted=True)[0]
        return min(passed or [last], key=lambda a: a.compressed.size)

    def _passing(
        self, target: float, allowed: float, *, fitted: bool
    ) -> tuple[list[_Attempt], _Attempt]:
        """The attempts that pass, in a search that starts from an estimated noise, and the last."""
        tried = []
        passed: list[_Attempt] = []
        for turn in range(_FITTED_ROUNDS if fitted else 4 * _ROUNDS):
            picks = self._table.allocator().reaching(allowed)
            if passed and (picks in tried or turn >= _ROUNDS):
                break
            tried.append(picks)
            attempt = self._attempt(picks, fitted=fitted)
            noise = self._measured(attempt)
            margin = float(np.clip(20 * math.log10(1 + noise.standard_error), *_MARGIN_DECIBELS))
            spare = qsnr_of(1, noise.worst_noise) - target - margin
            if spare >= 0:
                passed.append(attempt)
                if spare < (_CLOSE_FITTED if fitted else _CLOSE_DECIBELS) or math.isinf(spare):
                    break
            push = _CLOSE_DECIBELS / 2 * (4 if fitted else 1 if passed else 2**turn)
            allowed = self._estimate(attempt) * 10 ** ((spare - push) / 10)
        return passed, attempt

    def _attempt(
        self, picks: Sequence[int], *, fitted: bool = False, room: float | None = None
    ) -> _Attempt:
        coding = self._coding if fitted else None
        biases: dict[str, Array] = {}
        if coding is None:
            fits = self._table.code(picks)
        else:
            picks, fits, biases = self._table.code_in_turn(picks, coding, room)
        coded = {self._weights[index].name: fit.coded for index, fit in fits.items()}
        compressed = CompressedModel(
            with_constants(self._source, biases), coded, self._request.archive
        )
        return _Attempt(picks, fits, compressed, coding.order if coding else (), biases)

    def _estimate(self, attempt: _Attempt) -> float:
        return self._table.allocator().total(attempt.picks)[1]

    def _fixed(self, attempt: _Attempt) -> float:
        """The bytes of the file that are in no tensor's option."""
        return attempt.compressed.size - self._table.allocator().total(attempt.picks)[0]

    def _confirm(self, attempt: _Attempt) -> tuple[Evaluation, Verdict] | None:
        if self._split is None:
            return None
        data = self._split.held_out or self._split.fit
        return attempt.compressed.measure(self._context, self._output, data)

    def _plan(
        self, attempt: _Attempt, confirmation: tuple[Evaluation, Verdict] | None
    ) -> CompressionPlan:
        confirmed, verdict = confirmation or (None, Verdict(reason=NO_DATA))
        table, split, choices = self._table, self._split, {}
        for index, options in enumerate(table.options):
            option, fit = options[attempt.picks[index]], attempt.fits.get(index)
            if fit is None or option.encoding is None:
                shrinks = any(other.nbytes < option.nbytes for other in options)
                choice = TensorChoice(skipped="worth its bytes in float" if shrinks else NO_SHRINK)
            else:
                is_measured = split is not None and index not in table.unreached
                qsnr = qsnr_of(1, option.noise) if is_measured else None
                method = method_of(option.encoding, fit.coded)
                if index in attempt.fitted and option.encoding.config is not None:
                    method += ("fitted to its input",)
                choice = TensorChoice(fit, method=method, output_qsnr=qsnr)
            choices[self._weights[index].name] = choice
        if table.unreached:
            names = listing((self._weights[index].name for index in sorted(table.unreached)), 3)
            self._notes.append(
                f"On this data the outputs do not depend on {names}. They got about as many "
                "bits as the other tensors."
            )
        samples = (split.held_out or split.fit).samples if split else 0
        return CompressionPlan(
            choices=choices,
            compressed=attempt.compressed,
            evaluation=confirmed,
            verdict=replace(verdict, unseen=verdict.unseen and bool(split and split.held_out)),
            samples=samples,
            search_samples=self._context.data.samples - samples if split and split.held_out else 0,
            curve=self._curve(attempt, confirmed.qsnr if confirmed else None),
            curve_of="output" if split else "weights",
            notes=self._notes,
        )

    def _curve(self, attempt: _Attempt, measured: float | None) -> list[CurvePoint]:
        """The tensors' noises added up at each size, and shifted to pass through the result."""
        allocator, fixed = self._table.allocator(), self._fixed(attempt)
        count = len(self._weights) if self._split is None else 1  # their mean, not their sum
        shift = 0.0 if measured is None else measured - qsnr_of(count, self._estimate(attempt))
        shift = shift if math.isfinite(shift) else 0.0
        least, most = (allocator.total(allocator.within(size))[0] for size in (0, math.inf))
        sizes = np.geomspace(least + 1, most + 1, _CURVE_POINTS)
        totals = [allocator.total(allocator.within(size)) for size in sizes]
        points: list[CurvePoint] = []
        for size, noise in sorted([*totals, allocator.total(attempt.picks)]):
            point = CurvePoint(bytes=round(size + fixed), qsnr=qsnr_of(count, noise) + shift)
            if noise and (not points or point.qsnr > points[-1].qsnr):
                points.append(point)
        return points
