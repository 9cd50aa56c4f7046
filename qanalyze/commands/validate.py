"""`validate`: run the float model and a candidate on the same samples, and score both."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.commands.common.other_model import with_inner_tensors
from qanalyze.commands.common.quantizing import repaired_recipe
from qanalyze.commands.common.recipe import (
    quant_settings,
    refuse_quant_options,
)
from qanalyze.commands.options import ValidateOptions
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.evaluate.device import traced
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.latency import timed
from qanalyze.evaluate.recognition import reading_of, task_fields
from qanalyze.evaluate.references import check_metric
from qanalyze.evaluate.tasks.accumulator import MetricAccumulator
from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.embedding import MOST_QUERIES
from qanalyze.evaluate.tasks.task import Metric, Task
from qanalyze.evaluate.verdict import VOID_REASONS, Judge, sized
from qanalyze.graph.load import ModelSource
from qanalyze.graph.save import saved_size
from qanalyze.matching.outputs import ValidatedModel, given_model
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.metrics import Score
from qanalyze.results.validate import Changed, ValidateResult
from qanalyze.results.verdict import Verdict, disagreement
from qanalyze.rewrite.branches import inline_branches

_KEPT_SAMPLES = 100


def run(
    context: ModelContext, options: ValidateOptions, other: ModelSource | None
) -> ValidateResult:
    """Score `other`, or else what `quantize` would write."""
    max_drop, metric = options["max_drop"], options["metric"]
    candidate = None
    if other is None:
        context.require_float()
    else:
        refuse_quant_options(options)
        candidate = given_model(context, other)
    if options["output"] and len(found := context.outputs(options["output"])) > 1:
        raise OptionError(f"--output matches {listing(found)}, but validate scores one. Name it.")
    reading = reading_of(context)
    chosen, decision = reading.main, reading.decision
    check_metric(context, chosen, metric, limits_a_search=False)
    candidate = candidate or _quantized_model(context, options)
    scored = [name for name in chosen.tensors if name in decision.sources]
    pairs = candidate.pairs(context) | {name: candidate.tensor(context, name) for name in scored}
    model, pairs = with_inner_tensors(context, candidate, decision, pairs)
    names = list(dict.fromkeys([chosen.output, *decision.integers]))
    evaluator = Evaluator(context, names, chosen, ordered=decision.ordered)
    judge = Judge(context, model, None if candidate.recipe else pairs, candidate.recipe)
    # A head that is read before its NonMaxSuppression needs the inner tensors too.
    measured = candidate.model if len(scored) == len(chosen.tensors) else model
    evaluation, verdict = judge.measure(
        evaluator, measured, context.data, pairs, label="Validating"
    )
    verdict = timed(context, verdict, candidate.model, quick=options["quick"])
    verdict = traced(context, verdict, candidate.model)
    plain, deployed = evaluation.task, evaluation.optimized().task
    if plain is None or not len(plain.columns()["sample"]):
        raise ModelError(
            f"{candidate.settings['candidate']} has nothing that stands for "
            f"{listing(chosen.tensors)}. Choose an output that both models have with --output."
        )
    scores = _scores(plain, deployed, metric, context.options.seed)
    columns, notes = (deployed or plain).columns(), evaluation.notes
    if others := [task.output for task in reading.tasks[1:]]:
        notes.append(
            f"The metrics are those of {chosen.output!r}. The verdict also covers "
            f"{listing(others, 3)}, which --output can choose."
        )
    if "reference_vector" in columns and len(columns["sample"]) > MOST_QUERIES:
        notes.append(f"Neighbours were looked up for {MOST_QUERIES:,} evenly spread samples.")
    if 0 < verdict.samples < context.data.samples:
        seen = context.data.samples - verdict.samples
        notes.append(f"{seen:,} of the samples also set the ranges. The verdict leaves them out.")
    elif verdict.headline is not None and verdict.headline.estimated:
        notes.append(
            "The samples are too few to grade by counting, so the verdict's figure is estimated "
            "from the float model's margins. The table has the count."
        )
    missed = None
    if max_drop is not None:
        missed = (
            _missed(scores[0], max_drop, verdict)
            or _other_broken(verdict, chosen)
            or disagreement(
                verdict, evaluation.rows(), [*chosen.outputs, *decision.decided_with(chosen.output)]
            )
        )
    common = task_fields(
        context,
        [*candidate.notes, *notes],
        candidate.files,
        **dict.fromkeys(quant_settings(Recipe(), {})) | candidate.settings,
        metric=scores[0].name,
        max_drop=max_drop,
    )

    def total(key: str) -> int | None:
        return int(columns[key].sum()) if key in columns else None

    return ValidateResult(
        verdict=sized(verdict, context.loaded.size, candidate.size),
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
        target_met=None if max_drop is None else missed is None,
        missed=missed,
        **common,
    )


def _missed(main: Score, max_drop: float, verdict: Verdict) -> str | None:
    """Why the main metric fails `--max-drop`, with or without the runtime's optimisations."""
    if main.candidate_optimized is None or verdict.stand_in or verdict.reason in VOID_REASONS:
        if verdict.stand_in:
            return f"--max-drop needs real samples, as {verdict.reason}"
        return verdict.reason or "the deployed model could not be scored."
    assert main.candidate_unoptimized is not None
    plain = replace(main, change=main.candidate_unoptimized - main.reference)
    for score, how in ((main, " as deployed"), (plain, " without onnxruntime's optimisations")):
        if not score.within(max_drop):
            how = "" if main.candidate == main.candidate_unoptimized else how
            return f"{main.name} worsened by {score.drop:.4g}{how}, and --max-drop is {max_drop:g}."
    return None


def _other_broken(verdict: Verdict, scored: Task) -> str | None:
    """No limit on the main output's metric lets another output be ruined."""
    headline = verdict.headline
    if verdict.grade != "broken" or headline is None or headline.output in scored.outputs:
        return None
    return f"the output {headline.output!r} is broken: {headline.phrase}."


def _quantized_model(context: ModelContext, options: Mapping[str, Any]) -> ValidatedModel:
    simulation = repaired_recipe(context, options).simulate(context)
    recipe, source = simulation.recipe, options["recipe"]
    model = simulation.with_float_names(context.outputs(options["output"]))
    named = Path(source).name if isinstance(source, str | Path) else "the recipe"
    settings = {"candidate": recipe.default.name if source is None else named}
    if options["output"] and simulation.branches == context.branches:  # it may reach into them
        model = inline_branches(model, simulation.branches)
    settings |= quant_settings(recipe, options)
    return ValidatedModel(
        model, settings, simulation.notes, saved_size(simulation.model), (), recipe
    )


def _scores(
    plain: MetricAccumulator,
    optimized: MetricAccumulator | None,
    metric: str | Metric | None,
    seed: int,
) -> list[Score]:
    """The figures as the model is deployed, or without the optimiser if the model fails there."""
    scores = [found.score(seed) for found in (optimized or plain).metrics(metric)]
    if optimized is None:
        return [replace(score, candidate_unoptimized=score.candidate) for score in scores]
    figures = {found.name: found.score().candidate for found in plain.metrics(metric)}
    return [
        replace(
            score,
            candidate_optimized=score.candidate,
            candidate_unoptimized=figures.get(score.name),
        )
        for score in scores
    ]


def _changed(columns: Columns, data: Dataset) -> list[Changed]:
    """Samples whose class changed come first, then those that moved farthest."""
    distances = columns["distance"]
    flips = columns.get("flips", np.zeros(len(distances)))
    order = np.lexsort((-distances, -flips))[:_KEPT_SAMPLES]
    keys = [field.name for field in fields(Changed) if field.name in columns]
    numbered = columns | {"sample": data.original_positions[columns["sample"]]}
    return [
        Changed(
            file=data.sample_name(int(columns["sample"][row])),
            **{key: numbered[key][row].item() for key in keys if not np.isnan(columns[key][row])},
        )
        for row in order
        if distances[row] > 0 or flips[row]
    ]
