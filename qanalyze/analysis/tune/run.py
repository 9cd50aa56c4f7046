"""`tune`: the cheapest precision mix that meets a target."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Unpack

from qanalyze.analysis.choices import QuantOptions, choose_recipe, open_subject, quant_settings
from qanalyze.analysis.sensitivity.cases import judged_outputs
from qanalyze.analysis.tune.confirm import Finished
from qanalyze.analysis.tune.levels import read_allow
from qanalyze.analysis.tune.result import Trial, TuneResult
from qanalyze.analysis.tune.search import Search
from qanalyze.analysis.tune.start import cheapest_start
from qanalyze.analysis.tune.target import Target
from qanalyze.analysis.tune.workshop import Workshop
from qanalyze.analysis.validate.probe import Probe
from qanalyze.analysis.validate.task import Metric
from qanalyze.data import DataSource, LabelSource
from qanalyze.errors import OptionError, listing
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list
from qanalyze.graph.operators import multiplies
from qanalyze.graph.save import saved_size
from qanalyze.graph.traverse import all_nodes, name_of

_FEW_HELD_OUT = 8


def tune(
    model: ModelSource,
    data: DataSource = None,
    *,
    min_output_qsnr: float | None = None,
    min_cos: float | None = None,
    max_drop: float | None = None,
    metric: str | Metric | None = None,
    labels: LabelSource = None,
    allow: str | Sequence[str] | None = None,
    minimize: str = "cost",
    time_limit: float | None = None,
    output: str | Sequence[str] | None = None,
    **options: Unpack[QuantOptions],
) -> TuneResult:
    """Find the cheapest quantized model that meets a target. See `.target_met` on the result.

    The keywords are the flags of `qanalyze tune`. The result has `.model`, `.save(path)` and
    `.recipe`. An interrupt ends the search, and the best model so far is returned.
    """
    began = time.monotonic()
    target, allowed = Target(min_output_qsnr, min_cos, max_drop), read_allow(allow)
    if minimize not in ("cost", "size"):
        raise OptionError(f"--minimize is {minimize!r}. Choose cost or size.")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise OptionError(f"--time-limit is a number of seconds above 0, not {time_limit!r}.")
    if max_drop is None and not (metric is None and labels is None):
        raise OptionError("--metric and --labels are for --max-drop. Add it, or leave them out.")
    subject = open_subject(model, data, options)
    recipe = choose_recipe(subject, options)
    notes = []
    if recipe.branches not in (None, subject.branches):
        notes.append("The recipe was for other branches of an If. Those of this data were tuned.")
    probe = None if max_drop is None else Probe(subject, metric, labels, output)
    outputs = judged_outputs(subject, output)
    recipe, given = replace(recipe, branches=None), recipe.default.name
    if allow and options.get("recipe") is None:
        recipe = cheapest_start(subject, recipe, allowed, minimize, outputs)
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
    shop = Workshop(subject, recipe, outputs, target, probe)
    shop.deadline = began + (math.inf if time_limit is None else time_limit)
    search = Search(shop, allowed, minimize)
    search.run()
    finished = search.finish()
    best, confirmed, costs = finished.candidate, finished.confirmed, shop.costs
    notes += [*finished.simulation.notes, *confirmed.notes, *_notes(shop, finished, output)]
    if search.leans_on_held_out:
        notes.append(
            "The held-out samples scored far lower than the others at first, so they took part in "
            "the search. Check the model on new data, or tune on more."
        )
    common = subject.common(
        [*notes, *(probe.notes if probe else ())],
        **quant_settings(recipe, options),
        **vars(target),
        metric=probe.name if probe else None,
        allow=allowed,
        minimize=minimize,
        time_limit=time_limit,
        output=as_list(output),
    )
    common["_inputs"] += tuple(probe.files) if probe else ()
    return TuneResult(
        **common,
        target_met=all(map(target.met, finished.figures_to_meet)),
        stopped=search.stopped,
        output_qsnr=confirmed.quality.output_qsnr,
        search=finished.searched.quality,
        held_out=None if shop.held_out is None else confirmed.quality,
        cost=best.cost,
        cost_start=shop.start.cost,
        cost_float=costs.of_float,
        bytes_before=subject.loaded.size,
        bytes_after=saved_size(finished.simulation.model),
        outputs=confirmed.outputs,
        mix=costs.mix(best.plan),
        steps=search.steps,
        changes=list(best.changes),
        trials=[
            Trial(
                action=tried.action,
                output_qsnr=tried.quality.output_qsnr,
                cost=costs.share(tried.cost),
                weight_bytes=tried.weight_bytes,
                met=target.met(tried.quality),
            )
            for tried in shop.tried
        ],
        recipe=finished.simulation.recipe,
        _model=finished.simulation.model,
    )


def _notes(shop: Workshop, finished: Finished, output: str | Sequence[str] | None) -> list[str]:
    notes = []
    if shop.held_out is None:
        notes.append("The data is one batch, so nothing was held out to confirm the model on.")
    elif shop.held_out.samples < _FEW_HELD_OUT:
        notes.append(
            f"Few samples were held out ({shop.held_out.samples}), so other data may score lower. "
            "Pass 64 or more."
        )
    if others := [name for name in shop.subject.outputs(output) if name not in shop.outputs]:
        notes.append(f"Outputs that are not float were not judged: {listing(others, 3)}.")
    if finished.confirmed.quality.output_qsnr is None:
        notes.append(
            "An output is empty or changes its shape. Judge the tensors ahead of it with --output."
        )
    reached = {name_of(node) for node in shop.subject.flat.graph}
    products = map(name_of, filter(multiplies, all_nodes(shop.subject.nested.graph)))
    if unreached := [name for name in products if name not in reached]:
        notes.append(
            "Nodes in loops or in branches not taken stay in float, and outside the cost: "
            f"{listing(unreached, 3)}."
        )
    return notes
