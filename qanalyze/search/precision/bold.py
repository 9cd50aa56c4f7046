"""What a search under a time limit tries first: a few bold changes, one measurement each.

The careful search measures every node in several ways before it raises the first one, and the time
may be up by then. So it is preceded by these, the most promising first:

1. Widen every activation. That needs no estimate, and is often all that a model lacks. If it is
   not, widen every weight too.
2. Estimate each node's noise in one run, and raise the noisiest nodes. They are as many as should
   close the gap, and twice as many after each miss.
3. If that took a miss, bisect between it and the number that passed.

Each candidate joins those that were tried, so the best of them is kept if the time runs out.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from qanalyze.algorithms.trials import sharing_groups
from qanalyze.recipes.formats import FLOAT
from qanalyze.results.steps import Change
from qanalyze.search.precision.context import ScoredRecipe, TuningContext
from qanalyze.search.precision.levels import (
    Level,
    leaves_quantized,
    levels_of,
    raised_recipe,
    runnable,
)
from qanalyze.search.precision.mixed import Gap

_HALVINGS = 2
"""Each costs one measurement, which the careful search then has no time for."""


class BoldRaises:
    """Raises many nodes of one model at once."""

    def __init__(self, tuning: TuningContext, base: ScoredRecipe, allow: Sequence[str]) -> None:
        self._tuning, self._base = tuning, base
        tuning.use(base.recipe)
        groups = sharing_groups(tuning.simulator, base.plan.units)
        self._groups = {group[0].name: group for group in groups}
        fused = base.recipe.placement != "plain"
        self._levels = {
            name: runnable(levels_of(group, allow, has_output=False, fused=fused), base.recipe)
            for name, group in self._groups.items()
        }

    def run(self, gap: Gap) -> None:
        """Measure candidates until one passes, and then see whether fewer nodes will do."""
        levels = self._enough(gap)
        if len(levels) < 2:
            return
        noises = self._noises(list(levels))
        noisiest = sorted(levels, key=lambda name: -noises[name])
        to_remove = sum(noises.values()) * (1 - 10 ** (-gap(self._base) / 10))
        noisiest.remove(self._last_to_raise(noisiest, levels))

        def passes(count: int) -> bool:
            return gap(self._judge({name: levels[name] for name in noisiest[:count]})) <= 0

        sums = accumulate(noises[name] for name in noisiest)
        too_few, count = 0, min(1 + sum(noise < to_remove for noise in sums), len(noisiest))
        while not passes(count):
            if count == len(noisiest):
                return
            too_few, count = count, min(2 * count, len(noisiest))
        for _ in range(_HALVINGS):
            if too_few and count - too_few > 1:
                middle = (too_few + count) // 2
                too_few, count = (too_few, middle) if passes(middle) else (middle, count)

    def _last_to_raise(self, noisiest: Sequence[str], levels: Mapping[str, Level]) -> str:
        """The quietest node that, if it stays as it is, keeps the model from being all float."""
        for name in reversed(noisiest):
            if self._is_quantized({n: level for n, level in levels.items() if n != name}):
                return name
        return noisiest[-1]

    def _is_quantized(self, levels: Mapping[str, Level]) -> bool:
        return leaves_quantized(self._tuning, self._groups, levels)

    def _enough(self, gap: Gap) -> dict[str, Level]:
        """The mildest levels that pass when every node has them, or else the highest."""
        same_weights = self._widest(lambda level: level.weights is None)
        wider_weights = self._widest(lambda level: level.weights != FLOAT)
        tries = [same_weights] if wider_weights == same_weights else [same_weights, wider_weights]
        for levels in tries:
            if levels and self._is_quantized(levels) and gap(self._judge(levels)) <= 0:
                return levels
        return self._widest(lambda _: True)

    def _widest(self, is_allowed: Callable[[Level], bool]) -> dict[str, Level]:
        """The highest allowed level of each node that has one."""
        widest = {}
        for name, levels in self._levels.items():
            if allowed := list(filter(is_allowed, levels)):
                widest[name] = max(allowed, key=_bits)
        return widest

    def _noises(self, names: Sequence[str]) -> dict[str, float]:
        tuning, recipe = self._tuning, self._base.recipe
        reaching = {unit.name: unit for unit in tuning.reaching_units(self._base.plan)}
        units = [reaching[u.name] for n in names for u in self._groups[n] if u.name in reaching]
        noises = tuning.estimate({u.name: tuning.runner.variant([u], recipe) for u in units})
        return {n: sum(noises.get(unit.name, 0.0) for unit in self._groups[n]) for n in names}

    def _judge(self, levels: Mapping[str, Level]) -> ScoredRecipe:
        base = self._base
        raised = [(unit, level) for name, level in levels.items() for unit in self._groups[name]]
        by_name = {unit.name: level for unit, level in raised}
        recipe = raised_recipe(self._tuning, base.recipe, base.plan, by_name)
        changes = [
            Change(name=unit.name, action="raise", detail=level.describe(unit))
            for unit, level in raised
        ]
        return self._tuning.judge(recipe, "raise", [*base.changes, *changes])


def _bits(level: Level) -> int:
    return sum(format.bits for format in (level.weights, level.activations) if format)
