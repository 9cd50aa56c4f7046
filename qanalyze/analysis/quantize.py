"""`quantize`: the model that `stats` measures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from qanalyze.analysis.choices import QuantOptions, choose_recipe, open_subject, quant_settings
from qanalyze.analysis.outputs import OutputRow, measure_outputs, meets, worst_qsnr
from qanalyze.analysis.result import ModelResult, Skipped
from qanalyze.analysis.simulate import Simulator
from qanalyze.data import DataSource
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list
from qanalyze.graph.operators import multiplies
from qanalyze.graph.save import saved_size
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.quant.recipe import Recipe
from qanalyze.quant.weights import WeightRow


@dataclass(frozen=True, kw_only=True, repr=False)
class QuantizeResult(ModelResult):
    """A quantized model. Its outputs are measured if there was data, or a need for it."""

    kind: str = "quantize"
    samples: int
    output_qsnr: float | None
    target_met: bool | None = None
    bytes_before: int
    bytes_after: int
    outputs: list[OutputRow]
    quantized: list[str]
    """The nodes that have a quantizer or a quantized weight."""
    weights: list[WeightRow]
    skipped: list[Skipped]
    recipe: Recipe

    def _rows(self) -> Sequence[Any]:
        return self.weights


def quantize(
    model: ModelSource,
    data: DataSource = None,
    *,
    output: str | Sequence[str] | None = None,
    fail_below: float | None = None,
    **options: Unpack[QuantOptions],
) -> QuantizeResult:
    """Quantize a float model. The result has `.model` and `.save(path)`.

    The keywords are the flags of `qanalyze quantize`. A complete `recipe` needs no data.
    """
    subject = open_subject(model, data, options)
    recipe = choose_recipe(subject, options)
    simulator = Simulator(subject, recipe)
    names = subject.outputs(output)
    simulation = simulator.simulate(recipe)
    measured = subject.has_data or bool(simulator.seen) or fail_below is not None
    outputs: list[OutputRow] = []
    notes = ["The outputs were not measured. Pass samples with --data for that."]
    if measured:
        outputs, notes = measure_outputs(subject, simulation.model, names, subject.data)
    reached = {name_of(node) for node in simulator.reference.model.graph}
    unreached = [
        Skipped(name=name_of(node), reason="in a loop or a branch not taken, left in float")
        for node in all_nodes(subject.nested.graph)
        if multiplies(node) and name_of(node) not in reached
    ]
    settings = {
        **quant_settings(recipe, options),
        "output": as_list(output),
        "fail_below": fail_below,
    }
    return QuantizeResult(
        **subject.common([*simulation.notes, *notes], **settings),
        samples=subject.data.samples if measured else 0,
        output_qsnr=worst_qsnr(outputs),
        target_met=meets(worst_qsnr(outputs), fail_below),
        bytes_before=subject.loaded.size,
        bytes_after=saved_size(simulation.model),
        outputs=outputs,
        quantized=[unit.name for unit in simulation.plan.units],
        weights=simulation.quantized.weights,
        skipped=[*simulation.skipped, *unreached],
        recipe=simulation.recipe,
        _model=simulation.model,
    )
