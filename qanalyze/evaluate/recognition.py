"""Giving each output of a model its task.

`--task` and `--decode` come first, then the labels, then a config.json beside the model, and then
whatever each task finds in the graph and the values. A name alone only presumes a task.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.data import Labels, read_labels
from qanalyze.data.image_labels import ImageFit
from qanalyze.data.labels import read_classes
from qanalyze.errors import DataError, FormatError, OptionError
from qanalyze.evaluate.describing import gather_evidence
from qanalyze.evaluate.evaluator import Evaluator, decision_of
from qanalyze.evaluate.sets import picked_rows
from qanalyze.evaluate.survey import SURVEYED_SAMPLES, Survey, survey
from qanalyze.evaluate.tasks.classification import SCORE_NAMES, Classification, class_axis
from qanalyze.evaluate.tasks.detection import Detection
from qanalyze.evaluate.tasks.embedding import EMBEDDING_NAMES, Embedding
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.registry import TASKS
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.segmentation import Segmentation
from qanalyze.evaluate.tasks.task import Sign, Task
from qanalyze.evaluate.variation import Variation
from qanalyze.folder.images import configured_resize
from qanalyze.folder.task import configured_classes, configured_pooling, configured_task
from qanalyze.graph.deciding import Decision

_CONFIG = "config.json"
_OPTIONS = ("output", "task", "decode", "labels", "classes", "metric", "top_k", "neighbours")


@dataclass(frozen=True, eq=False)
class Reading:
    """The tasks of a model, with all that is needed to judge its outputs."""

    tasks: Sequence[Task]
    """The tasks, with the main one first."""
    decision: Decision
    variation: Variation

    @property
    def main(self) -> Task:
        return self.tasks[0]

    def deciding(self, task: Task) -> list[str]:
        """The names of the tensors that decide a task's outputs."""
        sources = {name for output in task.outputs for name in self.decision.sources[output]}
        return [tensor.name for tensor in self.decision.tensors if tensor.name in sources]


def reading_of(context: ModelContext, *, automatic: bool = False) -> Reading:
    """The tasks of the context's model, under the options of its call.

    With `automatic`, the options are ignored. The default model is made for that reading, so that
    it is the same however it is judged.
    """
    options = {} if automatic else {k: v for k, v in context.given.items() if k in _OPTIONS}
    options = {key: value for key, value in options.items() if value is not None}
    return context.once(f"reading with {sorted(options)}", partial(_read, context, options))


def task_fields(
    context: ModelContext, notes: Sequence[str], files: Sequence[Path] = (), **settings: Any
) -> dict[str, Any]:
    """`ModelContext.result_fields` for a result with a verdict, with its labels and notes."""
    settings = {"task": context.given.get("task"), "labels": None} | settings
    if (reading := checked_reading(context)) is not None:
        notes = [*(note for task in reading.tasks for note in task.notes), *notes]
        if (labels := reading.main.labels) is not None:
            files, settings["labels"] = [*files, *labels.files], labels.origin
    return context.result_fields(notes, files, **settings)


def check_reading_options(context: ModelContext) -> None:
    """Show a mistake in `--task`, `--labels` and the like before the work starts.

    Without them the outputs are looked at later, when calibration has computed most of them.
    """
    if any(context.given.get(key) is not None for key in ("output", "task", "decode", "labels")):
        checked_reading(context)


def checked_reading(context: ModelContext) -> Reading | None:
    """Return `reading_of(context)` if there are samples or labels, and otherwise None."""
    return (
        reading_of(context) if context.has_data or context.given.get("labels") is not None else None
    )


def _read(context: ModelContext, options: Mapping[str, Any]) -> Reading:
    decision = decision_of(context, options.get("output"))
    seen = _survey(context, decision, options)
    frame, shapes = seen.first.frame, {n: np.shape(seen.examples[n][0]) for n in decision.sources}
    ordered = decision.ordered.items()
    sets = [n for n, picks in ordered if n in shapes and picked_rows(frame, shapes[n], picks)]
    decision = replace(decision, selected=list(dict.fromkeys([*decision.selected, *sets])))
    evidence = replace(gather_evidence(context, decision, seen), decode=options.get("decode"))
    tasks = [_main_task(context, options, evidence, seen.first)]
    for output in evidence.outputs:
        if not _is_covered(output, tasks, decision):
            taken = {name for task in tasks for name in task.outputs}
            rest = replace(evidence, outputs=[o for o in evidence.outputs if o.name not in taken])
            rest = replace(rest, decode=None, suppression=None)
            is_plain = options.get("task") == Regression.name and output.is_float
            tasks.append(_as(Regression, output, rest) if is_plain else _recognised(output, rest))
    tasks = [_pooled_as_configured(context, task, evidence) for task in tasks]
    return Reading(tasks, decision, Variation(context.reference.values, seen.centres))


def _survey(context: ModelContext, decision: Decision, options: Mapping[str, Any]) -> Survey:
    names = [*decision.sources, *(tensor.name for tensor in decision.tensors)]
    names = list(dict.fromkeys(names))
    # A language model's logits are large, and only their width is needed, so one sample will do.
    is_language = context.language is not None and names == [context.language.logits]
    samples = 1 if is_language and options.get("task") in (None, "language") else SURVEYED_SAMPLES
    run = partial(survey, context, names, Evaluator(context, []).sentinels, samples)
    key = context.reference, context.data, context.padding, names, samples
    return context.cache.get("survey of --output" if options.get("output") else "survey", key, run)


def _is_covered(output: SeenTensor, tasks: Sequence[Task], decision: Decision) -> bool:
    """Whether some task already judges this output, or the tensors that decide it."""
    if any(output.name in task.outputs for task in tasks):
        return True
    answers = (name for task in tasks if not isinstance(task, Regression) for name in task.outputs)
    judged = {source for name in answers for source in decision.sources[name]}
    return decision.sources[output.name] <= judged


def _as(kind: type[Task], output: SeenTensor, evidence: Evidence, basis: str = "--task") -> Task:
    return replace(kind.of(output, evidence), sign=Sign(basis))


def _recognised(output: SeenTensor, evidence: Evidence) -> Task:
    """The first task that recognises the output. Regression, which is last, recognises any."""
    is_empty = not output.examples[0].size
    kinds: Sequence[type[Task]] = [Detection, Regression] if is_empty else list(TASKS.values())
    signs = ((kind, kind.recognise(output, evidence)) for kind in kinds)
    kind, sign = next((kind, sign) for kind, sign in signs if sign is not None)
    return replace(kind.of(output, evidence), sign=sign)


def _main_task(
    context: ModelContext, options: Mapping[str, Any], evidence: Evidence, first: SampleBatch
) -> Task:
    output = evidence.outputs[0]
    wish, metric, given = _requested_task(options), options.get("metric"), options.get("labels")
    names = read_classes(options.get("classes"))
    labels = read_labels(given, context.data, _image_fit(context, evidence))
    if wish is None and labels is not None and (labels.boxes or labels.masks):
        wish = ("detection" if labels.boxes else "segmentation"), "the labels"
    task = (
        _as(TASKS[wish[0]], output, evidence, wish[1])
        if wish
        else _likely(context, options, evidence)
    )
    names = names or _configured_names(context, task, labels)
    task = replace(task, custom=metric if callable(metric) else None, classes=names)
    if labels is not None:
        try:
            labelled = task if wish else _fitting_labels(task, labels, output, evidence)
            labelled = replace(labelled, custom=task.custom).with_labels(labels, names)
            _check_on_batch(labelled, first)
            task = labelled
        except DataError as error:
            if given is not None and not callable(metric):
                raise
            unused = "The data's own labels" if given is None else "In built-in metrics, the labels"
            why = str(error).partition(" Leave out --labels")[0] if given is None else error
            notes = (*task.notes, f"{unused} were not used: {why}")
            task = replace(task, notes=notes, labels=None if given is None else labels)
    if evidence.decode is not None:
        _check_on_batch(task, first)
    return _with_top_k_and_neighbours(task, options, context.data.samples)


def _configured_names(
    context: ModelContext, task: Task, labels: Labels | None
) -> tuple[str, ...] | None:
    """The classes that the configuration names, if the output and any named labels fit them.

    A label matches in any case, and also the first of several synonyms: "tench, Tinca tinca". If
    only some labels match, the task then refuses the others.
    """
    try:
        names = configured_classes(context.opener.configuration)
    except FormatError:
        return None  # another note already reports the bad file
    if names is None or getattr(task, "width", None) != len(names):
        return None
    if labels is None or labels.names is None:
        return names
    places = {name.partition(",")[0].casefold(): at for at, name in enumerate(names)}
    places |= {name.casefold(): at for at, name in enumerate(names)}
    spelt = {places.get(label.casefold()): label for label in labels.names}
    if spelt.keys() == {None}:
        # No label matches, as with ImageNet's folders, whose sorted order is the model's.
        return None
    return tuple(spelt.get(at, name) for at, name in enumerate(names))


def _pooled_as_configured(context: ModelContext, task: Task, evidence: Evidence) -> Task:
    """Give an embedding task the pooling that sentence-transformers has saved beside the model."""
    if not isinstance(task, Embedding):
        return task
    output = next(output for output in evidence.outputs if output.name == task.output)
    try:
        pooling = configured_pooling(context.opener.configuration)
    except FormatError as error:
        return replace(task, notes=(*task.notes, f"The model's pooling was not used: {error}"))
    return task if pooling is None or len(output.shape) != 3 else task.pooled_by(pooling, output)


def _check_on_batch(task: Task, first: SampleBatch) -> None:
    """Run the task on one batch, to refuse unsuitable labels or functions before any long work."""
    task.observe(first.reading(task.tensors), detailed=False)


def _requested_task(options: Mapping[str, Any]) -> tuple[str, str] | None:
    """The task that the user asks for, and the flag that asks for it."""
    task = options.get("task")
    if task == "generation":
        raise OptionError(
            "--task generation is for an encoder with its decoder. Name the folder that holds both."
        )
    if options.get("decode") is not None:
        if task not in (None, "detection"):
            raise OptionError(f"--decode is for detection, but --task is {task}. Leave one out.")
        return "detection", "--decode"
    return None if task is None else (task, "--task")


def _likely(context: ModelContext, options: Mapping[str, Any], evidence: Evidence) -> Task:
    """The task of the main output, where the user names none."""
    output = evidence.outputs[0]
    task = _recognised(output, evidence)
    if not options.get("output"):
        try:
            task = _configured(
                task, configured_task(context.opener.configuration), output, evidence
            )
        except (DataError, FormatError) as error:
            task = replace(task, notes=(f"The {_CONFIG} beside the model was not used: {error}",))
    # These flags make sense for only one kind of output.
    wants_classes = (
        options.get("metric") in ("agreement", "kl") or options.get("classes") is not None
    )
    if wants_classes and isinstance(task, Regression | Embedding):
        return _as(Classification, output, evidence, "--metric or --classes")
    wants_neighbours = options.get("metric") == "recall" or options.get("neighbours")
    if wants_neighbours and not isinstance(task, Embedding):
        return _as(Embedding, output, evidence, "--metric or --neighbours")
    return task


def _configured(task: Task, name: str | None, output: SeenTensor, evidence: Evidence) -> Task:
    """Replace a guessed task with the one in config.json, if the output fits it.

    A configuration describes the whole network, and the export may lack its head.
    """
    if name is None or (not task.sign.presumed and not isinstance(task, Regression)):
        return task
    is_vector = output.is_named(EMBEDDING_NAMES)
    if name == "embedding":
        fits = is_vector
    else:
        fits = not is_vector and (len(evidence.outputs) == 1 or output.is_named(SCORE_NAMES))
    return _as(TASKS[name], output, evidence, _CONFIG) if fits else task


def _fitting_labels(task: Task, labels: Labels, output: SeenTensor, evidence: Evidence) -> Task:
    """The task that the labels are for: the one that was recognised, if they suit that."""
    values, is_named = labels.values, labels.names is not None
    width = output.shape[class_axis(output)] if output.is_float else 0
    is_binary = is_named or bool(np.isin(values, (0, 1)).all())
    is_whole = is_named or bool((values == np.round(values)).all())
    has_rows = values.ndim > 1 and values.shape[-1] == width > 1
    if task.name in ("detection", "ranking"):
        return task
    kind: type[Task] = Regression
    is_like_output = values[0].size == output.examples[0][0].size and width > 1
    if is_like_output and not is_binary:
        # These are regression targets, even if they are whole numbers, as an image's pixels are.
        pass
    elif has_rows and is_binary and not is_named:
        is_one_hot = bool((values.sum(-1) == 1).all()) and task.name != "multilabel"
        kind = Classification if is_one_hot else TASKS["multilabel"]
    elif is_binary if width == 1 else (not has_rows if is_whole else values.ndim == 1):
        has_pixels = values.ndim > 2 and len(output.shape) > 2
        kind = Segmentation if has_pixels else Classification
    if kind is Classification and isinstance(task, Embedding):
        return task  # its `with_labels` will refuse them
    if isinstance(task, kind):
        return replace(task, sign=Sign("the labels")) if _is_guess(task) else task
    return _as(kind, output, evidence, "the labels")


def _is_guess(task: Task) -> bool:
    return task.sign.presumed or type(task) is Regression


def _image_fit(context: ModelContext, evidence: Evidence) -> ImageFit | None:
    source = context.given.get("calib") if context.sources[1] is None else context.sources[1]
    resize = context.options.resize
    # Where a side of the input is open, an image keeps its proportions and fills the input.
    sides = (size for spec in context.data.inputs for size in (spec.shape or [None])[-3:])
    is_fixed = all(isinstance(size, int) for size in sides)
    if not isinstance(source, str | os.PathLike) or context.data.sample_name(0) is None:
        return None
    if evidence.image_size is None or resize == "stretch":
        return None
    published = configured_resize(context.opener.configuration)
    if resize is None:
        configured = published and published.for_input(*evidence.image_size)
        is_cropped = configured is not None and configured.crop is not None
        return (
            ImageFit(Path(source), True, *evidence.image_size, configured) if is_cropped else None
        )
    if not is_fixed and not (published and published.final_size):
        return None
    return ImageFit(Path(source), resize == "crop", *evidence.image_size)


def _with_top_k_and_neighbours(task: Task, options: Mapping[str, Any], samples: int) -> Task:
    top_k, neighbours = options.get("top_k"), options.get("neighbours")
    for flag, k in (("--top-k", top_k), ("--neighbours", neighbours)):
        if k is not None and not (isinstance(k, int | np.integer) and k > 0):
            raise OptionError(f"{flag} is {k!r}. Give a whole number, 1 or more.")
    if top_k is not None:
        if not (isinstance(task, Classification) and task.truth is not None and top_k < task.width):
            raise OptionError(
                f"--top-k {top_k} needs --labels and scores for more than {top_k} classes, but "
                f"{task.output!r} does not have both, judged as {task.name}. Leave it out."
            )
        task = replace(task, top_k=top_k)
    if neighbours is not None:
        if not (isinstance(task, Embedding) and neighbours < samples):
            raise OptionError(
                f"--neighbours {neighbours} needs more than {neighbours} embeddings, but there are "
                f"{samples} samples, judged as {task.name}. Lower it, or pass --task embedding."
            )
        task = replace(task, neighbours=neighbours)
    return task
