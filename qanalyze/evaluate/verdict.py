"""Running a model as it is deployed, beside the float one, to gather the sums of its verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.data.split import at_most
from qanalyze.errors import QAnalyzeError
from qanalyze.evaluate.answers import add_equal
from qanalyze.evaluate.device import device_run, vendor_graph
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import (
    UNCUT_FLOAT_MODEL,
    Evaluator,
    OutputObserver,
    deployed_graph,
    expected_key,
    is_float_output,
)
from qanalyze.evaluate.grading import conclude
from qanalyze.evaluate.recognition import reading_of
from qanalyze.evaluate.sets import in_float_order
from qanalyze.evaluate.task_observer import TaskObserver
from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.verdict_sums import VerdictSums
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer, PairedGraph
from qanalyze.execute.paired import PairedExecutor
from qanalyze.execute.vendors import installed_vendor
from qanalyze.graph.deciding import Deciding, Decision
from qanalyze.graph.operators import is_op, multiplies
from qanalyze.graph.traverse import all_nodes, name_of, written
from qanalyze.memory import release_memory
from qanalyze.metrics.merging import merged
from qanalyze.metrics.parts import PartSums
from qanalyze.metrics.sums import ErrorSums
from qanalyze.progress import track
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.verdict import Verdict
from qanalyze.rewrite.branches import inline_branches

NO_DATA = "there were no samples to judge by. Pass them with --data."
_RANDOM = "random inputs grade nothing. Pass real samples with --data."
_BLANK = "the data is all zeros. Pass real samples with --data."
_ON_VENDOR = "on the target's runtime"
_MOST_SIMULATED = 32
"""The most samples to judge on a vendor's simulator, which is slow."""
_MOST_BORROWED = 128
"""If the unseen samples cannot decide, up to this many others run too. See `grading.py`."""
VOID_REASONS = (NO_DATA, _RANDOM, _BLANK)


class Judge(Observer[VerdictSums]):
    """Judges one model. The grade rests on the unseen samples, and the others can only lower it."""

    def __init__(
        self,
        context: ModelContext,
        model: ir.Model,
        pairs: Mapping[str, str] | None = None,
        recipe: Recipe | None = None,
        *,
        optimize: bool = True,
        on_vendor: bool = True,
    ) -> None:
        """`pairs` maps each float tensor that `model` has to its name there, if names differ.

        `recipe` tells the samples that the model has seen. A model with `pairs` and no recipe was
        made elsewhere, from unknown samples. Without `on_vendor`, the CPU simulates the target even
        if its runtime is here.
        """
        self._context, self._recipe = context, recipe or Recipe()
        self._reading = reading = reading_of(context)
        self._evaluator = Evaluator(context, [], variation=reading.variation)
        model, has = _reachable(context, model, reading.decision, pairs)
        self._tensors = _available(context, reading.decision, has)
        self._tasks = [TaskObserver(task, reading, self._tensors, has) for task in reading.tasks]
        self._unseen = np.ones(context.data.source_samples, bool)
        self._in_unseen_stream = self._unseen.copy()
        self._integers = [name for name in reading.decision.integers if name in has]
        names = [*(tensor.name for tensor in self._tensors), *self._integers]
        names += [name for observed in self._tasks for name in observed.reads]
        self._names = [name for name in dict.fromkeys(names) if name in has]
        values = [has[name] for name in self._names]
        self.graphs = {"judged unoptimised": PairedGraph(model)}
        if optimize and values:
            self.graphs = deployed_graph(context, model, values)
        (judged,) = self.graphs
        self._vendor = installed_vendor(context.runtime) if on_vendor and values else None
        sides = [judged]
        if self._vendor is not None:
            self.graphs[_ON_VENDOR], sides = (
                vendor_graph(context, model, values),
                [_ON_VENDOR, judged],
            )
        self.graphs[UNCUT_FLOAT_MODEL] = PairedGraph(context.original, whole=True)
        self._keys: list[Key] = []
        self._on_cpu = {name: (judged, has[name]) for name in self._names}
        for name, value in zip(self._names, values, strict=True):
            self._keys += [(REFERENCE, name), expected_key(context, name)]
            self._keys += [(side, value) for side in sides]
        self._conditions = _conditions(context) if values else []
        self._keys += [(REFERENCE, name) for name in self._conditions]
        self.known = Verdict(
            tensors=[tensor.name for tensor in self._tensors],
            calibration_unknown=pairs is not None and recipe is None,
            zero_inputs=list(self._recipe.zero_inputs),
            selected=list(reading.decision.selected),
            device=device_run(context),
            stand_in=context.data.stand_in,
        )
        """The part of the verdict that needs no run. A run adds whether its samples are unseen."""

    @property
    def keys(self) -> Sequence[Key]:
        return self._keys

    @property
    def task(self) -> Task | None:
        """The first of the tasks for which the model has every tensor."""
        tasks = (observed.task for observed in self._tasks)
        return next((task for task in tasks if self._on_cpu.keys() >= set(task.tensors)), None)

    def keys_of(self, names: Iterable[str]) -> dict[str, list[Key]]:
        """As `OutputObserver.keys_of`, for those of the tensors that it reads, on the CPU."""
        return {
            name: [(REFERENCE, name), expected_key(self._context, name), self._on_cpu[name]]
            for name in names
            if name in self._on_cpu
        }

    def start(self) -> VerdictSums:
        errors = {tensor.name: ErrorSums(per_channel=False) for tensor in self._tensors}
        for name in errors.keys() - set(self._names):
            errors[name].problem = f"nothing in the other model stands for {name!r}"
        plain = (seen for seen in self._tasks if isinstance(seen.task, Regression))
        varying = {name for seen in plain for name in seen.tensors} if self._vendor else set()
        simulated = errors.keys() - varying if self._vendor else ()
        sources = self._reading.decision.sources
        judged = {name for task in self._reading.tasks for name in task.outputs}
        given = self._context.given
        return VerdictSums(
            tasks=[observed.start() for observed in self._tasks],
            errors=errors,
            unjudged=[name for name in self._integers if not sources[name] and name not in judged],
            simulated={name: ErrorSums(per_channel=False) for name in simulated},
            simulated_varying={name: PartSums() for name in varying},
            max_drop=given.get("max_drop") if given.get("metric") is None else None,
        )

    def add(self, sums: VerdictSums, values: Sequence[Any], frame: Frame) -> None:
        each, end = 4 if self._vendor else 3, len(values) - len(self._conditions)
        expected, found, simulated = (
            dict(zip(self._names, values[at:end:each], strict=True)) for at in (1, 2, each - 1)
        )
        is_unseen = bool(self._unseen[frame.batch.first])
        sums.samples += frame.batch.size * is_unseen
        if failure := next((x for x in found.values() if isinstance(x, QAnalyzeError)), None):
            sums.failure = sums.failure or str(failure)
            return
        found = dict(in_float_order(frame, self._reading.decision.ordered, expected, found))
        if self._in_unseen_stream[frame.batch.first]:
            self._add_errors(sums, frame, expected, found, is_unseen=is_unseen)
        if is_unseen:
            self._add_integers(sums, frame, expected, found)
            self._add_simulated(sums, frame, expected, simulated)
        batch = self._evaluator.samples(frame, expected, found, ())
        groups = self._groups(frame, values[end:]) | {"unseen": np.array([int(is_unseen)])}
        for observed, task_sums in zip(self._tasks, sums.tasks, strict=True):
            if is_unseen or observed.needs_every_sample:
                observed.add(task_sums, batch, groups)

    def _add_errors(
        self, sums: VerdictSums, frame: Frame, expected: Outputs, found: Outputs, *, is_unseen: bool
    ) -> None:
        for tensor in (tensor for tensor in self._tensors if tensor.name in found):
            name, errors = tensor.name, ErrorSums(per_channel=False)
            x, y = expected[name], found[name]
            self._evaluator.add_deciding(errors, tensor, frame, x, y)
            if (step := frame.batch.step) is not None:
                by_step, key = sums.steps.setdefault(name, {}), str(step.index)
                by_step[key] = merged(by_step.get(key, [0.0, 0.0]), [errors.signal, errors.noise])
            if is_unseen:
                sums.errors[name].merge(errors)

    def _add_integers(
        self, sums: VerdictSums, frame: Frame, expected: Outputs, found: Outputs
    ) -> None:
        for name in self._integers:
            x, y = expected[name], found[name]
            if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
                region, ordered = frame.region(name, x.shape), name not in self.known.selected
                add_equal(sums.mean("agreement", name), x, y, region, ordered=ordered)

    def _add_simulated(
        self, sums: VerdictSums, frame: Frame, expected: Outputs, simulated: Outputs
    ) -> None:
        if self._vendor is None or any(isinstance(x, QAnalyzeError) for x in simulated.values()):
            return
        simulated = in_float_order(frame, self._reading.decision.ordered, expected, simulated)
        for tensor in (tensor for tensor in self._tensors if tensor.name in simulated):
            name = tensor.name
            if name in sums.simulated:
                pair = expected[name], simulated[name]
                self._evaluator.add_deciding(sums.simulated[name], tensor, frame, *pair)
            else:
                batch = self._evaluator.samples(frame, expected, simulated, [name])
                self._evaluator.add_varying(sums.simulated_varying[name], name, batch)

    def _groups(self, frame: Frame, conditions: Sequence[Any]) -> Columns:
        """Number the If branch and the class folder of a batch, or of each of its samples."""
        groups, folders = {}, self._context.data.labels
        if conditions:
            code = sum(bool(np.any(taken)) << at for at, taken in enumerate(conditions))
            groups["branch"] = np.array([code])
        if folders is not None:
            groups["folder"] = folders[frame.batch.positions]
        return groups

    def run(
        self,
        data: Dataset,
        observers: Sequence[Observer[Any]] = (),
        graphs: Mapping[str, PairedGraph] | None = None,
        label: str = "Measuring",
        *,
        only_unseen: bool = False,
    ) -> tuple[dict[Observer[Any], Any], VerdictSums]:
        """Run the model, and return the sums of `observers` on all of `data`, and the verdict's.

        With `only_unseen`, the verdict covers only the unseen samples. That is enough for its QSNR,
        though not always for its grade.
        """
        context = self._context

        def run(batches: Dataset, who: Sequence[Observer[Any]], label: str) -> dict[Any, Any]:
            every = {**(graphs or {}), **self.graphs} if batches is data else self.graphs
            executor = PairedExecutor(context.reference, who, every, context.padding)
            return executor.run(track(batches, label)) if who else {}

        parts = self._parts(data, observers, only_unseen=only_unseen or self._vendor is not None)
        is_together = any(part is data for part in parts)
        found = run(data, [*observers, self] if is_together else observers, label)
        sums: VerdictSums = found.pop(self, None) or self.start()
        for part in (part for part in parts if part is not data):
            if context.runtime.low_memory:
                release_memory()
            sums.merge(run(part, [self], "Judging")[self])
        is_whole = data.samples == context.data.samples
        sums.void = _RANDOM if data.random else _BLANK if is_whole and data.is_blank else None
        if context.options.states and (steps := context.data.steps) is not None:
            sums.streams = sum(
                not steps[int(at)].index for at in np.flatnonzero(self._in_unseen_stream)
            )
        sums.caveats, sums.data_samples = list(_caveats(context)), context.data.samples
        is_shard = context.given.get("shard") is not None
        if not (only_unseen or is_shard) and (others := self._to_borrow(parts, sums)) is not None:
            sums.merge(run(others, [self], "Judging")[self])
        return found, sums

    def _parts(
        self, data: Dataset, observers: Sequence[Observer[Any]], *, only_unseen: bool
    ) -> list[Dataset]:
        """Choose the datasets to judge, and mark the unseen samples.

        No batch mixes seen and unseen.
        """
        context, holdout, seen = self._context, self._context.holdout, self._recipe.seen
        part = data if data.random else holdout.unseen(data, seen)
        # A shard may hold only seen samples, though the whole data has others.
        has_unseen = part is not None or holdout.unseen(context.data, seen) is not None
        self.known, part = replace(self.known, unseen=has_unseen), part if has_unseen else data
        if part is not None and self._vendor is not None and self._vendor.is_simulator:
            first = range(min(_MOST_SIMULATED, len(part)))  # a stream must run from its start
            part = part.subset(first) if part.steps else at_most(part, _MOST_SIMULATED)
        self._unseen[:] = self._in_unseen_stream[:] = False
        if part is None:
            return [] if only_unseen else [data]
        self._unseen[part.sample_positions] = True
        self._in_unseen_stream[part.from_the_start().sample_positions] = True
        if only_unseen or not any(observed.needs_every_sample for observed in self._tasks):
            read = {graph for observer in observers for graph, _ in observer.keys}
            runs_anyway = read >= {graph for graph, _ in self._keys} and part.has_whole_batches
            return [data if runs_anyway and part.steps is None else part.from_the_start()]
        if part.has_whole_batches or part.samples == data.samples:
            return [data]
        return [part, data.select(np.setdiff1d(data.sample_positions, part.sample_positions))]

    def _to_borrow(self, parts: Sequence[Dataset], sums: VerdictSums) -> Dataset | None:
        """Pick samples that have not run yet, if the verdict is undecided and they can help."""
        data = self._context.data
        ran = np.concatenate([part.sample_positions for part in parts])
        rest = np.setdiff1d(data.sample_positions, ran)
        can_help = any(observed.task.counts_answers for observed in self._tasks)
        if not (len(rest) and can_help) or data.steps is not None:
            return None
        headline = conclude(self.known, sums).headline
        if headline is None or headline.is_decided:
            return None
        others = data.select(rest)
        most = _MOST_SIMULATED if self._vendor and self._vendor.is_simulator else _MOST_BORROWED
        return at_most(others, most)

    def measure(
        self,
        evaluator: Evaluator,
        model: ir.Model,
        data: Dataset,
        pairs: Mapping[str, str] | None = None,
        *,
        optimize: bool = True,
        label: str = "Measuring the outputs",
    ) -> tuple[Evaluation, Verdict]:
        """Like `Evaluator.measure`, but return the verdict from the same run too."""
        observer = OutputObserver(evaluator, model, pairs, optimize=optimize)
        found, sums = self.run(data, [observer], observer.graphs, label)
        evaluation: Evaluation = found[observer]
        sums.failure = sums.failure or evaluation.optimizer_error
        return evaluation, conclude(self.known, sums)


def sized(verdict: Verdict, before: int, after: int | None) -> Verdict:
    """Add the ratio of the two files' sizes to a verdict."""
    return replace(verdict, size_ratio=after / before if before and after is not None else None)


def _conditions(context: ModelContext) -> list[str]:
    """The condition tensors of the If nodes that take both branches on the data."""
    names = (name_of(node.inputs[0]) for node in context.flat.graph if is_op(node, "If"))
    return [name for name in dict.fromkeys(names) if name in context.reference.stage]


def _caveats(context: ModelContext) -> Iterator[str]:
    if untaken := list(_untaken(context)):
        more = f" or {len(untaken) - 1} more" if untaken[1:] else ""
        yield f"it does not cover {untaken[0]}{more}, which no sample reaches"
    inferred = context.data.source.inferred
    if inferred is not None and inferred.reason is None:
        assumed = inferred.normalisation.name
        yield f"it assumes that the model takes pixels from {assumed} (see --mean and --std)"
    elif inferred is not None and context.data.stand_in:
        yield f"it assumes that images are fed as with {inferred.normalisation.flags}"


def _untaken(context: ModelContext) -> Iterator[str]:
    """Describe each branch that has layers, and that no sample takes."""
    if not context.branches:
        return
    for node in all_nodes(context.nested.graph):
        if (is_taken := context.branches.get(name_of(node))) is not None:
            other = "else" if is_taken else "then"
            if any(map(multiplies, all_nodes(node.attributes[f"{other}_branch"].as_graph()))):
                yield f"the {other} branch of {node.name!r}"


def _reachable(
    context: ModelContext, model: ir.Model, decision: Decision, pairs: Mapping[str, str] | None
) -> tuple[ir.Model, dict[str, str]]:
    """Inline the branches that hide a judged tensor. Return that model, and its name for each."""
    wanted = [*(tensor.name for tensor in decision.tensors), *decision.sources]
    values = {n: n if pairs is None else pairs[n] for n in wanted if pairs is None or n in pairs}
    model = with_visible(context, model, values.values())
    top = _top_level(model)
    return model, {name: value for name, value in values.items() if value in top}


def with_visible(context: ModelContext, model: ir.Model, tensors: Iterable[str]) -> ir.Model:
    """`model`, with the branches that the data takes inlined if they hide one of these tensors."""
    is_hidden = not _top_level(model).issuperset(tensors)
    return inline_branches(model, context.branches) if is_hidden else model


def _top_level(model: ir.Model) -> set[str]:
    return {*map(name_of, (*model.graph.inputs, *written(model.graph))), *model.graph.initializers}


def _available(context: ModelContext, decision: Decision, has: Mapping[str, str]) -> list[Deciding]:
    """The deciding tensors. If the model lacks one, the float outputs computed from it are used."""
    downstream = defaultdict(list)
    for output, sources in decision.sources.items():
        if output in has and is_float_output(context, output):
            for source in sources:
                downstream[source].append(Deciding(output))
    answered = {s for name in decision.integers if name in has for s in decision.sources[name]}
    found: dict[str, Deciding] = {}
    for tensor in decision.tensors:
        if tensor.name in has:
            found[tensor.name] = tensor
        elif downstream[tensor.name]:
            found |= {output.name: output for output in downstream[tensor.name]}
        elif tensor.name not in answered:
            found[tensor.name] = tensor  # so that it is reported as missing
    return list(found.values())
