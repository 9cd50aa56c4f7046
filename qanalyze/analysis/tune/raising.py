"""Raising nodes until the target is met, and stepping back where a raise proves needless."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from qanalyze.analysis.tune.ladder import State, ladder, noise_of, price_of, steps_back
from qanalyze.analysis.tune.levels import START, Level, raised_recipe
from qanalyze.analysis.tune.prices import Prices
from qanalyze.analysis.tune.result import Action, Change
from qanalyze.analysis.tune.workshop import Candidate, Workshop, gain_from
from qanalyze.quant.formats import FLOAT
from qanalyze.quant.recipe import Recipe

Gap = Callable[[Candidate], float]
"""The dB that a candidate lacks. It passes at 0 or less; infinity says only pass or fail."""

_GUESSES = 4
"""After this many, the ladder is searched by halving."""
_CHEAPER = 0.99
_HOPE = 1.3
"""A cheaper state is tried if it is expected to add at most this many times the noise that fits."""


class Raiser:
    """Searches among the levels on a menu, and measures each state at most once."""

    def __init__(self, shop: Workshop, prices: Prices) -> None:
        self._shop, self.prices, self._menu = shop, prices, prices.menu
        self._tried: dict[frozenset[tuple[str, Level]], Candidate] = {frozenset(): prices.base}

    def climb(self, gap: Gap, spare: int) -> tuple[Candidate, State]:
        """The cheapest state found that passes, or else the highest that is still quantized.

        The last raise may overshoot, so about `spare` trials go to closing the gap for less.
        """
        rungs = self._rungs({}, math.inf)
        at = self._first_passing(rungs, gap)
        found, most = rungs[min(at, len(rungs) - 1)], len(self._tried) + spare
        while 0 < at < len(rungs) and len(self._tried) < most:
            rungs = self._rungs(rungs[at - 1], price_of(self._menu, found) * _CHEAPER)
            if not self._may_pass(rungs[-1], found, gap):
                break
            at = self._first_passing(rungs, gap)
            found = rungs[at] if at < len(rungs) else found
        return self.judge(found, "raise"), found

    def step_back(self, state: State, gap: Gap, trials: int) -> Candidate:
        """Lower nodes one by one, for as long as the result passes."""
        refused: set[tuple[str, Level]] = set()
        for _ in range(trials):
            for name, level in (key for key in steps_back(self._menu, state) if key not in refused):
                lower = {n: own for n, own in {**state, name: level}.items() if own != START}
                if self._may_pass(lower, state, gap):
                    break
            else:
                break
            if gap(self.judge(lower, "step back")) <= 0:
                state = lower
            else:
                refused.add((name, level))
        return self.judge(state, "step back")

    def judge(self, state: State, action: Action) -> Candidate:
        """The candidate of a state."""
        key = frozenset(state.items())
        if key not in self._tried:
            base, groups = self.prices.base, self.prices.groups
            self._shop.use(base.recipe)
            levels = {unit.name: level for name, level in state.items() for unit in groups[name]}
            recipe = self._corrected(raised_recipe(self._shop, base.recipe, base.plan, levels))
            lapsed = base.recipe.bias_corrections.keys() - recipe.bias_corrections.keys()
            kept = [c for c in base.changes if c.action != "correct" or c.name not in lapsed]
            self._tried[key] = self._shop.judge(recipe, action, [*kept, *self._changes(state)])
        return self._tried[key]

    def _rungs(self, foot: State, ceiling: float) -> list[State]:
        climbed = ladder(self._menu, foot, ceiling)
        rungs = [foot, *filter(self._is_quantized, climbed)]
        if climbed and not self._is_quantized(top := climbed[-1]):
            # The ladder may leap to float past a level that would still do.
            short = ({**top, n: own} for n, own in steps_back(self._menu, top) if own != START)
            options = [rungs[-1], *filter(self._is_quantized, short)]
            best = min(options, key=lambda state: noise_of(self._menu, state))
            rungs += [] if best is rungs[-1] else [best]
        return rungs

    def _first_passing(self, rungs: Sequence[State], gap: Gap) -> int:
        """Where the ladder starts to pass; its length if nowhere."""
        expected = [noise_of(self._menu, rung) for rung in rungs]
        low, high, guesses = -1, len(rungs), _GUESSES
        last = 0
        while True:
            lacking = gap(self.judge(rungs[last], "raise"))
            low, high = (low, last) if lacking <= 0 else (last, high)
            if high - low < 2:
                return high
            if guesses and math.isfinite(lacking):
                goal, guesses = expected[last] * 10 ** (-lacking / 10), guesses - 1
                last = next((at for at in range(low + 1, high) if expected[at] <= goal), high - 1)
            else:
                last = (low + high) // 2

    def _may_pass(self, state: State, passing: State, gap: Gap) -> bool:
        room = 10 ** (-gap(self.judge(passing, "raise")) / 10) - 1
        now = noise_of(self._menu, passing)
        return noise_of(self._menu, state) - now <= _HOPE * room * now

    def _is_quantized(self, state: State) -> bool:
        """Whether any weight or product is left quantized. The float model is no answer."""
        units = [(u, state.get(n, START)) for n, own in self.prices.groups.items() for u in own]
        main = [(u, level) for u, level in units if u.weights or self._shop.costs.macs[u.name]]
        return any(
            (unit.weights and level.weights != FLOAT) or (unit.taps and level.activations != FLOAT)
            for unit, level in main or units
        )

    def _changes(self, state: State) -> list[Change]:
        changes = []
        for name, level in state.items():
            group = self.prices.groups[name]
            saved = self._menu[name][START].noise - self._menu[name][level].noise
            gain = gain_from(noise_of(self._menu, {}), saved / len(group))
            changes += [
                Change(name=unit.name, action="raise", detail=level.describe(unit), gain=gain)
                for unit in group
            ]
        return sorted(changes, key=lambda change: -(change.gain or 0))

    def _corrected(self, recipe: Recipe) -> Recipe:
        """A node with wider activations keeps the part of its correction that its weights need."""
        known, for_weights, kept = recipe.bias_corrections, self.prices.for_weights, {}
        for unit in self._shop.simulator.placement.plan(recipe).units if known else ():
            own, (weights, activations) = known.get(unit.name), unit.formats
            if own is not None and (own.weights, own.activations) == unit.formats:
                kept[unit.name] = own
            elif own is not None and own.weights == weights and unit.name in for_weights:
                kept[unit.name] = replace(for_weights[unit.name], activations=activations)
        return replace(recipe, bias_corrections=kept)
