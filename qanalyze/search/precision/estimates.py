"""What each level of each node is expected to gain and to cost, and so which to raise first.

The gain is the noise that the level removes from the output. The price is the share that it adds
to the model's time, which `latency.py` measures for each node alone, or else to its cost. The share
that it adds to the weights' size is part of the price too: in full beside time and for an embedding
table, and otherwise only enough to break ties.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qanalyze.algorithms.trials import sharing_groups
from qanalyze.evaluate.cost import stored_bits
from qanalyze.greedy import Upgrade, best_upgrades
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.recipes.formats import FLOAT
from qanalyze.search.precision.context import ScoredRecipe, TuningContext
from qanalyze.search.precision.latency import node_times
from qanalyze.search.precision.levels import (
    DYNAMIC,
    START,
    Level,
    activation_format,
    levels_of,
    noise_left,
    runnable,
)

_TIE = 1e-4
"""What cost counts for when size is minimized."""
_SIZE_WEIGHT = 0.3
"""Gains are estimates, so raises of about the same worth tie, and the smaller one goes first."""
_LEAST_NOISE = 1e-15
"""Even a node that showed no noise can be raised in the end."""
_LEAST_PART = 0.03
_LEAST_PRICE, _LEAST_SLOWDOWN = 1e-12, 0.05
"""A node that is faster alone when raised still costs a little: it may break up a chain."""


@dataclass(frozen=True)
class LevelEstimate:
    """What a level is expected to leave of a node's noise, and its price over the start."""

    noise: float
    price: float


LevelEstimates = Mapping[str, Mapping[Level, LevelEstimate]]
"""For each node, or first of several that rise together, its levels. START is among them."""
State = Mapping[str, Level]
"""The nodes that are not at START."""


def noise_of(estimates: LevelEstimates, state: State) -> float:
    """The noise that is expected of a state."""
    return sum(by_level[state.get(name, START)].noise for name, by_level in estimates.items())


def price_of(estimates: LevelEstimates, state: State) -> float:
    """The price of a state."""
    return sum(estimates[name][level].price for name, level in state.items())


def raise_order(
    estimates: LevelEstimates, state: State, ceiling: float = math.inf
) -> Sequence[State]:
    """States that follow from `state`, each one raise dearer, for less than `ceiling`."""
    states = [state]

    def offers(name: str) -> Iterator[Upgrade[tuple[str, Level]]]:
        now = estimates[name][states[-1].get(name, START)]
        for level, estimate in estimates[name].items():
            if estimate.price > now.price:
                yield Upgrade((name, level), now.noise - estimate.noise, estimate.price - now.price)

    for upgrade in best_upgrades(sorted(estimates), offers, ceiling - price_of(estimates, state)):
        states.append({**states[-1], upgrade.choice[0]: upgrade.choice[1]})
    return states[1:]


def steps_back(estimates: LevelEstimates, state: State) -> list[tuple[str, Level]]:
    """Every way to lower one node, the greatest saving first."""
    savings = {
        (name, lower): estimates[name][level].price - estimate.price
        for name, level in state.items()
        for lower, estimate in estimates[name].items()
    }
    return sorted((key for key in savings if savings[key] > 0), key=lambda key: -savings[key])


class _Noise(NamedTuple):
    weights: float
    inputs: float
    output: float
    dynamic: float
    """Of its inputs, under dynamic ranges."""


class PrecisionCosts:
    """The noise and price of each level of each node. Nodes that share a weight rise together."""

    def __init__(
        self, tuning: TuningContext, base: ScoredRecipe, allow: Sequence[str], minimize: str
    ) -> None:
        self._tuning, self._allow, self._minimize = tuning, allow, minimize
        self._noises: dict[str, _Noise] = {}
        self._times: dict[tuple[str, Level], float] = {}
        self._time = 0.0
        tuning.use(base.recipe)
        fused = base.recipe.placement != "plain"
        parts = {unit.name: unit for unit in tuning.reaching_units(base.plan)}
        # Between two integer kernels, a quantizer goes only if both do.
        parts |= {unit.name: unit for unit in base.plan.units if fused and unit.name in parts}
        groups = sharing_groups(
            tuning.simulator, [unit for unit in base.plan.units if unit.name in parts]
        )
        self.base, self.groups = base, {group[0].name: group for group in groups}
        levels = {
            name: levels_of(
                group,
                self._allow,
                has_output=any(parts[u.name].outputs for u in group),
                fused=fused,
            )
            for name, group in self.groups.items()
        }
        levels = {name: runnable(higher, base.recipe) for name, higher in levels.items()}
        levels = levels if any(levels.values()) else {}
        if levels:
            dynamic = (name for name in levels if Level(activations=DYNAMIC) in levels[name])
            names = {unit.name for name in dynamic for unit in self.groups[name]}
            self._measure(list(parts.values()), names)
        if self._minimize == "latency":
            timed = [
                (u, levels[name]) for name in levels for u in self.groups[name] if u.quantizers
            ]
            self._times = node_times(tuning, base.recipe, timed) if timed else {}
            self._time = sum(self._times[unit.name, START] for unit, _ in timed)
        self.estimates = {
            name: {level: self._estimate(self.groups[name], level) for level in (START, *higher)}
            for name, higher in levels.items()
        }

    def _measure(self, units: Sequence[NodeQuantConfig], dynamic: Collection[str]) -> None:
        """Split each unit's noise among its weights, its inputs and its output."""
        tuning, recipe = self._tuning, self.base.recipe
        tuning.ranges(quantizer.tensor for quantizer in self.base.plan.quantizers)  # in one pass
        whole = tuning.each_alone(units, recipe, "Quantizing each node alone")
        bare = [replace(unit, inputs={}, outputs=[]) for unit in units if unit.weights]
        corrected = [unit for unit in bare if unit.name in recipe.bias_corrections]
        # A node with float activations needs only the part of its correction that its weights do.
        corrections = tuning.made.refitted(recipe, corrected).bias_corrections
        recipe = replace(recipe, bias_corrections=corrections)
        weights = tuning.each_alone(bare, recipe, "Quantizing each weight alone")
        ends = [replace(unit, inputs={}, weights={}) for unit in units if unit.outputs]
        outputs = tuning.each_alone(ends, recipe, "Quantizing each output alone")
        moved = [Level(FLOAT, DYNAMIC).of(unit) for unit in units if unit.name in dynamic]
        changing = tuning.each_alone(moved, recipe, "Trying dynamic ranges")
        for unit in units:
            name, total = unit.name, whole[unit.name] + _LEAST_NOISE
            first, last = (
                part[name] + _LEAST_NOISE if name in part else 0 for part in (weights, outputs)
            )
            rest = max(total - first - last, _LEAST_PART * total) if unit.inputs else 0
            self._noises[name] = _Noise(first, rest, last, changing.get(name, rest))

    def _estimate(self, group: Sequence[NodeQuantConfig], level: Level) -> LevelEstimate:
        costs, noise, cost, bits = self._tuning.costs, 0.0, 0.0, 0.0
        for unit in group:
            weights, measured = unit.formats[0], self._noises[unit.name]
            noise += measured.weights * noise_left(weights, level.weights)
            of_activations = measured.inputs + (0 if level.float_output else measured.output)
            of_activations *= noise_left(activation_format(unit), level.activations)
            noise += measured.dynamic if level.activations == DYNAMIC else of_activations
            cost += self._added(unit, level)
            values = sum(costs.weight_values(unit.name, index) for index in unit.weights)
            wider = stored_bits(level.weights or weights) - stored_bits(weights)
            bits = max(bits, values * wider)
        size = bits / 8 / max(self.base.weight_bytes, 1)
        if self._minimize == "size":
            return LevelEstimate(noise, size + _TIE * cost)
        # A table multiplies nothing. Were its bytes not charged, each would end up in float.
        in_full = self._minimize == "latency" or not any(costs.macs[unit.name] for unit in group)
        return LevelEstimate(noise, cost + (size if in_full else _SIZE_WEIGHT * size))

    def _added(self, unit: NodeQuantConfig, level: Level) -> float:
        """What a level adds to the time or to the cost, as a share of all nodes'."""
        if self._minimize != "latency":
            added = self._cost(unit, level) - self._cost(unit, START)
            return max(added / max(self.base.cost, 1), 0 if level == START else _LEAST_PRICE)
        if level == START or not 0 < self._time < math.inf or not unit.quantizers:
            return 0.0 if level == START else _LEAST_PRICE
        before, after = (self._times[unit.name, each] for each in (START, level))
        return max(after - before, _LEAST_SLOWDOWN * after) / self._time

    def _cost(self, unit: NodeQuantConfig, level: Level) -> float:
        """With a little for each bit of the output, so that no raise is quite free."""
        costs = self._tuning.costs
        weights = (level.weights or unit.formats[0]).bits
        activations = (level.activations or activation_format(unit)).bits
        operands = [weights] * len(unit.weights) + [activations] * len(unit.inputs) + [32, 32]
        written = (32 if level.float_output else activations) * (costs.elements[unit.name] + 1)
        return costs.macs[unit.name] * operands[0] * operands[1] + written
