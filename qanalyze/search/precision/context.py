"""What every step of the search works with: the data in parts, the target, and the models tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qanalyze.algorithms.trials import SCREEN_WORK, RecipeTrials
from qanalyze.data import Dataset
from qanalyze.data.split import DataSplit
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.tasks.scores import task_metrics
from qanalyze.evaluate.tasks.task import Metric
from qanalyze.graph.traverse import name_of
from qanalyze.quant.placement import QuantPlan
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.tune import Action, Change, Quality
from qanalyze.rewrite.branches import inline_branches
from qanalyze.search.precision.target import QualityTarget, at_worst

_HELD_OUT_EVERY = 4
_MOST_SEARCHED = 512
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


def split_for_tuning(data: Dataset) -> DataSplit:
    """Three batches in four to search on, up to a limit. The rest are held out."""
    most = max(1, _MOST_SEARCHED * len(data) // data.samples)
    return DataSplit.of(data, max(len(data) - most, len(data) // _HELD_OUT_EVERY))


class TuningContext(RecipeTrials):
    """Trials with a target, and a record of every whole model that was measured."""

    def __init__(
        self,
        evaluator: Evaluator,
        recipe: Recipe,
        target: QualityTarget,
        metric: str | Metric | None,
    ) -> None:
        context = evaluator.context
        split = split_for_tuning(context.data)
        calib = split.fit if context.calib is context.data else context.calib
        super().__init__(evaluator, recipe, split.fit, calib)
        self.held_out, self.target, self._metric = split.held_out, target, metric
        self.tried: list[ScoredRecipe] = []
        self.start = self._record(
            "start", self.first_recipe, self.first_plan, (), self.first_evaluation
        )
        spare = round(SCREEN_WORK / (self.work * self.data.samples))
        self.spare_trials = min(max(spare, _LEAST_SPARE), _MOST_SPARE)
        """How many whole models are worth measuring just to trim the cost."""

    def judge(self, recipe: Recipe, action: Action, changes: Sequence[Change]) -> ScoredRecipe:
        """Calibrate what a recipe lacks, and measure it on the search samples."""
        recipe, plan = self.complete(recipe)
        return self._record(action, recipe, plan, changes, self.measure(recipe, plan))

    def evaluate_held_out(self, candidate: ScoredRecipe) -> Quality:
        """A candidate's figures on the held-out samples, without building its whole model."""
        self.use(candidate.recipe)
        data = self.held_out or self.data
        return self.quality(self.measure(candidate.recipe, candidate.plan, data), data)

    def quality(self, evaluation: Evaluation, data: Dataset) -> Quality:
        """The figures that a target reads."""
        scores = evaluation.task
        drop = None if scores is None else task_metrics(scores, self._metric)[0].score().drop
        return Quality(
            samples=data.samples, output_qsnr=evaluation.qsnr, cos=evaluation.cos, drop=drop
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


class FinalModel:
    """The model of a candidate, as it would be written."""

    def __init__(self, tuning: TuningContext, candidate: ScoredRecipe) -> None:
        self._tuning, self.candidate = tuning, candidate
        context = tuning.context
        self.simulation = tuning.simulator_for(candidate.recipe).simulate(candidate.recipe)
        model = self.simulation.model
        top = {name_of(value) for node in context.nested.graph for value in node.outputs}
        if not top.issuperset(tuning.evaluator.tensors):  # a branch hides its tensors
            model = inline_branches(model, context.branches)
        self._model = model

    @cached_property
    def searched(self) -> tuple[Quality, Evaluation]:
        """On the search samples."""
        return self._measure(self._tuning.data)

    @cached_property
    def confirmed(self) -> tuple[Quality, Evaluation]:
        """On the held-out samples, if there are any."""
        held_out = self._tuning.held_out
        return self.searched if held_out is None else self._measure(held_out)

    @property
    def figures_to_meet(self) -> list[Quality]:
        """The figures that decide whether it meets the target."""
        return [at_worst(self.confirmed[0]), at_worst(self.searched[0])]

    def _measure(self, data: Dataset) -> tuple[Quality, Evaluation]:
        evaluation = self._tuning.evaluator.measure(self._model, data, label="Confirming")
        quality, fast = self._tuning.quality(evaluation, data), evaluation.optimized()
        return replace(quality, qsnr_optimized=fast.qsnr, cos_optimized=fast.cos), evaluation
