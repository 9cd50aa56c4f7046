"""`validate`: run the float model and a candidate on the same samples, and score both."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.commands.common.recipe import (
    choose_recipe,
    quant_settings,
    refuse_quant_options,
    simulate,
)
from qanalyze.commands.options import ValidateOptions
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.errors import OptionError
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.references import check_metric
from qanalyze.evaluate.tasks.accumulator import Columns, MetricAccumulator
from qanalyze.evaluate.tasks.scores import MOST_QUERIES, task_metrics
from qanalyze.evaluate.tasks.task import Metric, choose_task
from qanalyze.graph.load import ModelSource
from qanalyze.matching.outputs import ValidatedModel, given_model
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.validate import Changed, Score, ValidateResult
from qanalyze.rewrite.branches import inline_branches

_KEPT_SAMPLES = 100


def run(
    context: ModelContext, options: ValidateOptions, other: ModelSource | None
) -> ValidateResult:
    """Score `other`, or else what `quantize` would write."""
    max_drop, metric = options["max_drop"], options["metric"]
    if max_drop is not None and not (isinstance(max_drop, int | float) and max_drop >= 0):
        raise OptionError(f"--max-drop is {max_drop!r}. Give 0 or more: 0.01 is one point.")
    candidate = None
    if other is None:
        context.require_float()
    else:
        refuse_quant_options(options)
        candidate = given_model(context, other)
    chosen = choose_task(context, options)
    check_metric(context, chosen, metric)
    candidate = candidate or _quantized_model(context, options)
    pairs = {chosen.output: candidate.tensor(context, chosen.output)}
    evaluator = Evaluator(context, [chosen.output], chosen)
    evaluation = evaluator.measure(candidate.model, context.data, pairs, label="Validating")
    assert evaluation.task is not None
    scores = _scores(evaluation.task, evaluation.optimized().task, metric, context.options.seed)
    columns, notes = evaluation.task.columns(), evaluation.notes
    if "reference_vector" in columns and len(columns["sample"]) > MOST_QUERIES:
        notes.append(f"Neighbours were looked up for {MOST_QUERIES:,} evenly spread samples.")
    common = context.result_fields(
        [*chosen.notes, *candidate.notes, *notes],
        [*candidate.files, *(chosen.labels.files if chosen.labels else ())],
        **dict.fromkeys(quant_settings(Recipe(), {})) | candidate.settings,
        labels=None if chosen.labels is None else chosen.labels.origin,
        metric=scores[0].name,
        max_drop=max_drop,
    )

    def total(key: str) -> int | None:
        return int(columns[key].sum()) if key in columns else None

    return ValidateResult(
        task=chosen.name,
        output=chosen.output,
        samples=len(columns["sample"]),
        metrics=scores,
        flipped=total("flips"),
        broken=total("broken"),
        mended=total("mended"),
        nonfinite=total("nonfinite") or 0,
        changed=_changed(columns, context.data),
        distance_quantiles=np.quantile(
            columns["distance"], np.linspace(0, 1, 101), method="nearest"
        ).tolist(),
        classes=None if chosen.classes is None else list(chosen.classes),
        target_met=None if max_drop is None else scores[0].within(max_drop),
        **common,
    )


def _quantized_model(context: ModelContext, options: Mapping[str, Any]) -> ValidatedModel:
    simulator, simulation = simulate(context, options)
    recipe, notes, source = simulation.recipe, list(simulation.notes), options["recipe"]
    calibrated = recipe.ranges != choose_recipe(context, options).ranges
    if calibrated and context.has_data and context.calib is context.data:
        notes.append("The ranges were set on the samples that are judged. --calib gives others.")
    files = (Path(source),) if isinstance(source, str | Path) else ()
    name = recipe.default.name if source is None else files[0].name if files else "the recipe"
    model = simulation.model
    if simulator.branches == context.branches:  # so that --output reaches into them
        model = inline_branches(model, simulator.branches)
    return ValidatedModel(
        model, quant_settings(recipe, options) | {"candidate": name}, notes, files
    )


def _scores(
    plain: MetricAccumulator,
    optimized: MetricAccumulator | None,
    metric: str | Metric | None,
    seed: int,
) -> list[Score]:
    scores = [found.score(seed) for found in task_metrics(plain, metric)]
    if optimized is None:
        return scores
    pairs = zip(scores, task_metrics(optimized, metric), strict=True)
    return [replace(score, candidate_optimized=fast.score().candidate) for score, fast in pairs]


def _changed(columns: Columns, data: Dataset) -> list[Changed]:
    """Samples whose class changed come first, then those that moved farthest."""
    distances = columns["distance"]
    flips = columns.get("flips", np.zeros(len(distances)))
    order = np.lexsort((-distances, -flips))[:_KEPT_SAMPLES]
    keys = [field.name for field in fields(Changed) if field.name in columns]
    return [
        Changed(
            file=data.sample_name(int(columns["sample"][row])),
            **{key: columns[key][row].item() for key in keys if not np.isnan(columns[key][row])},
        )
        for row in order
        if distances[row] > 0 or flips[row]
    ]
