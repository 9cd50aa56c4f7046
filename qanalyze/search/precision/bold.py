"""What a search under a time limit tries first: a few bold changes, one measurement each.

The careful search measures every node in several ways before it raises the first one, and the time
may be up by then. So it is preceded by these, the most promising first:

1. Widen every activation. That needs no estimate, and is often all that a model lacks.
2. Estimate each node's noise in one run, and raise the noisiest nodes. They are as many as should
   close the gap, and twice as many after each miss.

Each candidate joins those that were tried, so the best of them is kept if the time runs out.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from qanalyze.algorithms.trials import sharing_groups
from qanalyze.results.steps import Change
from qanalyze.search.precision.context import ScoredRecipe, TuningContext
from qanalyze.search.precision.levels import Level, levels_of, raised_recipe, runnable
from qanalyze.search.precision.mixed import Gap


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
        """Measure candidates until one passes that leaves some nodes as they are."""
        levels = self._widest(with_weights=False)
        if not levels or gap(self._judge(levels)) > 0:
            levels = self._widest(with_weights=True)
        if len(levels) < 2:
            return
        noises = self._noises(list(levels))
        noisiest = sorted(levels, key=lambda name: -noises[name])
        sums = list(accumulate(noises[name] for name in noisiest))
        to_remove = sums[-1] * (1 - 10 ** (-gap(self._base) / 10))
        most = len(noisiest) - 1  # with every node raised, it may be the float model
        count = min(1 + sum(noise < to_remove for noise in sums), most)
        while gap(self._judge({n: levels[n] for n in noisiest[:count]})) > 0 and count < most:
            count = min(2 * count, most)

    def _widest(self, *, with_weights: bool) -> dict[str, Level]:
        """The highest level of each node that has one."""
        widest = {}
        for name, levels in self._levels.items():
            if allowed := [level for level in levels if with_weights or level.weights is None]:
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
