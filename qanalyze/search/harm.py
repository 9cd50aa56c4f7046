"""Each node's harm to the deciding tensors: estimated for all, and measured for the worst."""

import math
from dataclasses import dataclass, replace

from qanalyze.algorithms.trials import RecipeTrials
from qanalyze.context.model import ModelContext
from qanalyze.data.split import thinned
from qanalyze.evaluate.cost import costs_of
from qanalyze.evaluate.objectives import deciding_evaluator
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe

_LEAST_BATCHES = 2  # bounds on the number of batches that `_WORK` gives
_MOST_BATCHES = 16
_WORK = 1e10
"""The batches that are screened have about this many multiply-accumulates together."""
_LEADERS = 8


@dataclass(frozen=True)
class Harm:
    """The harm that each node does. Every noise is relative to the signal."""

    noises: dict[str, float]
    """The output noise with only that node quantized, by node."""
    measured: set[str]
    work: dict[str, float]
    """Each node's share of the matrix work."""
    weights_share: float | None


def measure_harm(context: ModelContext, recipe: Recipe) -> Harm:
    """Measure the noise that each node causes alone. The recipe must have all its ranges."""
    first, macs = context.data.subset([0]), costs_of(context, context.fit).macs
    total = sum(macs.values())
    batches = int(min(max(_WORK / (total * first.samples + 1), _LEAST_BATCHES), _MOST_BATCHES))
    evaluator, data = deciding_evaluator(context), thinned(context.data, 2 * batches)
    # With unlimited effort, single nodes are tried on half of these samples.
    trials = RecipeTrials(evaluator, recipe, data, Simulator(context, recipe), effort=math.inf)
    recipe, plan, runner = trials.first_recipe, trials.first_plan, trials.runner
    units = [u for u in trials.reaching_units(plan) if u.weights or u.quantizers]
    noises = trials.estimate({unit.name: runner.variant([unit], recipe) for unit in units})
    measured = set(noises) if trials.measures_all(len(units)) else set()
    for count in (_LEADERS, _LEADERS // 2):
        leaders = set(sorted(noises, key=lambda name: -noises[name])[:count]) - measured
        chosen = [unit for unit in units if unit.name in leaders]
        noises |= trials.each_alone(chosen, recipe, "Weighing the worst nodes") if chosen else {}
        measured |= leaders
    weights = [replace(u, inputs={}, outputs=[]) for u in plan.units if u.weights]
    rounded = [replace(u, weights={}) for u in plan.units if u.quantizers]
    share: float | None = float(bool(weights))
    if weights and rounded and not context.runtime.low_memory:
        bare = replace(recipe, bias_corrections={})
        both = {"weights": runner.variant(weights, bare), "rest": runner.variant(rounded, bare)}
        parts = trials.screen(both, "Weighing the weights")
        share = parts["weights"] / (sum(parts.values()) or 1)
    elif weights and rounded:
        share = None
    return Harm(
        noises, measured, {name: count / (total or 1) for name, count in macs.items()}, share
    )
