"""The scheme that a search starts from."""

import math
from collections.abc import Sequence
from dataclasses import replace

from qanalyze.context.model import ModelContext
from qanalyze.data.split import thinned
from qanalyze.evaluate.cost import stored_bits
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe
from qanalyze.recipes.schemes import SCHEMES
from qanalyze.search.precision.context import split_for_tuning

_COMPARED_BATCHES = 16


def cheapest_start(
    context: ModelContext,
    recipe: Recipe,
    allow: Sequence[str],
    minimize: str,
    outputs: Sequence[str],
) -> Recipe:
    """`recipe` in the cheapest of its scheme and those allowed. Measuring breaks a tie."""
    if not isinstance(recipe.scheme, str):
        return recipe
    prices = {
        name: _price(name, minimize)
        for name in (recipe.scheme, *allow)
        if name == recipe.scheme or (name != "dynamic" and context.target.runs(SCHEMES[name]))
    }
    least = min(prices.values())
    tied = [replace(recipe, scheme=name) for name, price in prices.items() if price == least]
    if len(tied) == 1:
        return tied[0]
    search = split_for_tuning(context).fit
    simulator = Simulator(context, recipe, search if context.calib is context.data else None)
    data = thinned(search, _COMPARED_BATCHES)

    def quality(candidate: Recipe) -> float:
        qsnr = Evaluator(context, outputs).measure(simulator.simulate(candidate).loaded, data).qsnr
        return -math.inf if qsnr is None else qsnr

    return max(tied, key=quality)


def _price(name: str, minimize: str) -> tuple[float, float]:
    weights, activations = SCHEMES[name].weights, SCHEMES[name].activations
    size = stored_bits(weights)
    cost = weights.bits * activations.bits
    return (size, cost) if minimize == "size" else (cost, size)
