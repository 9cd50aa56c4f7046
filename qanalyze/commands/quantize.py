"""`quantize`: the model that `stats` measures."""

from __future__ import annotations

from qanalyze.commands.common.recipe import quant_settings, simulate
from qanalyze.commands.options import QuantizeOptions
from qanalyze.context.model import ModelContext
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.graph.names import as_list
from qanalyze.graph.operators import multiplies
from qanalyze.graph.save import ModelFile, saved_size
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.results.base import Skipped
from qanalyze.results.quantize import QuantizeResult
from qanalyze.units import meets


def run(context: ModelContext, options: QuantizeOptions) -> QuantizeResult:
    """The model, with its outputs measured if there is data or a need for it."""
    output, fail_below = options["output"], options["fail_below"]
    context.require_float()
    evaluator = Evaluator(context, context.outputs(output))
    simulator, simulation = simulate(context, options)
    evaluation = None
    notes = ["The outputs were not measured. Pass samples with --data for that."]
    if context.has_data or simulator.has_calibrated or fail_below is not None:
        evaluation = evaluator.measure(simulation.model, context.data)
        notes = evaluation.notes
    qsnr = evaluation.qsnr if evaluation else None
    reached = {name_of(node) for node in simulator.reference.model.graph}
    unreached = [
        Skipped(name=name_of(node), reason="in a loop or a branch not taken, left in float")
        for node in all_nodes(context.nested.graph)
        if multiplies(node) and name_of(node) not in reached
    ]
    settings = {
        **quant_settings(simulation.recipe, options),
        "output": as_list(output),
        "fail_below": fail_below,
    }
    return QuantizeResult(
        **context.result_fields([*simulation.notes, *notes], **settings),
        samples=context.data.samples if evaluation else 0,
        output_qsnr=qsnr,
        target_met=meets(qsnr, fail_below),
        bytes_before=context.loaded.size,
        bytes_after=saved_size(simulation.model),
        outputs=evaluation.rows() if evaluation else [],
        quantized=[unit.name for unit in simulation.plan.units],
        weights=list(simulation.quantized.weights),
        skipped=[*simulation.skipped, *unreached],
        recipe=simulation.recipe,
        _model=ModelFile(simulation.model),
    )
