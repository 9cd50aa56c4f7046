"""`quantize`: the model that `stats` measures."""

from qanalyze.commands.common.quantizing import repaired_recipe
from qanalyze.commands.common.recipe import quant_settings
from qanalyze.commands.common.ruin import ESTIMATED_BATCHES, simulation_tried
from qanalyze.commands.common.shortfalls import after_quantize
from qanalyze.commands.common.tflite import tflite_interface
from qanalyze.commands.options import QuantizeOptions
from qanalyze.context.model import ModelContext
from qanalyze.context.trial import checked_file
from qanalyze.data.split import thinned
from qanalyze.evaluate.device import traced
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.latency import timed
from qanalyze.evaluate.recognition import check_reading_options, task_fields
from qanalyze.evaluate.verdict import NO_DATA, Judge, sized
from qanalyze.graph.names import as_list
from qanalyze.graph.save import saved_size
from qanalyze.results.base import Skipped
from qanalyze.results.quantize import QuantizeResult
from qanalyze.results.verdict import Verdict, passes


def run(context: ModelContext, options: QuantizeOptions) -> QuantizeResult:
    """The model, with its outputs measured if there is data or a need for it."""
    output, fail_below = options["output"], options["fail_below"]
    context.require_float()
    evaluator = Evaluator(context, context.outputs(output))
    check_reading_options(context)
    repaired = repaired_recipe(context, options)
    simulation = repaired.simulate(context)
    evaluation, verdict = None, Verdict(reason=NO_DATA)
    notes = list[str]()
    is_needed = context.has_samples or simulation.has_calibrated or fail_below is not None
    is_small = context.recipe is None and not context.runtime.low_memory
    if is_needed or (is_small and context.has_stand_ins):
        data = context.data if is_needed else thinned(context.data, ESTIMATED_BATCHES)
        model = simulation.with_float_names(evaluator.names)
        judge = Judge(context, model, None, simulation.recipe)
        evaluation, verdict = judge.measure(evaluator, model, data)
        context.release_memory()
        verdict = timed(context, verdict, simulation.model, quick=options["quick"])
        verdict, notes = traced(context, verdict, simulation.model), evaluation.notes
    verdict, untried = simulation_tried(context, verdict, output, simulation)
    rows, size = evaluation.rows() if evaluation else [], saved_size(simulation.model)
    reason, plan = "in a loop or a branch not taken, left in float", simulation.plan
    quantized = [unit.name for unit in (*plan.units, *plan.unmeasured)]
    outside = context.layers_outside(simulation.flat)
    unreached = [] if simulation.recipe.subgraphs else outside
    tflite, tflite_notes = tflite_interface(context, simulation.model)
    settings = quant_settings(simulation.recipe, options)
    settings |= {"output": as_list(output), "fail_below": fail_below}
    return QuantizeResult(
        **task_fields(context, [*simulation.notes, *notes, *untried, *tflite_notes], **settings),
        samples=data.samples if evaluation else 0,
        verdict=sized(verdict, context.loaded.size, size),
        output_qsnr=evaluation.qsnr if evaluation else None,
        target_met=passes(verdict, rows, fail_below),
        bytes_before=context.loaded.size,
        bytes_after=size,
        outputs=rows,
        quantized=quantized,
        weights=list(simulation.quantized.weights),
        skipped=[*simulation.skipped, *(Skipped(name=name, reason=reason) for name in unreached)],
        steps=repaired.steps,
        tflite=tflite,
        suggestions=after_quantize(context, options, verdict, simulation.model),
        recipe=simulation.recipe,
        _model=checked_file(context, simulation.model),
    )
