"""`sensitivity`: which nodes hurt the output?"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from qanalyze.algorithms.trials import gain_from
from qanalyze.commands.common.quantizing import repaired_recipe
from qanalyze.commands.common.recipe import quant_settings
from qanalyze.commands.options import SensitivityOptions
from qanalyze.context.model import ModelContext
from qanalyze.evaluate.evaluation import gain
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.objectives import judged_outputs
from qanalyze.evaluate.variants import require_kept
from qanalyze.graph.names import as_list
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import qsnr_of
from qanalyze.progress import track
from qanalyze.quant.plan import QuantPlan
from qanalyze.quant.simulate import Simulator, plan_notes, skipped_masks
from qanalyze.recipes.recipe import KEEP_FLOAT, Recipe
from qanalyze.results.sensitivity import Blame, SensitivityResult, SensitivityRow
from qanalyze.search.sensitivity import Units, UnitTrials, group_nodes

EXACT_ROWS = 20
_ROUNDS, _DOUBT = (28, 12, 8), 1.0
"""The rows measured in each round: those whose estimate is within so many dB of the worst."""
_HALF = 10 * math.log10(2)


def run(context: ModelContext, options: SensitivityOptions) -> SensitivityResult:
    """A row for each quantized node, or for each group."""
    group, output = options["group"], options["output"]
    repaired = repaired_recipe(context, options, fit=False)
    recipe, repairs = repaired.recipe, repaired.notes
    outputs = judged_outputs(context)
    simulator = Simulator(context, recipe)
    recipe, plan = simulator.complete(recipe)
    require_kept(simulator, plan, [name for name in outputs if name not in simulator.rescaled])
    rules = [str(group)] if isinstance(group, int) else as_list(group)
    groups = group_nodes(plan.units, rules)

    exact = options["exact"] or len(groups) <= 2 * EXACT_ROWS
    trials = UnitTrials(simulator, recipe, plan, Evaluator(context, outputs), exact=exact)
    rows = _Rows(simulator, recipe, plan, trials, groups, grouped=bool(rules))
    if exact or not trials.can_estimate:
        rows.measure(list(groups))
    else:
        rows.screen()
    whole, found = rows.whole, list(rows.found.values())
    notes = [*repairs, *simulator.converted(plan.opset)[1], *plan_notes(plan)]
    if simulator.reference.has_float16 and not exact:
        notes.append(
            "This float16 model ran in stages, which rounds its tensors more often, so the figures "
            "are approximate. --exact runs each variant whole."
        )
    if whole is None or any(row.output_qsnr is None or row.gain is None for row in found):
        notes.append(
            "Figures are missing where an output was empty or changed its shape. Judge the tensors "
            "before it with --output."
        )
    settings = {**quant_settings(recipe, options), "group": rules, "output": as_list(output)}
    return SensitivityResult(
        **context.result_fields(notes, **settings),
        samples=context.data.samples,
        output_qsnr=whole,
        outputs=outputs,
        nodes=sorted(found, key=lambda row: (_worst_first(row), row.estimated)),
        skipped=[*skipped_masks(plan), *context.unreached([u.name for u in plan.units])],
    )


class _Rows:
    """The rows by name, in the order of the graph."""

    def __init__(
        self,
        simulator: Simulator,
        recipe: Recipe,
        plan: QuantPlan,
        trials: UnitTrials,
        groups: Mapping[str, Units],
        *,
        grouped: bool,
    ) -> None:
        self._placement, self._recipe, self._plan = simulator.placement, recipe, plan
        self._trials, self._groups, self._grouped = trials, groups, grouped
        self._fused = {u.name: list(map(name_of, u.nodes[1:])) for u in simulator.placement.units}
        self.found: dict[str, SensitivityRow] = {}
        self.whole: float | None = None

    def measure(self, names: Sequence[str]) -> None:
        """Make these rows exact."""
        units, without, alone, weights = self._plan.units, [], [], {}
        for name in track(names, "Planning"):
            members = {unit.name: unit for unit in self._groups[name]}
            without.append(self._excluding(members))
            alone.append(self._excluding(unit.name for unit in units if unit.name not in members))
            if any(u.weights for u in members.values()) and any(u.quantizers for u in alone[-1]):
                weights[name] = [
                    replace(u, inputs={}, outputs=[]) for u in members.values() if u.weights
                ]
        self.whole, *spared = self._trials.measure(
            units, [units, *without], "Keeping each in float"
        )
        single = self._trials.measure([], [*alone, *weights.values()], "Quantizing each alone")
        by_weights = dict(zip(weights, single[len(alone) :], strict=True))
        for name, qsnr, rest in zip(names, single, spared, strict=False):
            has_weights = any(unit.weights for unit in self._groups[name])
            of_weights = by_weights.get(name, qsnr) if has_weights else None
            self.found[name] = self._row(name, qsnr, gain(self.whole, rest), of_weights)

    def screen(self) -> None:
        """Estimate every row, and measure the worst until no estimate is among them."""
        noises = self._trials.estimate(self._groups)
        estimates = {name: qsnr_of(1, noise) for name, noise in noises.items()}
        ranked, offset, bar = sorted(estimates, key=estimates.__getitem__), 0.0, math.inf
        for count in _ROUNDS:
            doubtful = (
                n for n in ranked if n not in self.found and estimates[n] + offset < bar + _DOUBT
            )
            if not (names := list(islice(doubtful, count)) or ranked[: count * (not self.found)]):
                break
            self.measure(names)
            exact = {name: _worst_first(row) for name, row in self.found.items()}
            errors = [exact[name] - estimates[name] for name in exact]
            offset = (
                statistics.median(filter(math.isfinite, errors))
                if any(map(math.isfinite, errors))
                else 0
            )
            bar = max(sorted(exact.values())[:EXACT_ROWS])
        for name in (name for name in ranked if name not in self.found):
            qsnr = max(estimates[name] + offset, bar)
            # Noises add up, roughly.
            share = (
                0 if self.whole is None or qsnr == math.inf else 10 ** ((self.whole - qsnr) / 10)
            )
            row = self._row(name, qsnr, gain_from(1, share), None)
            self.found[name] = replace(row, blame=None, estimated=True)

    def _excluding(self, names: Iterable[str]) -> Units:
        overrides = self._recipe.node_overrides | dict.fromkeys(names, KEEP_FLOAT)
        return self._placement.plan(replace(self._recipe, node_overrides=overrides)).units

    def _row(
        self, name: str, qsnr: float | None, gained: float | None, of_weights: float | None
    ) -> SensitivityRow:
        members = self._groups[name]
        return SensitivityRow(
            name=name,
            op=_common(unit.op for unit in members),
            output_qsnr=qsnr,
            gain=gained,
            weights_qsnr=of_weights,
            blame=_blame(qsnr, of_weights),
            format=_common(unit.label for unit in members),
            fused=[] if self._grouped else self._fused[name],
            members=[unit.name for unit in members] if self._grouped else [],
        )


def _worst_first(row: SensitivityRow) -> float:
    return -math.inf if row.output_qsnr is None else row.output_qsnr


def _common(words: Iterable[str]) -> str:
    distinct = set(words)
    return distinct.pop() if len(distinct) == 1 else "mixed"


def _blame(alone: float | None, weights: float | None) -> Blame | None:
    if alone is None or alone == math.inf:
        return None
    return "weights" if weights is not None and weights <= alone + _HALF else "activations"
