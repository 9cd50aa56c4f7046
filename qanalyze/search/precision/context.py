"""What every step of the search works with: the data in parts, the target, and the models tried."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qanalyze.algorithms.pipeline import Pipeline
from qanalyze.algorithms.trials import QUICK_SCREEN_WORK, SCREEN_WORK, RecipeTrials
from qanalyze.calibration.ranges import TensorRange
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import DataSplit
from qanalyze.evaluate.evaluation import Evaluation, least
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.grading import lacking_decibels
from qanalyze.evaluate.recognition import reading_of
from qanalyze.evaluate.tasks.task import Metric
from qanalyze.evaluate.verdict import Judge, with_visible
from qanalyze.quant.plan import QuantPlan
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Range, Recipe
from qanalyze.results.figures import OutputRow
from qanalyze.results.steps import Action, Change
from qanalyze.results.tune import Quality
from qanalyze.results.verdict import Verdict, disagreement
from qanalyze.search.precision.target import QualityTarget

_HELD_OUT_EVERY = 4
_LEAST_SEARCHED, _MOST_SEARCHED = 8, 512
_LEAST_SPARE, _MOST_SPARE = 4, 24


@dataclass(frozen=True, eq=False)
class ScoredRecipe:
    """A complete recipe, with its figures on the search samples."""

    action: Action
    recipe: Recipe
    plan: QuantPlan
    changes: tuple[Change, ...]
    evaluation: Evaluation
    quality: Quality
    cost: float
    weight_bytes: int

    @cached_property
    def noise(self) -> float:
        return self.evaluation.noise


def split_for_tuning(context: ModelContext) -> DataSplit:
    """Three samples in four to search on, up to a limit. The rest are held out."""
    count = context.data.samples
    return context.holdout.split(
        context.data, max(count - _MOST_SEARCHED, count // _HELD_OUT_EVERY)
    )


def calibration_for_tuning(context: ModelContext) -> Dataset:
    """The samples that set the ranges."""
    return split_for_tuning(context).fit if context.calib is context.data else context.calib


def _untrained(data: Dataset, trained: Dataset | None) -> Dataset:
    """GPTQ has fitted the weights to some samples, on which every model looks better than it is."""
    if trained is None or trained.whole is not data.whole:
        return data
    rest = np.setdiff1d(data.sample_positions, trained.sample_positions)
    return data.select(rest) if len(rest) >= _LEAST_SEARCHED else data


class TuningContext(RecipeTrials):
    """Trials with a target, and a record of every whole model that was measured."""

    def __init__(
        self,
        evaluator: Evaluator,
        made: Pipeline,
        target: QualityTarget,
        metric: str | Metric | None,
        output: str | Sequence[str] | None,
    ) -> None:
        """`made` is the start, and `output` the user's `--output`."""
        context, self.made = evaluator.context, made
        split, calib = split_for_tuning(context), calibration_for_tuning(context)
        recipe = replace(made.recipe, seen=context.holdout.seen(made.recipe.seen, split.fit))
        self.decision, self.reported = reading_of(context).decision, context.outputs(output)
        data = split.fit if evaluator.task else _untrained(split.fit, made.trained_on)
        effort = SCREEN_WORK if made.trained_on is None else QUICK_SCREEN_WORK
        super().__init__(evaluator, recipe, data, Simulator(context, recipe, calib), effort=effort)
        self.held_out, self.target, self._metric = split.held_out, target, metric
        self.tried: list[ScoredRecipe] = []
        self.start = self._record(
            "start", self.first_recipe, self.first_plan, made.changes, self.first_evaluation
        )
        spare = round(effort / (self.work * self.data.samples))
        self.spare_trials = min(max(spare, _LEAST_SPARE), _MOST_SPARE)
        """How many whole models are worth measuring just to trim the cost."""

    def judge(self, recipe: Recipe, action: Action, changes: Sequence[Change]) -> ScoredRecipe:
        """Calibrate what a recipe lacks, and measure it on the search samples."""
        recipe, plan = self.complete(recipe)
        return self._record(action, recipe, plan, changes, self.measure(recipe, plan))

    def ranges(self, tensors: Iterable[str]) -> dict[str, Range]:
        """The ranges that clip nothing in the calibration data."""
        found = self.simulator.calibration.gather(map(TensorRange, tensors), check=self.check)
        return {statistic.tensor: sums.range for statistic, sums in found.items()}

    def evaluate_held_out(self, candidate: ScoredRecipe) -> Quality:
        """A candidate's figures on the held-out samples, without building its whole model."""
        self.use(candidate.recipe)
        data = self.held_out or self.data
        return self.quality(self.measure(candidate.recipe, candidate.plan, data), data)

    def quality(self, evaluation: Evaluation, data: Dataset) -> Quality:
        """The figures that a target reads."""
        scores = evaluation.task
        drop = None if scores is None else scores.metrics(self._metric)[0].score().drop
        return Quality(
            samples=data.samples,
            output_qsnr=evaluation.qsnr,
            cos=evaluation.cos,
            drop=drop,
            worst_qsnr=evaluation.worst_deciding if self.target.good else evaluation.worst,
        )

    def _record(
        self,
        action: Action,
        recipe: Recipe,
        plan: QuantPlan,
        changes: Sequence[Change],
        evaluation: Evaluation,
    ) -> ScoredRecipe:
        quality, evaluation = self.quality(evaluation, self.data), replace(evaluation, task=None)
        cost, size = self.costs.cost(plan), self.costs.weight_bytes(plan, self.first_plan)
        self.tried.append(
            ScoredRecipe(action, recipe, plan, tuple(changes), evaluation, quality, cost, size)
        )
        return self.tried[-1]


@dataclass(frozen=True)
class Confirmation:
    """The figures of a whole model on one part of the data."""

    quality: Quality
    at_worst: Quality
    """Each figure as it is with or without onnxruntime's optimisations, whichever is worse."""
    outputs: list[OutputRow]
    verdict: Verdict
    fault: str | None
    """Why the target is missed whatever the figures: the model fails, or its answers differ."""
    notes: list[str]
    lacking: float
    """The dB by which the noise must still fall. 0 or less if there is room."""


class FinalModel:
    """The model of a candidate, as it would be written."""

    def __init__(self, tuning: TuningContext, candidate: ScoredRecipe) -> None:
        self._tuning, self.candidate = tuning, candidate
        context = tuning.context
        self.simulation = tuning.simulator_for(candidate.recipe).simulate(candidate.recipe)
        self._model = with_visible(context, self.simulation.loaded, tuning.reported)

    @cached_property
    def searched(self) -> Confirmation:
        """On the search samples."""
        return self._measure(self._tuning.data)

    @cached_property
    def confirmed(self) -> Confirmation:
        """On the held-out samples, if there are any."""
        held_out = self._tuning.held_out
        return self.searched if held_out is None else self._measure(held_out)

    @property
    def missed(self) -> Confirmation | None:
        """The part of the data on which it misses the target, if there is one."""
        for part in ("confirmed", "searched"):
            found: Confirmation = getattr(self, part)
            target = self._tuning.target
            if found.fault or not (
                found.lacking <= 0 if target.good else target.met(found.at_worst)
            ):
                return found
        return None

    def _measure(self, data: Dataset) -> Confirmation:
        tuning, search = self._tuning, self._tuning.evaluator
        decision, task, is_final = tuning.decision, search.task, data is (tuning.held_out or data)
        judge = Judge(tuning.context, self._model, on_vendor=is_final)
        evaluator = Evaluator(tuning.context, tuning.reported, task, ordered=decision.ordered)
        evaluation, verdict = judge.measure(evaluator, self._model, data, label="Confirming")
        rows, evaluation = evaluation.rows(), replace(evaluation, floats=search.floats)
        plain, fast = (tuning.quality(e, data) for e in (evaluation, evaluation.optimized()))
        qsnrs = [plain.output_qsnr, fast.output_qsnr] if search.floats else []
        cosines = [plain.cos, fast.cos] if search.floats else [self.candidate.quality.cos]
        quality = replace(
            plain,
            qsnr_optimized=fast.output_qsnr,
            cos_optimized=fast.cos,
            worst_qsnr=verdict.qsnr if tuning.target.good else least([*qsnrs, verdict.qsnr]),
        )
        drop = None if plain.drop is None or fast.drop is None else max(plain.drop, fast.drop)
        fault = verdict.fault
        if tuning.target.min_output_qsnr is not None or task is not None:
            scored = task and tuning.target.min_output_qsnr is None
            apart = [*task.outputs, *decision.decided_with(task.output)] if task and scored else ()
            fault = fault or disagreement(verdict, rows, apart)
        at_worst = replace(quality, cos=least(cosines), drop=drop)
        lacking = tuning.target.shortfall(at_worst)
        if tuning.target.good:
            # The search samples can refute a model, but only the others need to prove it.
            is_enough = verdict.looks_good and not is_final
            lacking = 0.0 if is_enough else lacking_decibels(verdict)
        return Confirmation(quality, at_worst, rows, verdict, fault, evaluation.notes, lacking)
