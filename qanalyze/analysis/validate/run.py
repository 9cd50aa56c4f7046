"""`validate`: run the float model and a candidate on the same samples, and score both."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Unpack, cast

import numpy as np
import onnx

from qanalyze.analysis.choices import QUANT_KEYS, QuantOptions, open_subject
from qanalyze.analysis.subject import Subject
from qanalyze.analysis.validate.candidate import Candidate, given_candidate, simulated_candidate
from qanalyze.analysis.validate.probe import check_metric
from qanalyze.analysis.validate.result import Changed, Score, ValidateResult
from qanalyze.analysis.validate.scores import MOST_QUERIES, measures
from qanalyze.analysis.validate.tally import Columns, Tally
from qanalyze.analysis.validate.task import Metric, Task, TaskOptions, choose_task
from qanalyze.data import Dataset, DataSource, LabelSource
from qanalyze.data.labels import ClassSource
from qanalyze.errors import ModelError, OptionError
from qanalyze.execute.walk import Path, Walk
from qanalyze.graph.load import LoadedModel, ModelSource

_KEPT_SAMPLES = 100
_CANDIDATE, _OPTIMIZED = "candidate", "optimized"


def validate(
    model: ModelSource,
    other: ModelSource | DataSource = None,
    data: DataSource = None,
    *,
    labels: LabelSource = None,
    classes: ClassSource = None,
    metric: str | Metric | None = None,
    task: str | None = None,
    output: str | Sequence[str] | None = None,
    top_k: int | None = None,
    neighbours: int | None = None,
    max_drop: float | None = None,
    **options: Unpack[QuantOptions],
) -> ValidateResult:
    """Score the float `model` beside `other`, or beside its own form under a scheme or recipe.

    Call it as `validate(model, data)` or `validate(model, other, data)`. `metric` names the main
    metric, or is a function `metric(labels, outputs)` of all samples, for which higher is better.
    """
    if max_drop is not None and not (isinstance(max_drop, int | float) and max_drop >= 0):
        raise OptionError(f"--max-drop is {max_drop!r}. Give 0 or more: 0.01 is one point.")
    if data is None and not _is_model(other):
        other, data = None, other
    if other is None:
        subject, candidate = open_subject(model, data, options), None
    else:
        plain: Any = {key: item for key, item in options.items() if key not in QUANT_KEYS}
        subject = Subject(model, data, plain)
        candidate = given_candidate(subject, cast(ModelSource, other), options)
    wishes = TaskOptions(labels=labels, classes=classes, metric=metric, task=task, output=output)
    chosen = choose_task(subject, wishes | {"top_k": top_k, "neighbours": neighbours})
    check_metric(subject, chosen, metric)
    candidate = candidate or simulated_candidate(subject, options)
    tallies, notes = _run(subject, candidate, chosen)
    scores = _scores(tallies, metric, subject.options.seed)
    columns = tallies[0].columns()
    if "reference_vector" in columns and len(columns["sample"]) > MOST_QUERIES:
        notes.append(f"Neighbours were looked up for {MOST_QUERIES:,} evenly spread samples.")
    common = subject.common(
        [*chosen.notes, *candidate.notes, *notes],
        **candidate.settings,
        labels=None if chosen.labels is None else chosen.labels.origin,
        metric=scores[0].name,
        max_drop=max_drop,
    )
    common["_inputs"] += (*candidate.files, *(chosen.labels.files if chosen.labels else ()))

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
        changed=_changed(columns, subject.data),
        distance_quantiles=np.quantile(
            columns["distance"], np.linspace(0, 1, 101), method="nearest"
        ).tolist(),
        classes=None if chosen.classes is None else list(chosen.classes),
        target_met=None if max_drop is None else scores[0].within(max_drop),
        **common,
    )


def _is_model(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).lower().endswith((".onnx", ".qnz"))
    return isinstance(source, onnx.ModelProto | LoadedModel)


def _run(subject: Subject, candidate: Candidate, task: Task) -> tuple[list[Tally], list[str]]:
    """The candidate's tally, then that of the same model with onnxruntime's optimisations."""
    name = candidate.tensor(subject, task.output)
    paths = {_CANDIDATE: Path(candidate.model)}
    tallies = [Tally(task, (_CANDIDATE, name)), Tally(task, (_OPTIMIZED, name))]
    notes = []
    try:
        optimized = {_OPTIMIZED: Path(candidate.model, whole=True, optimized=True)}
        walk = Walk(subject.reference, tallies, paths | optimized, subject.mask)
    except ModelError as error:
        tallies = tallies[:1]
        walk = Walk(subject.reference, tallies, paths, subject.mask)
        notes.append(f"With its default optimisations, {error}")
    walk.run(subject.data, "Validating")
    return tallies, notes


def _scores(tallies: Sequence[Tally], metric: str | Metric | None, seed: int) -> list[Score]:
    plain, *optimized = (measures(tally, metric) for tally in tallies)
    scores = [measure.score(seed) for measure in plain]
    for others in optimized:
        scores = [
            replace(score, candidate_optimized=other.score().candidate)
            for score, other in zip(scores, others, strict=True)
        ]
    return scores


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
