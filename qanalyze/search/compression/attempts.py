"""What the searches for a size and for a quality share: the samples, the options, and attempts.

An attempt picks one option of each tensor, and really codes them. `budget.py` lists the steps.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.fitting import Fit
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import DataSplit, thinned
from qanalyze.errors import listing
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.objectives import Objective, search_evaluator
from qanalyze.evaluate.verdict import NO_DATA
from qanalyze.graph.weights import is_large
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.results.compress import CurvePoint
from qanalyze.results.verdict import Verdict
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

ROUNDS = 6
FITTED_ROUNDS = 2  # The most attempts that fit each layer to its input. Each takes a sweep.
# In dB. Above this QSNR errors hardly compound, so the fit is not worth its time.
_FITTED_BELOW = 25.0
_CURVE_POINTS = 48
_HELD_OUT_SHARE = 1 / 8  # of the samples, for the reported figures
_VALIDATION_SHARE = 3 / 16  # of the samples, for judging the options
# In batches. Each runs several times for every tensor, and its outputs are held in memory.
_MOST_VALIDATED = 32
_LARGE_VALIDATED = 4
_FEW_SAMPLES = 16
_NO_DATA = (
    "Without --data the bits were allocated by each weight's own error, which says little about "
    "the output. Pass samples with --data."
)


@dataclass(frozen=True)
class Attempt:
    """One option of each tensor, with the tensors actually coded rather than estimated."""

    picks: Sequence[int]
    fits: dict[int, Fit]
    compressed: CompressedModel
    fitted: Collection[int] = ()
    """The tensors that were fitted to their compressed input."""
    biases: Mapping[str, Array] = field(default_factory=dict)
    """The new values of the biases that the fit has changed."""


def compounds(noise: float) -> bool:
    """Whether errors of this size add up enough for a fit of each layer to pay."""
    return qsnr_of(1, noise) < _FITTED_BELOW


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


class Attempts:
    """Codes, measures and reports the choices of one search."""

    def __init__(
        self,
        context: ModelContext,
        source: ir.Model,
        weights: Sequence[Weight],
        request: CompressionRequest,
        output: Sequence[str],
    ) -> None:
        self.context, self._source, self.weights = context, source, weights
        self.request, self.output = request, output
        self.large = is_large(source)
        self.split = _split(context, self.large) if context.has_data else None
        self.notes = [_NO_DATA] if self.split is None else _data_notes(context.data, self.split)
        observable = () if self.split is None else context.reference.stage
        sites = [site_of(weight, observable) for weight in weights]
        self._biases = find_biases(sites, request.excluded)
        self._evaluator: WeightEvaluator | None = None
        if self.split is not None:
            names = [weight.name for weight in weights]
            names += [bias.name for bias in self._biases.values()]
            evaluator = search_evaluator(context)
            if not output and request.min_output_qsnr is None:
                evaluator = Objective(context, automatic=True).evaluator
            self._evaluator = WeightEvaluator(evaluator, source, names, self.split.validation)
        hessians, workers = SiteHessians(context, self.split), context.runtime.workers
        self.table = RateDistortionTable(
            sites, hessians, self._evaluator, request, workers, self.large
        )

    @property
    def can_validate(self) -> bool:
        """Whether some samples are set apart to judge the options."""
        return self.split is not None and self.split.validation is not self.split.fit

    @cached_property
    def coding(self) -> FittedCoding | None:
        """The coder that fits each layer to its input.

        None without validation samples or layers.
        """
        split = self.split
        if split is None or not self.can_validate:
            return None
        coding = FittedCoding(self.context, self._source, self.table.sites, self._biases, split)
        return coding if len(coding.order) > 1 else None

    def measured(self, attempt: Attempt) -> Evaluation:
        """Measure an attempt on the validation samples."""
        assert self._evaluator is not None
        decoded = {name: coded.decode() for name, coded in attempt.compressed.coded.items()}
        return self._evaluator.measure({**decoded, **attempt.biases})

    def make(
        self, picks: Sequence[int], *, fitted: bool = False, room: float | None = None
    ) -> Attempt:
        """Code these picks. Fitted tensors may take other options, to stay in `room` bytes."""
        coding = self.coding if fitted else None
        biases: dict[str, Array] = {}
        if coding is None:
            fits = self.table.code(picks)
        else:
            picks, fits, biases = self.table.code_in_turn(picks, coding, room)
        coded = {self.weights[index].name: fit.coded for index, fit in fits.items()}
        compressed = CompressedModel(
            with_constants(self._source, biases), coded, self.request.archive
        )
        return Attempt(picks, fits, compressed, coding.order if coding else (), biases)

    def estimate(self, attempt: Attempt) -> float:
        """Estimate an attempt's output noise, as the sum of each tensor's own."""
        return self.table.allocator().total(attempt.picks)[1]

    def fixed(self, attempt: Attempt) -> float:
        """The bytes of an attempt's file that belong to no tensor's option."""
        return attempt.compressed.size - self.table.allocator().total(attempt.picks)[0]

    def confirm(self, attempt: Attempt) -> tuple[Evaluation, Verdict] | None:
        """Measure on the held-out samples. None without data."""
        if self.split is None:
            return None
        data = self.split.held_out or self.split.fit
        return attempt.compressed.measure(self.context, self.output, data)

    def plan(
        self, attempt: Attempt, confirmation: tuple[Evaluation, Verdict] | None
    ) -> CompressionPlan:
        """The result of a search that ends with this attempt."""
        confirmed, verdict = confirmation or (None, Verdict(reason=NO_DATA))
        table, split, choices = self.table, self.split, {}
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
            choices[self.weights[index].name] = choice
        if table.unreached:
            names = listing((self.weights[index].name for index in sorted(table.unreached)), 3)
            self.notes.append(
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
            search_samples=self.context.data.samples - samples if split and split.held_out else 0,
            curve=self._curve(attempt, confirmed.qsnr if confirmed else None),
            curve_of="output" if split else "weights",
            notes=self.notes,
        )

    def _curve(self, attempt: Attempt, measured: float | None) -> list[CurvePoint]:
        """The estimated QSNR at each size, shifted to pass through the measured result."""
        allocator, fixed = self.table.allocator(), self.fixed(attempt)
        # Without data the noises are each weight's own, so their mean is taken and not their sum.
        count = len(self.weights) if self.split is None else 1
        shift = 0.0 if measured is None else measured - qsnr_of(count, self.estimate(attempt))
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
