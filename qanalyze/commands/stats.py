"""`stats`: where would quantization add error?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qanalyze.commands.common.advice import advised
from qanalyze.commands.common.quantizing import Repaired, repaired_recipe
from qanalyze.commands.common.recipe import choose_recipe, quant_settings
from qanalyze.commands.common.ruin import simulation_tried
from qanalyze.commands.options import StatsOptions
from qanalyze.context.model import ModelContext
from qanalyze.context.trial import checked_file
from qanalyze.evaluate.nodes.measure import measure_nodes
from qanalyze.evaluate.nodes.rows import units_up_to
from qanalyze.evaluate.nodes.settings import MeasureSettings
from qanalyze.evaluate.recognition import check_reading_options
from qanalyze.execute.trial import prepare_trial
from qanalyze.graph.names import as_list
from qanalyze.matching.simulated import simulated_candidate
from qanalyze.progress import waiting
from qanalyze.results.schemes import SchemesResult
from qanalyze.results.stats import StatsResult


def run(
    context: ModelContext, options: StatsOptions, tried: Repaired | None = None
) -> StatsResult | SchemesResult:
    """One result, or one for each of several schemes.

    `tried` is the recipe that these options gave in the trial of a fix. Nothing is then calibrated
    or repaired, not even to try further fixes.
    """
    settings = MeasureSettings.of(options)
    prepare_trial()
    with waiting("Loading the model"):
        context.require_float()
    schemes: list[str | None] = [*as_list(options["scheme"])] or [None]
    contexts = {scheme: context.for_scheme(scheme) for scheme in schemes}
    for scheme in schemes:  # every mistake shows before the work starts
        choose_recipe(contexts[scheme], {**options, "scheme": scheme})
    context.outputs(settings.output)
    settings.share(context.data)
    check_reading_options(context)
    # Several schemes are there to be compared, so no fix is tried for them.
    shared = {**options, "quick": options["quick"] or len(schemes) > 1}
    results = [
        _measure(contexts[scheme], shared | {"scheme": scheme}, settings, tried)
        for scheme in schemes
    ]
    if len(results) == 1:
        return results[0]
    return SchemesResult(**context.result_fields(scheme=schemes), results=results)


def _measure(
    context: ModelContext,
    options: Mapping[str, Any],
    settings: MeasureSettings,
    tried: Repaired | None,
) -> StatsResult:
    only = units_up_to(context.reference, settings.limit)
    repaired = tried or repaired_recipe(context, options)
    simulation = repaired.simulate(context, only)
    candidate, recipe = simulated_candidate(context, simulation), simulation.recipe
    result = measure_nodes(context, candidate, settings, recipe, **quant_settings(recipe, options))
    model = (
        checked_file(context, simulation.model) if only is None and settings.part is None else None
    )
    result = replace(result, recipe=recipe, steps=repaired.steps, _model=model)
    repaired = replace(repaired, recipe=recipe)
    result = advised(context, options, result, simulation.model, repaired, may_start_over=not tried)
    if model is None or result.verdict is None:
        return result
    verdict, untried = simulation_tried(context, result.verdict, settings.output, simulation)
    return replace(result, verdict=verdict, notes=[*result.notes, *untried])
