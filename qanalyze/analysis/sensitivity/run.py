"""`sensitivity`: which nodes hurt the output?"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Unpack

from qanalyze.analysis.choices import QuantOptions, choose_recipe, open_subject, quant_settings
from qanalyze.analysis.outputs import measure_outputs, worst_qsnr
from qanalyze.analysis.result import Skipped
from qanalyze.analysis.sensitivity.bench import Bench
from qanalyze.analysis.sensitivity.cases import Cases, gain, judged_outputs, require_kept
from qanalyze.analysis.sensitivity.groups import gather
from qanalyze.analysis.sensitivity.result import Blame, SensitivityResult, SensitivityRow
from qanalyze.analysis.simulate import Simulator, plan_notes
from qanalyze.data import DataSource
from qanalyze.execute.segment import is_random
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list
from qanalyze.graph.traverse import name_of
from qanalyze.progress import track
from qanalyze.quant.placement import Placed, Plan
from qanalyze.quant.recipe import KEEP_FLOAT, Recipe
from qanalyze.quant.rewrite import quantize_model
from qanalyze.rewrite.branches import inline_branches

Units = Sequence[Placed]
_HALF = 10 * math.log10(2)


def sensitivity(
    model: ModelSource,
    data: DataSource = None,
    *,
    group: str | Sequence[str] | None = None,
    output: str | Sequence[str] | None = None,
    **options: Unpack[QuantOptions],
) -> SensitivityResult:
    """Measure the output with each node alone quantized, and with each node alone in float.

    The keywords are the flags of `qanalyze sensitivity`.
    """
    subject = open_subject(model, data, options)
    recipe = choose_recipe(subject, options)
    outputs = judged_outputs(subject, output)
    simulator = Simulator(subject, recipe)
    recipe, plan = simulator.complete(recipe)
    require_kept(simulator, plan, outputs)
    rules = [str(group)] if isinstance(group, int) else as_list(group)
    groups = gather(plan.units, rules)

    def excluding(units: Iterable[Placed]) -> Units:
        overrides = recipe.node_overrides | dict.fromkeys((u.name for u in units), KEEP_FLOAT)
        return simulator.placement.plan(replace(recipe, node_overrides=overrides)).units

    without, alone, weights = [], [], {}
    for name, members in track(groups.items(), "Planning"):
        without.append(excluding(members))
        alone.append(excluding(unit for unit in plan.units if unit not in members))
        if any(unit.weights for unit in members) and any(unit.taps for unit in alone[-1]):
            weights[name] = [replace(u, inputs={}, outputs=[]) for u in members if u.weights]
    runner = _Runner(simulator, recipe, plan, outputs)
    whole, *spared = runner.measure(plan.units, [plan.units, *without], "Keeping each in float")
    single = runner.measure([], [*alone, *weights.values()], "Quantizing each alone")
    by_weights = dict(zip(weights, single[len(alone) :], strict=True))
    fused = {unit.name: list(map(name_of, unit.nodes[1:])) for unit in simulator.placement.units}
    rows = []
    for (name, members), own, rest in zip(groups.items(), single, spared, strict=False):
        of_weights = by_weights.get(name, own) if any(u.weights for u in members) else None
        rows.append(
            SensitivityRow(
                name=name,
                op=_common(unit.op for unit in members),
                output_qsnr=own,
                gain=gain(whole, rest),
                weights_qsnr=of_weights,
                blame=_blame(own, of_weights),
                format=_common(unit.label for unit in members),
                fused=[] if rules else fused[name],
                members=[unit.name for unit in members] if rules else [],
            )
        )
    notes = [*simulator.converted(plan.opset)[1], *plan_notes(plan)]
    if whole is None or any(row.output_qsnr is None or row.gain is None for row in rows):
        notes.append(
            "Figures are missing where an output was empty or changed its shape. Judge the tensors "
            "ahead of it with --output."
        )
    masks = [Skipped(name=name, reason="a mask, left in float") for name in plan.masks]
    settings = {**quant_settings(recipe, options), "group": rules, "output": as_list(output)}
    return SensitivityResult(
        **subject.common(notes, **settings),
        samples=subject.data.samples,
        output_qsnr=whole,
        outputs=outputs,
        nodes=sorted(rows, key=lambda r: -math.inf if r.output_qsnr is None else r.output_qsnr),
        skipped=[*masks, *subject.unreached()],
    )


class _Runner:
    """Measures on a bench, unless the model in slots would not compute what it does whole."""

    def __init__(
        self, simulator: Simulator, recipe: Recipe, plan: Plan, outputs: Sequence[str]
    ) -> None:
        self._simulator, self._recipe, self._outputs = simulator, recipe, outputs
        subject, reference = simulator.subject, simulator.reference
        whole = (
            "tensor(float16)" in reference.types.values()  # it is float32 within a session
            or simulator.branches != subject.branches
            or any(map(is_random, reference.nodes))
        )
        self._bench = None if whole else Bench(simulator, {u.name for u in plan.units}, outputs)
        self._cases = Cases(subject, subject.data, outputs, keep=False)

    def measure(self, base: Units, variants: Sequence[Units], label: str) -> list[float | None]:
        """The worst output's QSNR under each variant."""
        bench = self._bench
        if bench is None:
            return [self._whole(units) for units in track(variants, label)]
        made = [bench.variant(units, self._recipe) for units in variants]
        trunk = bench.variant(base, self._recipe)
        outcomes = bench.measure(trunk, made, self._cases, label, witness=trunk or None)
        return [outcome.qsnr for outcome in outcomes]

    def _whole(self, units: Units) -> float | None:
        simulator, subject, plan = self._simulator, self._simulator.subject, Plan(list(units), [])
        source = simulator.converted(plan.opset)[0]
        model = quantize_model(source, plan, self._recipe, simulator.weights).model
        flat = inline_branches(model, subject.branches)
        return worst_qsnr(measure_outputs(subject, flat, self._outputs, subject.data)[0])


def _common(words: Iterable[str]) -> str:
    distinct = set(words)
    return distinct.pop() if len(distinct) == 1 else "mixed"


def _blame(alone: float | None, weights: float | None) -> Blame | None:
    if alone is None or alone == math.inf:
        return None
    return "weights" if weights is not None and weights <= alone + _HALF else "activations"
