"""Scoring one task in full, for `validate` and for `--max-drop`."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from qanalyze.errors import OptionError, listing
from qanalyze.evaluate.tasks.columns import Columns, SampleColumns
from qanalyze.evaluate.tasks.metric import FEW_RESAMPLES, TaskMetric
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Metric, Task
from qanalyze.metrics.figures import Array
from qanalyze.metrics.merging import Mergeable, unchanged


class MetricAccumulator(Mergeable):
    """Collects the per-sample numbers that a task's metrics need. Two accumulators can merge."""

    merge_rules: ClassVar = {"task": unchanged}

    def __init__(self, task: Task) -> None:
        self.task = task
        self._columns = SampleColumns()
        self._outputs: dict[int, Sequence[Array]] = {}

    def add(self, batch: SampleBatch) -> None:
        """Add one batch."""
        self._columns.add({"sample": batch.positions, **self.task.observe(batch, detailed=True)})
        if self.task.custom is not None:
            sides = (side[self.task.output] for side in (batch.expected, batch.found))
            count = len(batch.positions)
            self._outputs[int(batch.positions[0])] = [
                values if values.shape[:1] == (count,) else batch.split(values) for values in sides
            ]

    def columns(self) -> Columns:
        """The columns of all the samples added so far, in the order of the data."""
        return self._columns.columns()

    def metrics(self, main: str | Metric | None) -> list[TaskMetric]:
        """Every metric that suits the task, with `main` first."""
        columns = self.columns()
        found = list(self.task.metrics(columns))
        names = [metric.name for metric in found]
        if callable(main):
            return [self._custom(columns, main, names), *found]
        # A metric whose float value is infinite, such as PSNR, cannot be the main one: it has no
        # drop.
        once = np.ones(len(columns["sample"]), np.int64)
        usable = [m.name for m in found if main is None or not math.isinf(m.reference(once))]
        if main is not None and main not in usable:
            labels = "without" if self.task.truth is None else "with"
            raise OptionError(
                f"--metric is {main!r}, but {self.task.name} {labels} labels gives "
                f"{listing(usable)}. Choose one of those, or change --labels or --task."
            )
        return sorted(found, key=lambda metric: metric.name != main)

    def _joined(self, side: int) -> Array:
        """Join the outputs of one model (0 is float).

        If their shapes differ, give an object array.
        """
        batches = [self._outputs[first][side] for first in sorted(self._outputs)]
        if len({batch.shape[1:] for batch in batches}) == 1:
            return np.concatenate(batches)
        return np.fromiter((sample for batch in batches for sample in batch), object)

    def _custom(self, columns: Columns, metric: Metric, taken: list[str]) -> TaskMetric:
        """Wrap the user's metric function. Without labels, it gets the float outputs as labels."""
        outputs, labels = [self._joined(side) for side in (0, 1)], self.task.labels
        truth = outputs[0] if labels is None else labels.values[columns["sample"]]
        name = getattr(getattr(metric, "func", metric), "__name__", "")
        name = name if name.isidentifier() and name not in taken else "metric"
        joins_tokens = self.task.name == "language" and labels is None and truth.dtype == object

        def on(values: Array) -> Callable[[Array], float]:
            def statistic(weights: Array) -> float:
                drawn = np.repeat(np.arange(len(weights)), weights)
                pair = truth[drawn], values[drawn]
                if joins_tokens:
                    pair = np.concatenate(list(pair[0]))[None], np.concatenate(list(pair[1]))[None]
                figure = np.asarray(metric(*pair))
                if figure.size != 1 or figure.dtype.kind not in "biuf":
                    raise OptionError(
                        f"metric= gave {figure.dtype} {list(figure.shape)}. It is called as "
                        "metric(labels, outputs), and must return one number."
                    )
                return float(figure.item())

            return statistic

        return TaskMetric(name, len(truth), on(outputs[0]), on(outputs[1]), resamples=FEW_RESAMPLES)
