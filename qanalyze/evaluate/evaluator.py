"""Comparing outputs, for every command. Padding, mask sentinels and types are handled only here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.errors import QAnalyzeError
from qanalyze.evaluate.answers import ScorePair, add_equal
from qanalyze.evaluate.evaluation import Evaluation, OutputSums
from qanalyze.evaluate.sets import in_float_order
from qanalyze.evaluate.tasks.accumulator import MetricAccumulator
from qanalyze.evaluate.tasks.samples import Outputs, SampleBatch, as_array
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.variation import Variation
from qanalyze.execute.deployed import Deployed
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer, PairedGraph
from qanalyze.execute.paired import PairedExecutor
from qanalyze.graph.deciding import Deciding, Decision, as_given, find_decision, is_named_as_cache
from qanalyze.graph.defaults import overridable
from qanalyze.graph.masks import find_sentinels
from qanalyze.graph.traverse import name_of
from qanalyze.graph.types import FLOAT_TYPE_NAMES
from qanalyze.metrics.figures import Array
from qanalyze.metrics.parts import PartSums
from qanalyze.metrics.sentinels import NO_SENTINELS, Sentinels
from qanalyze.metrics.sums import ErrorSums
from qanalyze.progress import track

# The names of two graphs in a paired run.
UNCUT_FLOAT_MODEL = "uncut float model"
_PLAIN = "judged model"


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Compares a model's outputs with those of the context's float model."""

    context: ModelContext
    names: Sequence[str]
    """The outputs, or the tensors that `--output` picks."""
    task: Task | None = None
    """A task to score as well. Its output need not be among `names`."""
    deciding: Sequence[Deciding] = ()
    """Further tensors to compare, in the way that a verdict does."""
    variation: Variation | None = None
    varying: frozenset[str] = frozenset()
    watched: frozenset[str] = frozenset()
    """This and `varying` name the tensors for the fields of the same names in `Evaluation`."""
    ordered: Mapping[str, set[str]] = field(default_factory=dict)
    """The tensors whose rows a TopK orders, as in `Decision`. Their rows are matched to the float
    model's before they are compared, except in the outputs' own figures."""

    def __post_init__(self) -> None:
        # Compute it now, as the threads that compare batches must not use the context's cache.
        _ = self._selected

    @cached_property
    def floats(self) -> list[str]:
        """The names that are float tensors, or sequences of them."""
        return [name for name in self.names if is_float_output(self.context, name)]

    @cached_property
    def tensors(self) -> list[str]:
        """Every tensor that a run must return for this evaluator."""
        more = [tensor.name for tensor in self.deciding] + sorted(self.watched)
        wanted = dict.fromkeys([*self.names, *more, *(self.task.tensors if self.task else ())])
        return [name for name in wanted if self.context.reference.hands_out(name)]

    def start(self, *, detailed: bool = False, by_batch: bool = False) -> Evaluation:
        """Make empty sums.

        `detailed` adds those of each channel, and `by_batch` each batch's noise.
        """
        sums = {name: OutputSums(ErrorSums(per_channel=detailed)) for name in self.names}
        tasks = [MetricAccumulator(self.task) if self.task else None for _ in range(2)]
        energies: list[Array] | None = [] if by_batch else None
        # Without a float output, a cosine target applies to the deciding tensors, so all need plain
        # sums.
        whole_ones = (
            t.name for t in self.deciding if t.name not in self.varying or not self.floats
        )
        return Evaluation(
            sums,
            self.floats,
            energies,
            task=tasks[0],
            task_optimized=tasks[1],
            deciding={name: ErrorSums(per_channel=False) for name in whole_ones},
            varying={name: PartSums() for name in sorted(self.varying)},
            watched={name: PartSums() for name in sorted(self.watched)},
        )

    def compare(
        self, frame: Frame, expected: Outputs, found: Outputs, *, by_batch: bool = False
    ) -> Evaluation:
        """The evaluation of one batch."""
        evaluation = self.start(by_batch=by_batch)
        self.add(evaluation, frame, expected, found)
        if evaluation.energies is not None:
            errors = evaluation.errors
            pairs = [(sums.signal, math.inf if sums.problem else sums.noise) for sums in errors]
            evaluation.energies.append(np.reshape(pairs, (-1, 2)))
        return evaluation

    def add(
        self,
        evaluation: Evaluation,
        frame: Frame,
        expected: Outputs,
        found: Outputs,
        optimized: Outputs | None = None,
    ) -> None:
        """Add one batch.

        `optimized` has the values under default optimisations, or that run's error.
        """
        optimized = optimized or {}
        for name, sums in evaluation.sums.items():
            x, y, fast = (as_array(side.get(name)) for side in (expected, found, optimized))
            if isinstance(fast, QAnalyzeError):
                sums.optimizer_error, fast = sums.optimizer_error or str(fast), None
            if x is None or y is None:
                continue
            region = frame.region(name, x.shape)
            if x.dtype.kind == "f" and y.dtype.kind == "f":
                sums.plain.add(x, y, region, self.sentinels(name))
                if fast is not None:
                    sums.optimized.add(x, fast, region, self.sentinels(name))
                continue
            ordered = name not in self._selected
            add_equal(sums.answers, x, y if fast is None else fast, region, ordered=ordered)
            if x.shape != y.shape:
                sums.plain.problem = f"shapes differ: {list(x.shape)} and {list(y.shape)}"
            elif x.size:
                same = region.select(np.asarray(x == y))
                sums.equal += int(same.sum())
                sums.compared += same.size
        found = in_float_order(frame, self.ordered, expected, found)
        for tensor in self.deciding:
            if tensor.name in found and tensor.name in evaluation.deciding:
                pair = expected[tensor.name], found[tensor.name]
                self.add_deciding(evaluation.deciding[tensor.name], tensor, frame, *pair)
        for name, parts in (evaluation.varying | evaluation.watched).items():
            if name in found:
                self.add_varying(parts, name, self.samples(frame, expected, found, [name]))
        for scores, side in ((evaluation.task, found), (evaluation.task_optimized, optimized)):
            needed = self.task.tensors if self.task else ()
            failed = any(n not in side or isinstance(side[n], QAnalyzeError) for n in needed)
            if scores is not None and not failed:
                matched = (
                    side if side is found else in_float_order(frame, self.ordered, expected, side)
                )
                scores.add(self.samples(frame, expected, matched, needed))

    def samples(
        self, frame: Frame, expected: Outputs, found: Outputs, names: Sequence[str]
    ) -> SampleBatch:
        """Wrap one batch for reading these tensors sample by sample."""
        return SampleBatch(frame, expected, found, self.sentinels, names)

    def add_deciding(
        self, sums: ErrorSums, tensor: Deciding, frame: Frame, expected: Any, found: Any
    ) -> None:
        """Add one batch of a deciding tensor."""
        x, y = as_array(expected), as_array(found)
        if x is None or y is None:
            return
        region, sentinels = frame.region(tensor.name, x.shape), self.sentinels(tensor.name)
        if x.shape == y.shape and x.size:
            ScorePair(tensor, x, y, region, sentinels).add_errors(sums)
        else:
            sums.add(x, y, region, sentinels)

    def add_varying(self, sums: PartSums, name: str, batch: SampleBatch) -> None:
        """Add one batch of what varies in a tensor."""
        assert self.variation is not None
        if problem := batch.mismatch(name):
            sums.problem = problem
        else:
            squares = self.variation.squares(batch, name)
            sums.add(self.variation.by_part(batch, name, squares).sum(0))

    def measure(
        self,
        model: ir.Model,
        data: Dataset,
        pairs: Mapping[str, str] | None = None,
        *,
        optimize: bool = True,
        label: str = "Measuring the outputs",
    ) -> Evaluation:
        """Run `model` beside the float model.

        `pairs` maps tensor names to its own, if they differ.
        """
        observer = OutputObserver(self, model, pairs, optimize=optimize)
        executor = PairedExecutor(
            self.context.reference, [observer], observer.graphs, self.context.padding
        )
        evaluation: Evaluation = executor.run(track(data, label))[observer]
        return evaluation

    @cached_property
    def _selected(self) -> Sequence[str]:
        return decision_of(self.context).selected

    @cached_property
    def _masks(self) -> dict[str, Sentinels]:
        return find_sentinels(self.context.reference.model.graph)

    def sentinels(self, name: str) -> Sentinels:
        """The fill values of an attention mask that a tensor may hold, which are not compared."""
        return self._masks.get(name, NO_SENTINELS)


class OutputObserver(Observer[Evaluation]):
    """Feeds an `Evaluator` during a paired run. The executor must also run `self.graphs`."""

    def __init__(
        self,
        evaluator: Evaluator,
        model: ir.Model,
        pairs: Mapping[str, str] | None = None,
        running: Mapping[str, Key] | None = None,
        *,
        optimize: bool = True,
    ) -> None:
        """`pairs` maps each float tensor that `model` has to its name in `model`.

        `running` gives the same values in a graph that runs anyway, which spares a run.
        """
        self._evaluator, context = evaluator, evaluator.context
        self.names = [name for name in evaluator.tensors if pairs is None or name in pairs]
        self.needs_padding = evaluator.task is not None
        uncut = context.reference.has_float16
        # A prepared model runs in segments, so that its weights are dequantized only once.
        is_whole = uncut or bool(model.functions or overridable(model))
        self.graphs = {
            UNCUT_FLOAT_MODEL: PairedGraph(context.original, whole=True),
            _PLAIN: PairedGraph(model, whole=is_whole),
        }
        values = [name if pairs is None else pairs[name] for name in self.names]
        fast = deployed_graph(context, model, values) if optimize and values else {}
        self.graphs |= fast
        shared = running if running and not uncut and running.keys() >= set(self.names) else {}
        self._keys: list[Key] = []
        for name, value in zip(self.names, values, strict=True):
            self._keys += [(REFERENCE, name), expected_key(context, name)]
            self._keys += [shared.get(name, (_PLAIN, value)), *((key, value) for key in fast)]

    @property
    def keys(self) -> Sequence[Key]:
        return self._keys

    def keys_of(self, name: str) -> list[Key]:
        """Where to read an output: its layout, its true values, and those of the plain model."""
        start = self.names.index(name) * len(self._keys) // len(self.names)
        return self._keys[start : start + 3]

    def start(self) -> Evaluation:
        return self._evaluator.start(detailed=True)

    def add(self, sums: Evaluation, values: Sequence[Any], frame: Frame) -> None:
        if self.names:
            each = len(values) // len(self.names)
            sides = (dict(zip(self.names, values[at::each], strict=True)) for at in range(1, each))
            self._evaluator.add(sums, frame, *sides)


def expected_key(context: ModelContext, name: str) -> Key:
    """The graph and the name from which a tensor's true values are read.

    That is usually the reference. It is `context.original`, run whole, if the tensor was lowered
    for a target or if the model has float16. onnxruntime keeps float16 in float32 within a session,
    so cutting such a model into segments would change its values.
    """
    is_changed = context.reference.has_float16 or name in context.lowered_tensors
    return UNCUT_FLOAT_MODEL if is_changed else REFERENCE, name


def deployed_graph(
    context: ModelContext, model: ir.Model, values: Sequence[str]
) -> dict[str, PairedGraph]:
    """The graph that runs `model` as deployed. Observers that read the same values share it."""
    inner = sorted(set(values) - set(map(name_of, model.graph.outputs)))
    name = "deployed with inner tensors" if inner else "deployed"
    make = partial(Deployed, model, context.runtime, inner, context.sample_feed)
    deployed = context.cache.get(name, (model, context.runtime, inner), make)
    return {f"{name} {id(deployed)}": PairedGraph(model, whole=True, deployed=deployed)}


def decision_of(context: ModelContext, patterns: str | Sequence[str] | None = None) -> Decision:
    """Find the tensors that decide the model's answers, or take those that `--output` names."""
    is_float, reference = partial(is_float_output, context), context.reference
    if patterns:
        return as_given(context.outputs(patterns), is_float)
    outputs = [reference.values[name] for name in context.outputs() if reference.hands_out(name)]

    def find() -> Decision:
        carried = set(context.states.values())
        # A model that takes no cache may still output one, for a second model that does.
        if context.language is not None:
            caches = (v for v in outputs if v.shape is None or len(v.shape) > 3)
            carried.update(filter(is_named_as_cache, map(name_of, caches)))
        return find_decision(reference.model, outputs, is_float, carried, context.softened_tensors)

    return context.cache.get("decision", reference, find)


def is_float_output(context: ModelContext, name: str) -> bool:
    """Whether a reference value is a float tensor, or a sequence of them."""
    stored = context.flat.graph.initializers.get(name)
    if stored is not None and stored.const_value is not None:
        return stored.const_value.dtype.is_floating_point()
    kind = context.reference.types.get(name, "")
    return "map(" not in kind and any(float_type in kind for float_type in FLOAT_TYPE_NAMES)
