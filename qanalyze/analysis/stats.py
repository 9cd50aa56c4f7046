"""`stats`: where would quantization add error?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from qanalyze.analysis.choices import QuantOptions, choose_recipe, open_subject, quant_settings
from qanalyze.analysis.measure.candidate import Candidate, Quantizer, RowSpec
from qanalyze.analysis.measure.options import MeasureOptions
from qanalyze.analysis.measure.result import StatsResult
from qanalyze.analysis.measure.run import measure
from qanalyze.analysis.measure.survey import float_units
from qanalyze.analysis.result import Result, Skipped
from qanalyze.analysis.simulate import Simulation, Simulator
from qanalyze.analysis.subject import Subject
from qanalyze.data import DataSource
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.save import saved_size
from qanalyze.graph.traverse import name_of, values_by_name
from qanalyze.quant.adjust import rescale_borrowed
from qanalyze.quant.grid import Grid
from qanalyze.quant.recipe import Recipe
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.fusion import find_units
from qanalyze.rewrite.local import add_local_path


@dataclass(frozen=True, kw_only=True)
class SchemeRow:
    """One scheme in brief."""

    name: str
    bytes_after: int | None
    output_qsnr: float | None
    qsnr_optimized: float | None
    cos: float | None
    worst_node: str | None


@dataclass(frozen=True, kw_only=True, repr=False)
class SchemesResult(Result):
    """Several schemes side by side. Indexing by a scheme's name gives its whole result."""

    kind: str = "schemes"
    results: list[StatsResult]

    def _rows(self) -> Sequence[SchemeRow]:
        return [_brief(result) for result in self.results]

    def __getitem__(self, name: str) -> StatsResult:
        return self.results[self._rows().index(super().__getitem__(name))]


def _brief(result: StatsResult) -> SchemeRow:
    def least(field: str) -> float | None:
        figures = (getattr(row, field) for row in result.outputs)
        return min((figure for figure in figures if figure is not None), default=None)

    adding = [(row.local_qsnr, row.name) for row in result.nodes if row.local_qsnr is not None]
    return SchemeRow(
        name=str(result.settings.get("scheme")),
        bytes_after=result.bytes_after,
        output_qsnr=result.output_qsnr,
        qsnr_optimized=least("qsnr_optimized"),
        cos=least("cos"),
        worst_node=min(adding)[1] if adding else None,
    )


def stats(
    model: ModelSource,
    data: DataSource = None,
    *,
    output: str | Sequence[str] | None = None,
    fail_below: float | None = None,
    limit: int | None = None,
    local: bool = True,
    no_local: bool = False,
    quant_compare: bool = False,
    acc_bits: int | None = None,
    shard: str | tuple[int, int] | None = None,
    **options: Unpack[QuantOptions],
) -> Any:
    """Quantize a float model, and measure each node's error on `data`.

    The keywords are the flags of `qanalyze stats`. A list of several schemes gives a result that
    holds one result for each.
    """
    how = MeasureOptions(
        output=output,
        fail_below=fail_below,
        limit=limit,
        local=local and not no_local,
        quant_compare=quant_compare,
        acc_bits=acc_bits,
        shard=shard,
    )
    subject = open_subject(model, data, options)
    schemes: list[str | None] = [*as_list(options.get("scheme"))] or [None]
    recipes = [choose_recipe(subject, {**options, "scheme": scheme}) for scheme in schemes]
    subject.outputs(output)
    how.share(subject.data)
    simulator = Simulator(subject, recipes[0])
    results = [_stats(simulator, recipe, how, options) for recipe in recipes]
    if len(results) == 1:
        return results[0]
    return SchemesResult(**subject.common(scheme=schemes), results=results)


def _stats(
    simulator: Simulator, recipe: Recipe, how: MeasureOptions, options: Mapping[str, Any]
) -> StatsResult:
    subject = simulator.subject
    units = float_units(subject.reference)
    whole = how.limit is None or how.limit >= len(units) - 1
    only = None if whole else {unit.name for unit in units[: (how.limit or 0) + 1]}
    simulation = simulator.simulate(recipe, only)
    result = measure(subject, describe(subject, simulation), how, **quant_settings(recipe, options))
    return replace(
        result,
        recipe=simulation.recipe,
        _model=simulation.model if whole and how.part is None else None,
    )


def describe(subject: Subject, simulation: Simulation) -> Candidate:
    """Our own quantized model as a candidate. Its tensors have the reference's names."""
    reference, quantized = subject.reference, simulation.quantized
    flat = inline_branches(simulation.model, subject.branches)
    values = values_by_name(flat.graph)
    taps = [tap for tap in simulation.plan.taps if tap.tensor in reference.stage]
    position = {tap: index for index, tap in enumerate(taps)}
    placed = {unit.name: unit for unit in simulation.plan.units}
    grids: dict[str, Grid] = {}
    rows, skipped = [], list(simulation.skipped)
    for unit in float_units(reference):
        own = placed.get(unit.name)
        # An old Dropout's mask is a float tensor of nothing in particular, and later a bool one.
        outputs = unit.outputs[:1] if is_op(unit.head, "Dropout") else unit.outputs
        tensors = [name for name in map(name_of, outputs) if reference.is_float(name)]
        if operator(unit.head).keeps_scale and name_of(unit.head.inputs[0]) in grids:
            grids.update(dict.fromkeys(tensors, grids[name_of(unit.head.inputs[0])]))
        for tap in own.outputs if own else ():
            grids.update({} if tap.format.dynamic else {tap.tensor: quantized.grids[tap]})
        for tensor in tensors:
            if tensor not in values:
                cause = "the recipe's rescaling" if simulation.rescaled else "the opset conversion"
                skipped.append(Skipped(name=unit.name, reason=f"replaced by {cause}"))
                continue
            rows.append(
                RowSpec(
                    unit,
                    tensor,
                    tensor,
                    exact=own is None,
                    format=own.label if own else None,
                    quantizers=[
                        position[t] for t in dict.fromkeys(own.taps if own else ()) if t in position
                    ],
                    grid=grids.get(tensor),
                )
            )
    ends = (name_of(value) for unit in find_units(reference.nodes) for value in unit.outputs)
    rescaled = simulation.rescaled
    held = {n: rescaled[n].name if n in rescaled else n for n in ends if n in reference.stage}
    entries = {quantized.raw.get(own, own): name for name, own in held.items()}
    return Candidate(
        model=flat,
        whole=simulation.model,
        outputs={name: name for name in values},
        rows=rows,
        local=lambda targets: rescale_borrowed(add_local_path(flat, targets, entries), rescaled),
        size=saved_size(simulation.model),
        quantizers=[Quantizer(tap.tensor, quantized.grids[tap]) for tap in taps],
        weights=quantized.weights,
        skipped=skipped,
        notes=simulation.notes,
    )
