"""Raising nodes until the target is met, and stepping back where a raise proves needless."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from qanalyze.analysis.tune.biases import measure_corrections
from qanalyze.analysis.tune.cost import stored_bits
from qanalyze.analysis.tune.ladder import Offer, State, ladder, noise_of, price_of, steps_back
from qanalyze.analysis.tune.levels import (
    START,
    Level,
    activation_format,
    levels_of,
    noise_left,
    raised_recipe,
    sharing_groups,
)
from qanalyze.analysis.tune.result import Action, Change
from qanalyze.analysis.tune.workshop import Candidate, Workshop
from qanalyze.quant.correct import BiasCorrection
from qanalyze.quant.formats import FLOAT
from qanalyze.quant.placement import Placed
from qanalyze.quant.recipe import Recipe

Gap = Callable[[Candidate], float]
"""The dB that a candidate lacks. It passes at 0 or less; infinity says only pass or fail."""

_TIE = 1e-4
"""What the other of cost and size counts for."""
_LEAST_NOISE = 1e-15
"""Even a node that showed no noise can be raised in the end."""
_LEAST_PART = 0.03
_GUESSES, _FINISHES, _STEPS_BACK = 4, 3, 16
_HOPE = 1.5
"""A step back is tried if it is expected to add at most this many times the noise that fits."""


class Raiser:
    """Prices every level of every node once, and then searches among them."""

    def __init__(
        self, shop: Workshop, base: Candidate, allow: Sequence[str], minimize: str
    ) -> None:
        self._shop, self._base, self._minimize = shop, base, minimize
        shop.use(base.recipe)
        parts = {unit.name: unit for unit in shop.own_parts(base.plan)}
        groups = sharing_groups(shop, [unit for unit in base.plan.units if unit.name in parts])
        self._groups = {group[0].name: group for group in groups}
        levels = {
            name: levels_of(group, allow, has_output=any(parts[u.name].outputs for u in group))
            for name, group in self._groups.items()
        }
        self._for_weights: dict[str, BiasCorrection] = {}
        rising = any(levels.values())
        self._noises = self._split_noise(list(parts.values())) if rising else {}
        self.menu = {
            name: {level: self._offer(group, level) for level in (START, *levels[name])}
            for name, group in self._groups.items()
            if rising
        }
        self._tried: dict[frozenset[tuple[str, Level]], Candidate] = {frozenset(): base}

    def climb(self, gap: Gap) -> tuple[Candidate, State]:
        """The cheapest state found that passes, or else the highest that is still quantized."""
        below: State = {}
        found: State | None = None
        for _ in range(1 + _FINISHES):
            # The last raise may overshoot, so cheaper ones get a chance to close the gap.
            ceiling = math.inf if found is None else price_of(self.menu, found)
            rungs = [below, *filter(self._is_quantized, ladder(self.menu, below, ceiling))]
            if found is not None and not self._may_pass(rungs[-1], found, gap):
                break
            at = self._first_passing(rungs, gap)
            if at == len(rungs):
                found = rungs[-1] if found is None else found
                break
            below, found = rungs[at - 1], rungs[at]
        return self._judge(found or {}, "raise"), found or {}

    def step_back(self, state: State, gap: Gap) -> Candidate:
        """Lower nodes one by one, for as long as the result passes."""
        refused: set[tuple[str, Level]] = set()
        for _ in range(_STEPS_BACK):
            for name, level in (key for key in steps_back(self.menu, state) if key not in refused):
                lower = {n: own for n, own in {**state, name: level}.items() if own != START}
                if self._may_pass(lower, state, gap):
                    break
            else:
                break
            if gap(self._judge(lower, "step back")) <= 0:
                state = lower
            else:
                refused.add((name, level))
        return self._judge(state, "step back")

    def _first_passing(self, rungs: Sequence[State], gap: Gap) -> int:
        """Where the ladder starts to pass, given that its foot does not; its length if nowhere."""
        low, high, last = 0, len(rungs), 0
        expected = [noise_of(self.menu, rung) for rung in rungs]
        guesses = _GUESSES
        while high - low > 1:
            lacking, guesses = gap(self._judge(rungs[last], "raise")), guesses - 1
            if guesses >= 0 and math.isfinite(lacking):
                goal = expected[last] * 10 ** (-lacking / 10)
                last = next((at for at in range(low + 1, high) if expected[at] <= goal), high - 1)
            else:
                last = (low + high) // 2
            passes = gap(self._judge(rungs[last], "raise")) <= 0
            low, high = (low, last) if passes else (last, high)
        return high

    def _may_pass(self, state: State, passing: State, gap: Gap) -> bool:
        room = 10 ** (-gap(self._judge(passing, "raise")) / 10) - 1
        now = noise_of(self.menu, passing)
        return noise_of(self.menu, state) - now <= _HOPE * room * now

    def _is_quantized(self, state: State) -> bool:
        """Whether any quantizer is left. The float model is no answer."""
        return any(
            (unit.weights and level.weights != FLOAT) or (unit.taps and level.activations != FLOAT)
            for name, group in self._groups.items()
            for level in [state.get(name, START)]
            for unit in group
            if unit.weights or self._shop.costs.macs[unit.name] or unit.outputs
        )

    def _judge(self, state: State, action: Action) -> Candidate:
        key = frozenset(state.items())
        if key not in self._tried:
            base = self._base
            levels = {u.name: level for name, level in state.items() for u in self._groups[name]}
            recipe = self._corrected(raised_recipe(self._shop, base.recipe, base.plan, levels))
            lapsed = base.recipe.bias_corrections.keys() - recipe.bias_corrections.keys()
            kept = [c for c in base.changes if c.action != "correct" or c.name not in lapsed]
            self._tried[key] = self._shop.judge(recipe, action, [*kept, *self._changes(state)])
        return self._tried[key]

    def _changes(self, state: State) -> list[Change]:
        changes = []
        for name, level in state.items():
            saved = self.menu[name][START].noise - self.menu[name][level].noise
            share = saved / noise_of(self.menu, {}) / len(self._groups[name])
            gain = self._base.gain_from(share * self._base.noise)
            changes += [
                Change(name=unit.name, action="raise", detail=level.describe(unit), gain=gain)
                for unit in self._groups[name]
            ]
        return sorted(changes, key=lambda change: -(change.gain or 0))

    def _corrected(self, recipe: Recipe) -> Recipe:
        """A node with wider activations keeps the part of its correction that its weights need."""
        known, kept = recipe.bias_corrections, {}
        for unit in self._shop.simulator.placement.plan(recipe).units if known else ():
            own, (weights, activations) = known.get(unit.name), unit.formats
            if own is not None and (own.weights, own.activations) == unit.formats:
                kept[unit.name] = own
            elif unit.name in self._for_weights and own is not None and own.weights == weights:
                kept[unit.name] = replace(self._for_weights[unit.name], activations=activations)
        return replace(recipe, bias_corrections=kept)

    def _split_noise(self, units: Sequence[Placed]) -> dict[str, tuple[float, float, float]]:
        """Each unit's noise from its weights, its inputs and its output."""
        shop, recipe = self._shop, self._base.recipe
        shop.simulator.watch([t.tensor for t in self._base.plan.taps], histograms=False)
        whole = shop.alone(units, recipe, "Quantizing each node alone")
        bare = [replace(unit, inputs={}, outputs=[]) for unit in units if unit.weights]
        corrected = [unit for unit in bare if unit.name in recipe.bias_corrections]
        self._for_weights = measure_corrections(shop, corrected, recipe)
        recipe = replace(recipe, bias_corrections=self._for_weights)
        weights = shop.alone(bare, recipe, "Quantizing each weight alone")
        ends = [replace(unit, inputs={}, weights={}) for unit in units if unit.outputs]
        outputs = shop.alone(ends, recipe, "Quantizing each output alone")
        noises = {}
        for unit in units:
            total = whole[unit.name] + _LEAST_NOISE
            first, last = (
                own[unit.name] + _LEAST_NOISE if unit.name in own else 0
                for own in (weights, outputs)
            )
            rest = max(total - first - last, _LEAST_PART * total) if unit.inputs else 0
            noises[unit.name] = first, rest, last
        return noises

    def _offer(self, group: Sequence[Placed], level: Level) -> Offer:
        costs, noise, cost, size = self._shop.costs, 0.0, 0.0, 0.0
        for unit in group:
            weights, activations = unit.formats[0], activation_format(unit)
            of_weights, of_inputs, of_output = self._noises[unit.name]
            noise += of_weights * noise_left(weights, level.weights)
            of_activations = of_inputs + (0 if level.float_output else of_output)
            noise += of_activations * noise_left(activations, level.activations)
            cost += self._cost(unit, level) - self._cost(unit, START)
            values = sum(costs.weight_values(unit.name, index) for index in unit.weights)
            size = max(
                size, values * (stored_bits(level.weights or weights) - stored_bits(weights))
            )
        cost, size = cost / max(self._base.cost, 1), size / 8 / max(self._base.weight_bytes, 1)
        if self._minimize == "size":
            return Offer(noise, size + _TIE * cost)
        # A table multiplies nothing. Were its bytes not charged, each would end up in float.
        is_table = not any(costs.macs[unit.name] for unit in group)
        return Offer(noise, cost + (size if is_table else _TIE * size))

    def _cost(self, unit: Placed, level: Level) -> float:
        """With a little for each bit of the output, so that no raise is quite free."""
        costs = self._shop.costs
        weights = (level.weights or unit.formats[0]).bits
        activations = (level.activations or activation_format(unit)).bits
        operands = [weights] * len(unit.weights) + [activations] * len(unit.inputs) + [32, 32]
        written = (32 if level.float_output else activations) * (costs.elements[unit.name] + 1)
        return costs.macs[unit.name] * operands[0] * operands[1] + written
