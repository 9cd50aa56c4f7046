"""Batches with the float model's outputs, for judging many models on the same samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.errors import DataError
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.evaluate.tasks.task import Metric, Task
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE
from qanalyze.execute.padding import (
    can_ignore_padding,
    padded,
    treats_tokens_alike,
    trimmed,
    trimmed_length,
)
from qanalyze.execute.paired import collect
from qanalyze.graph.inputs import Feed
from qanalyze.results.metrics import words_of

_KEPT_BYTES = 1 << 27
_FIRST_BATCHES = 3
"""Enough samples for every metric to be defined."""

Run = Callable[[Feed], Outputs]


@dataclass(frozen=True)
class ReferenceBatch:
    """One batch and its true outputs."""

    frame: Frame
    expected: Outputs


class ReferenceOutputs:
    """A dataset with its true outputs. With `keep`, they are remembered if they are small."""

    def __init__(self, evaluator: Evaluator, data: Dataset, *, keep: bool = True) -> None:
        self.evaluator, self.data, self._keep = evaluator, data, keep
        self._kept: list[ReferenceBatch] | None = None
        self._lengths: dict[int, int | None] = {}

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[ReferenceBatch]:
        if self._kept is not None:
            yield from self._kept
            return
        context = self.evaluator.context
        keys = [(REFERENCE, name) for name in self.evaluator.tensors]
        kept: list[ReferenceBatch] = []
        room = _KEPT_BYTES if self._keep and not context.runtime.low_memory else 0
        for found, frame in collect(context.reference, keys, self.data, padding=context.padding):
            batch = ReferenceBatch(frame, {name: value for (_, name), value in found.items()})
            held = (*found.values(), *frame.batch.feed.values())
            items = (item for v in held for item in (v if isinstance(v, list) else [v]))
            room -= sum(getattr(item, "nbytes", 1) for item in items)
            if room > 0:
                kept.append(batch)
            yield batch
        self._kept = kept if room > 0 else None

    def subset(self, batches: Sequence[int]) -> Self:
        """Some of the batches."""
        part = type(self)(self.evaluator, self.data.subset(batches), keep=self._keep)
        part._lengths = self._lengths
        return part

    def check_padding(self, batch: ReferenceBatch, run: Run) -> None:
        """Trim a batch's padding from now on, if `run` gives the very same figures without it."""
        frame = batch.frame
        if frame.batch.first in self._lengths:
            return
        self._lengths[frame.batch.first] = None
        length, reference = trimmed_length(frame), self.evaluator.context.reference
        task = self.evaluator.task
        if length is None or task or not can_ignore_padding(reference.model):
            return
        if treats_tokens_alike(reference.nodes, frame):
            whole = self.compare(batch, run(frame.batch.feed))
            with suppress(DataError):  # the model needs its full length
                short = self._compare(batch, run(trimmed(frame, length).feed), length, False)
                if (short.noises, short.qsnr) == (whole.noises, whole.qsnr):
                    self._lengths[frame.batch.first] = length

    def feed(self, batch: ReferenceBatch) -> Feed:
        """What to run for a batch: without its padding, if that has passed the check."""
        return trimmed(batch.frame, self._lengths.get(batch.frame.batch.first)).feed

    def compare(
        self, batch: ReferenceBatch, found: Outputs, *, by_batch: bool = False
    ) -> Evaluation:
        """Judge the outputs that `feed(batch)` gave."""
        return self._compare(batch, found, self._lengths.get(batch.frame.batch.first), by_batch)

    def _compare(
        self, batch: ReferenceBatch, found: Outputs, length: int | None, by_batch: bool
    ) -> Evaluation:
        whole = {name: padded(found[name], x, length) for name, x in batch.expected.items()}
        return self.evaluator.compare(batch.frame, batch.expected, whole, by_batch=by_batch)


def check_metric(
    context: ModelContext, task: Task, metric: str | Metric | None, *, limits_a_search: bool = True
) -> str:
    """Check on a few float samples that the main metric suits the task, and return its name."""
    evaluator = Evaluator(context, [], task)
    evaluation = evaluator.start()
    assert evaluation.task is not None
    is_limited = limits_a_search and task.truth is not None
    first = min(_FIRST_BATCHES, len(context.data))
    for batches in (range(first), range(first, len(context.data))):
        for batch in ReferenceOutputs(evaluator, context.data.subset(batches), keep=False):
            evaluator.add(evaluation, batch.frame, batch.expected, batch.expected)
        main = evaluation.task.metrics(metric)[0].score()
        # Nothing can fall from a share of 0, so --max-drop would allow any model.
        if not (is_limited and words_of(main.name).is_share and main.reference == 0):
            return main.name
    raise DataError(
        f"the float model's {main.title} is 0, so the labels do not fit it, and --max-drop would "
        "limit nothing. Check the numbers of the classes, and how the data is prepared."
    )
