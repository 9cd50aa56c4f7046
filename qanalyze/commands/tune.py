"""`tune`: the fastest, cheapest or smallest precision mix that meets a target."""

import math
import time
from dataclasses import replace
from functools import partial
from numbers import Real

from qanalyze.algorithms.pipeline import Pipeline
from qanalyze.algorithms.trials import Deadline
from qanalyze.commands.common.metric import refuse_unused_metric
from qanalyze.commands.common.recipe import choose_recipe, quant_settings, sealed
from qanalyze.commands.common.steps import choose_steps, with_wide_head
from qanalyze.commands.common.target import check_target
from qanalyze.commands.options import TuneOptions, is_default
from qanalyze.context.model import ModelContext
from qanalyze.context.trial import checked_file
from qanalyze.errors import OptionError, listing
from qanalyze.evaluate.device import traced
from qanalyze.evaluate.latency import with_speedup
from qanalyze.evaluate.objectives import Objective, judged_outputs, search_evaluator
from qanalyze.evaluate.recognition import reading_of, task_fields
from qanalyze.evaluate.references import check_metric
from qanalyze.evaluate.verdict import sized
from qanalyze.execute.timing import can_be_timed
from qanalyze.graph.names import as_list
from qanalyze.graph.save import saved_size
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import Recipe
from qanalyze.recipes.schemes import SCHEMES, Scheme
from qanalyze.results.tune import TuneResult, TuneTrial
from qanalyze.results.verdict import AS_FAST
from qanalyze.search.precision.context import FinalModel, TuningContext, calibration_for_tuning
from qanalyze.search.precision.levels import read_allow
from qanalyze.search.precision.search import TuningSearch
from qanalyze.search.precision.start import cheapest_start
from qanalyze.search.precision.target import QualityTarget

_FEW_HELD_OUT = 8


def run(context: ModelContext, options: TuneOptions) -> TuneResult:
    """Search, and report on the model found."""
    began = time.monotonic()
    max_drop, metric = options["max_drop"], options["metric"]
    allow, minimize, time_limit = options["allow"], options["minimize"], options["time_limit"]
    target, output = QualityTarget.of(options), options["output"]
    if minimize not in (None, "latency", "cost", "size"):
        raise OptionError(f"--minimize is {minimize!r}. Choose latency, cost or size.")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise OptionError(f"--time-limit is a number of seconds above 0, not {time_limit!r}.")
    refuse_unused_metric(options)
    if not context.has_data:
        raise OptionError("tune measures what helps, so it needs real samples. Pass --data.")
    context.require_float()
    recipe = choose_recipe(context, options)
    minimize = minimize or (
        "latency" if _has_kernels(recipe) and can_be_timed(context.runtime) else "cost"
    )
    if minimize == "latency" and not can_be_timed(context.runtime):
        raise OptionError(
            f"--minimize latency needs a runtime to time, and {context.target.name} has none here. "
            "Choose cost or size."
        )
    allowed, notes = read_allow(allow, minimize, context.target), []
    check_target(context)
    if recipe.branches not in (None, context.branches):
        notes.append("The recipe was for other branches of an If. Those of this data were tuned.")
    main_task = reading_of(context).main
    task = None if max_drop is None else main_task
    metric_name = task and check_metric(context, task, metric)
    given = recipe.default.name
    if allow and options.get("recipe") is None:
        recipe = cheapest_start(context, recipe, allowed, minimize, judged_outputs(context))
    scheme = {} if recipe.default.name == given else {"scheme": recipe.scheme}
    recipe = choose_recipe(context, {**options, **scheme}, fused=minimize != "cost")
    recipe = replace(recipe, branches=None, unreached=None)
    if recipe.default.name != given:
        allowed = list(dict.fromkeys([*allowed, given]))
        notes.append(
            f"The search started from {recipe.default.name}, which --allow lists, not {given}."
        )
    elif allow and given not in allowed:
        notes.append(
            f"Nodes that were not raised are {given}, the start, though --allow does not list it. "
            "If the hardware lacks it, start from another --scheme."
        )
    deadline = Deadline(began + (math.inf if time_limit is None else time_limit))
    start = partial(_start, context, options, deadline)
    evaluator, fallback = (
        search_evaluator(context, task),
        minimize == "latency" and "float" in allowed,
    )
    tuning = TuningContext(evaluator, start(recipe, fallback=fallback), target, metric, output)
    may_widen = tuning.made.stopped is None and not set(allowed) <= {recipe.default.name}
    # A second start takes as long as the first, and must leave as much time again for the search.
    has_time = deadline.at - time.monotonic() > 2 * (time.monotonic() - began)
    may_start_again = tuning.made.has_fitted and may_widen and has_time
    if may_start_again and FinalModel(tuning, tuning.start).missed:
        # The search widens nodes one by one, and a fitted layer suits only the formats that it saw.
        alone = start(recipe, fallback=fallback, fit=False)
        tuning = (
            tuning if alone.stopped else TuningContext(evaluator, alone, target, metric, output)
        )
    tuning.deadline, weights_only = deadline, None
    may_switch = is_default(options) and "float" in allowed and recipe.default.activations != FLOAT
    if minimize == "latency" and may_switch:
        lighter = Scheme(recipe.default.weights, FLOAT)
        named = lighter.name if lighter.name in SCHEMES else lighter
        weights_only = partial(start, replace(recipe, scheme=named), fallback=False, fit=False)
    search = TuningSearch(tuning, allowed, minimize, weights_only)
    search.run()
    finished = search.finish()
    best, confirmed, costs = finished.candidate, finished.confirmed, tuning.costs
    quality, size = confirmed.quality, saved_size(finished.simulation.model)
    recipe_made, verdict = finished.simulation.recipe, confirmed.verdict
    check_target(context, finished.simulation.model)
    verdict = traced(context, verdict, finished.simulation.model)
    speedup, curve = search.curve.time(best), search.curve.points(best)
    notes += [*finished.simulation.notes, *confirmed.notes, *_notes(tuning, finished)]
    if search.leans_on_held_out:
        recipe_made = replace(
            recipe_made, seen=context.holdout.seen(recipe_made.seen, context.data)
        )
        notes.append(
            "The held-out samples scored far lower than the others at first, so they took part in "
            "the search. Check the model on new data, or tune on more."
        )
    held_out = tuning.held_out
    unseen = held_out is not None and context.holdout.unseen(held_out, recipe_made.seen) is held_out
    verdict = replace(verdict, unseen=unseen, zero_inputs=recipe_made.zero_inputs)
    verdict = with_speedup(context, verdict, speedup)
    common = task_fields(
        context,
        notes,
        **quant_settings(recipe, options),
        **vars(target),
        metric=metric_name,
        allow=allowed,
        minimize=minimize,
        time_limit=time_limit,
        output=as_list(output),
    )
    return TuneResult(
        **common,
        verdict=sized(verdict, context.loaded.size, size),
        target_met=finished.missed is None and (verdict.grade == "good" or not target.good),
        stopped=search.stopped,
        output_qsnr=quality.output_qsnr,
        search=finished.searched.quality,
        held_out=None if tuning.held_out is None else quality,
        cost=best.cost,
        cost_start=tuning.start.cost,
        cost_float=costs.of_float,
        bytes_before=context.loaded.size,
        bytes_after=size,
        outputs=confirmed.outputs,
        mix=costs.mix(best.plan),
        steps=search.steps,
        changes=list(best.changes),
        trials=[
            TuneTrial(
                action=tried.action,
                output_qsnr=tried.quality.output_qsnr,
                cost=costs.share(tried.cost),
                weight_bytes=tried.weight_bytes,
                met=target.met(tried.quality),
            )
            for tried in tuning.tried
        ],
        curve=curve,
        float_is_fastest=minimize == "latency" and speedup is not None and speedup < 1 / AS_FAST,
        recipe=sealed(recipe_made, finished.simulation.model),
        _model=checked_file(context, finished.simulation.model),
    )


def _has_kernels(recipe: Recipe) -> bool:
    """Whether a CPU has kernels for it. If not, its time here says nothing of a device's."""
    scheme = recipe.default
    return recipe.placement == "fused" and (scheme.activations == FLOAT or scheme.weights.bits == 8)


def _start(
    context: ModelContext,
    options: TuneOptions,
    deadline: Deadline,
    recipe: Recipe,
    *,
    fallback: bool,
    fit: bool = True,
) -> Pipeline:
    """What `quantize` would make of `recipe`, on the samples that are not held out."""
    recipe = with_wide_head(context, recipe, options)
    pipeline = Pipeline(Objective(context), recipe, calibration_for_tuning(context), deadline)
    pipeline.run_until_stopped(choose_steps(context, recipe, options, fallback=fallback, fit=fit))
    return pipeline


def _notes(tuning: TuningContext, finished: FinalModel) -> list[str]:
    notes = []
    if tuning.held_out is None:
        notes.append("The data cannot be divided, so nothing was held out to confirm the model on.")
    elif tuning.held_out.samples < _FEW_HELD_OUT:
        notes.append(
            f"Few samples were held out ({tuning.held_out.samples}), so other data may score "
            "lower. Pass 64 or more."
        )
    if finished.missed is not None and finished.missed.fault is not None:
        notes.append(f"The target is missed, as {finished.missed.fault}")
    unreached = tuning.context.layers_outside(tuning.context.flat)
    if unreached and not finished.simulation.recipe.subgraphs:
        notes.append(
            "Nodes in loops or in branches not taken stay in float, and outside the cost: "
            f"{listing(unreached, 3)}."
        )
    return notes
