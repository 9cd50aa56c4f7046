"""What a step sees: the model as the earlier steps have left it, and the samples to learn from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from qanalyze.algorithms.layers import Layer, find_layers
from qanalyze.algorithms.sweep import Samples, Sweep
from qanalyze.algorithms.trials import RecipeTrials
from qanalyze.calibration.calibration import Calibration, Statistic
from qanalyze.calibration.ranges import TensorRange, ranges_after_dividing
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import at_most
from qanalyze.evaluate.cost import ComputeCosts, costs_of
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.objectives import Objective
from qanalyze.evaluate.variants import require_kept
from qanalyze.evaluate.verdict import with_visible
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe

_MEASURING_WORK = 1e10
"""Measuring one recipe should take about this many multiply-accumulates."""
Sums = dict[Statistic[Any], Any]
"""The result of each statistic."""


class FloatModel:
    """The float model with a recipe's adjustments applied, and its statistics on the samples."""

    def __init__(self, context: ModelContext, recipe: Recipe, samples: Samples) -> None:
        self.simulator = simulator = Simulator(context, recipe, samples.all)
        self.parts = [
            Calibration(simulator.reference, data, simulator.padding) for data in samples.parts
        ]
        self.sweep = Sweep(simulator, samples)

    def inherit(self, earlier: Self) -> None:
        """Reuse the statistics of the same model with fewer adjustments, to save a pass."""
        for part, known in zip(self.parts, earlier.parts, strict=True):
            part.adopt(known.known)
            part.adopt(ranges_after_dividing(known.known, self.simulator.divided))
        self.simulator.calibration.adopt(earlier.simulator.calibration.known)
        self.share_ranges()

    def share_ranges(self) -> None:
        """Merge the ranges from both parts of the samples, and give them to the simulator."""
        first, *others = (part.known for part in self.parts)
        ranges = [s for s in first if isinstance(s, TensorRange) and all(s in o for o in others)]
        self.simulator.calibration.join(self.parts, ranges)


@dataclass(frozen=True, eq=False)
class ModelState:
    """The model under one recipe. Its figures are measured when they are first asked for."""

    recipe: Recipe
    plan: QuantPlan
    samples: Samples
    objective: Objective
    _float_model: FloatModel

    @classmethod
    def first(cls, objective: Objective, recipe: Recipe, samples: Samples) -> Self:
        """The state before calibration. Its recipe may lack ranges, so it cannot be measured."""
        float_model = FloatModel(objective.context, recipe, samples)
        return cls(recipe, float_model.simulator.plan(recipe), samples, objective, float_model)

    def following(self, recipe: Recipe) -> Self:
        """Return the state for a changed recipe, after calibrating any range that it lacks."""
        float_model = self._float_model
        if recipe.adjustments != self.simulator.adjustments:
            float_model = FloatModel(self.context, recipe, self.samples)
            float_model.inherit(self._float_model)
        recipe, plan = float_model.simulator.complete(recipe)
        return replace(self, recipe=recipe, plan=plan, _float_model=float_model)

    @property
    def simulator(self) -> Simulator:
        return self._float_model.simulator

    @property
    def context(self) -> ModelContext:
        return self.simulator.context

    @property
    def sweep(self) -> Sweep:
        return self._float_model.sweep

    @property
    def costs(self) -> ComputeCosts:
        """The work of each node."""
        return costs_of(self.context, self.samples.all)

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers with integer weights, in the order of the graph."""
        return list(find_layers(self.simulator, self.plan))

    def layers_of(self, units: Iterable[NodeQuantConfig]) -> list[Layer]:
        """The layers among `units`, each in the formats that its unit has."""
        known = {layer.name: layer for layer in self.layers}
        integer = (u for u in units if 1 in u.weights and u.weights[1].type == "int")
        return [replace(known[unit.name], config=unit) for unit in integer if unit.name in known]

    def gather(self, statistics: Iterable[Statistic[Any]]) -> tuple[Sums, Sums]:
        """Statistics of the float model, on the training and on the validation samples."""
        wanted, check = list(statistics), self.samples.deadline.check
        found = [part.gather(wanted, check=check) for part in self._float_model.parts]
        self._float_model.share_ranges()
        return found[0], found[-1]

    def trials(self, data: Dataset) -> RecipeTrials:
        """Set up trials that measure the output noise of single nodes on `data`."""
        evaluator = self.objective.evaluator
        return RecipeTrials(evaluator, self.recipe, data, self.simulator, self.samples.deadline)

    @cached_property
    def evaluation(self) -> Evaluation:
        """Measure the quantized model on the validation samples, or on fewer if it is slow."""
        evaluator = self.objective.evaluator
        require_kept(self.simulator, self.plan, evaluator.names)
        model = self.simulator.simulate(self.recipe).with_float_names(evaluator.tensors)
        model = with_visible(self.context, model, evaluator.tensors)
        validation = self.samples.validation
        affordable = _MEASURING_WORK / (self.costs.work or 1)
        data = at_most(validation, max(affordable, validation.samples / 2, 2))
        return evaluator.measure(model, data, optimize=False, label="Measuring a candidate")

    def is_below(self, decibels: float) -> bool:
        """Whether the model's output QSNR is below `decibels`."""
        return self.evaluation.noise > 10 ** (-decibels / 10)
