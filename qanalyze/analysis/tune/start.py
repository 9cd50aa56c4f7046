"""Choosing the scheme to start from, when `--allow` lists one that is no dearer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from qanalyze.analysis.outputs import measure_outputs, worst_qsnr
from qanalyze.analysis.simulate import Simulator
from qanalyze.analysis.subject import Subject
from qanalyze.analysis.tune.cost import stored_bits
from qanalyze.analysis.tune.workshop import split, spread
from qanalyze.quant.recipe import Recipe
from qanalyze.quant.schemes import SCHEMES

_COMPARED_BATCHES = 16
_SCALE_BITS = 32


def cheapest_start(
    subject: Subject, recipe: Recipe, allow: Sequence[str], minimize: str, outputs: Sequence[str]
) -> Recipe:
    """`recipe` in the cheapest of its own scheme and those allowed. Measuring breaks a tie."""
    if not isinstance(recipe.scheme, str):
        return recipe
    prices = {name: _price(name, minimize) for name in (recipe.scheme, *allow)}
    least = min(prices.values())
    tied = [replace(recipe, scheme=name) for name, price in prices.items() if price == least]
    if len(tied) == 1:
        return tied[0]
    search = split(subject.data)[0]
    simulator = Simulator(subject, recipe, search if subject.calib is subject.data else None)
    data = search.subset(spread(len(search), _COMPARED_BATCHES))

    def quality(own: Recipe) -> float:
        qsnr = worst_qsnr(measure_outputs(subject, simulator.simulate(own).model, outputs, data)[0])
        return -math.inf if qsnr is None else qsnr

    return max(tied, key=quality)


def _price(name: str, minimize: str) -> tuple[float, float]:
    weights, activations = SCHEMES[name].weights, SCHEMES[name].activations
    size = stored_bits(weights) + _SCALE_BITS / (weights.block_size or math.inf)
    cost = weights.bits * activations.bits
    return (cost, size) if minimize == "cost" else (size, cost)
