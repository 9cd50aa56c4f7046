"""Raising nodes until the target is met, and stepping back where a raise proves needless."""

import math
from collections.abc import Callable, Sequence

from qanalyze.algorithms.pipeline import in_new_formats
from qanalyze.algorithms.trials import gain_from
from qanalyze.results.steps import Action, Change
from qanalyze.search.precision.context import ScoredRecipe, TuningContext
from qanalyze.search.precision.estimates import (
    PrecisionCosts,
    State,
    noise_of,
    price_of,
    raise_order,
    steps_back,
)
from qanalyze.search.precision.levels import START, Level, leaves_quantized, raised_recipe

Gap = Callable[[ScoredRecipe], float]
"""The dB that a candidate lacks. It passes at 0 or less; infinity says only pass or fail."""

_GUESSES = 4
"""After this many guesses from the estimates, the raise order is searched by bisection."""
_CHEAPER = 0.99
_HOPE = 1.3
"""A cheaper state is tried if it is expected to add at most this many times the noise that fits."""


class MixedPrecisionSearch:
    """Searches among the estimated levels, and measures each state at most once."""

    def __init__(self, tuning: TuningContext, costs: PrecisionCosts) -> None:
        self._tuning, self._costs, self._estimates = tuning, costs, costs.estimates
        self._tried: dict[frozenset[tuple[str, Level]], ScoredRecipe] = {frozenset(): costs.base}

    def climb(self, gap: Gap, spare: int) -> tuple[ScoredRecipe, State]:
        """The cheapest state found that passes, or else the highest that is still quantized.

        The last raise may overshoot, so about `spare` trials go to closing the gap for less.
        """
        states = self._states({}, math.inf)
        at = self._first_passing(states, gap)
        found, most = states[min(at, len(states) - 1)], len(self._tried) + spare
        while 0 < at < len(states) and len(self._tried) < most:
            states = self._states(states[at - 1], price_of(self._estimates, found) * _CHEAPER)
            if not self._may_pass(states[-1], found, gap):
                break
            at = self._first_passing(states, gap)
            found = states[at] if at < len(states) else found
        return self.judge(found, "raise"), found

    def step_back(self, state: State, gap: Gap, trials: int) -> ScoredRecipe:
        """Lower nodes one by one, for as long as the result passes."""
        refused: set[tuple[str, Level]] = set()
        for _ in range(trials):
            untried = (key for key in steps_back(self._estimates, state) if key not in refused)
            for name, level in untried:
                lower = {n: new for n, new in {**state, name: level}.items() if new != START}
                if self._may_pass(lower, state, gap):
                    break
            else:
                break
            if gap(self.judge(lower, "step back")) <= 0:
                state = lower
            else:
                refused.add((name, level))
        return self.judge(state, "step back")

    def judge(self, state: State, action: Action) -> ScoredRecipe:
        """The candidate of a state."""
        key = frozenset(state.items())
        if key not in self._tried:
            base, groups = self._costs.base, self._costs.groups
            self._tuning.use(base.recipe)
            levels = {unit.name: level for name, level in state.items() for unit in groups[name]}
            recipe = raised_recipe(self._tuning, base.recipe, base.plan, levels)
            recipe, plan = self._tuning.complete(recipe)
            recipe = self._tuning.made.refitted(recipe, in_new_formats(base.plan.units, plan.units))
            lapsed = base.recipe.bias_corrections.keys() - recipe.bias_corrections.keys()
            kept = [c for c in base.changes if c.action != "correct" or c.name not in lapsed]
            self._tried[key] = self._tuning.judge(recipe, action, [*kept, *self._changes(state)])
        return self._tried[key]

    def _states(self, start: State, ceiling: float) -> list[State]:
        raised = raise_order(self._estimates, start, ceiling)
        states = [start, *filter(self._is_quantized, raised)]
        if raised and not self._is_quantized(top := raised[-1]):
            # The last raise may jump to float past a quantized level that would pass.
            short = ({**top, n: new} for n, new in steps_back(self._estimates, top) if new != START)
            options = [states[-1], *filter(self._is_quantized, short)]
            best = min(options, key=lambda state: noise_of(self._estimates, state))
            states += [] if best is states[-1] else [best]
        return states

    def _first_passing(self, states: Sequence[State], gap: Gap) -> int:
        """The index of the first state that passes, or `len(states)` if none does."""
        expected = [noise_of(self._estimates, raised) for raised in states]
        low, high, guesses = -1, len(states), _GUESSES
        last = 0
        while True:
            lacking = gap(self.judge(states[last], "raise"))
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
        now = noise_of(self._estimates, passing)
        return noise_of(self._estimates, state) - now <= _HOPE * room * now

    def _is_quantized(self, state: State) -> bool:
        return leaves_quantized(self._tuning, self._costs.groups, state)

    def _changes(self, state: State) -> list[Change]:
        changes = []
        for name, level in state.items():
            group = self._costs.groups[name]
            saved = self._estimates[name][START].noise - self._estimates[name][level].noise
            gain = gain_from(noise_of(self._estimates, {}), saved / len(group))
            changes += [
                Change(name=unit.name, action="raise", detail=level.describe(unit), gain=gain)
                for unit in group
            ]
        return sorted(changes, key=lambda change: -(change.gain or 0))
