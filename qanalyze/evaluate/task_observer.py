"""What a verdict gathers for one task in each batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from qanalyze.evaluate.recognition import Reading
from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.evaluate.tasks.columns import ENERGIES, Columns, table
from qanalyze.evaluate.tasks.detection import Detection
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.variation import by_column
from qanalyze.evaluate.verdict_sums import TaskSums
from qanalyze.graph.deciding import Deciding
from qanalyze.metrics.figures import Array


class TaskObserver:
    """Gathers one task's columns, from those of its tensors that the judged model has."""

    def __init__(
        self, task: Task, reading: Reading, available: Sequence[Deciding], has: Mapping[str, str]
    ) -> None:
        self.task, self._variation = task, reading.variation
        wanted = {*reading.deciding(task), *task.outputs}
        self.tensors = [t.name for t in available if t.name in wanted and t.name in has]
        """The tensors that decide the task's outputs."""
        # Rows in no fixed order cannot be compared one by one, unless they are read as boxes.
        is_unordered = task.output in reading.decision.selected and task.output not in self.tensors
        self._observes = not (is_unordered and isinstance(task, Regression))
        self.reads = [*task.tensors, *task.optional_tensors] if self._observes else []
        self._missing = [name for name in task.tensors if self._observes and name not in has]
        self.needs_every_sample = task.measures_variation or task.truth is not None

    def start(self) -> TaskSums:
        task = self.task
        logits = task.logits if isinstance(task, Classification) else None
        return TaskSums(
            task.name,
            task.output,
            *task.sign,
            tensors=self.tensors,
            logits=logits.name if logits and logits.name in self.tensors else None,
            problem=next(
                (f"nothing in the other model stands for {n!r}" for n in self._missing), None
            ),
        )

    def add(self, sums: TaskSums, batch: SampleBatch, groups: Columns) -> None:
        """Add one batch. `groups` are further columns, with one entry per batch or per sample."""
        if self._missing:
            return
        task, compared = self.task, self.task.tensors if self._observes else ()
        batch = batch.reading(
            [*self.tensors, *(name for name in self.reads if name in batch.found)]
        )
        if not isinstance(task, Detection):
            sums.problem = sums.problem or next(filter(None, map(batch.mismatch, compared)), None)
        if sums.problem:
            return
        count = len(batch.positions)
        found = {name: np.resize(values, count) for name, values in groups.items()}
        found |= task.observe(batch, detailed=False) if self._observes else {}
        if task.measures_variation:
            found[ENERGIES] = self._energies(sums, batch)
        sums.samples.add({"sample": batch.positions, **found})

    def _energies(self, sums: TaskSums, batch: SampleBatch) -> Array:
        tables, first = [np.zeros((0, 5))], 0
        for name in self.tensors:
            parts = self._variation.parts(name)
            if batch.mismatch(name) is None:
                squares = self._variation.squares(batch, name)
                energies = self._variation.by_part(batch, name, squares).reshape(-1, 3)
                numbers = np.tile(first + np.arange(parts), len(batch.positions))
                rows = np.column_stack([numbers, energies])
                tables.append(table(np.repeat(batch.positions, parts), rows))
                unjudged = self.task.unjudged_columns(batch, name)
                if unjudged and (columns := by_column(squares, *unjudged)) is not None:
                    sums.add_columns(name, columns)
            first += parts
        return np.concatenate(tables)
