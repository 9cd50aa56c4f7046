"""One metric for many candidates, as a search needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qanalyze.analysis.subject import Subject
from qanalyze.analysis.validate.result import Score
from qanalyze.analysis.validate.scores import measures
from qanalyze.analysis.validate.tally import Tally
from qanalyze.analysis.validate.task import Metric, Task, choose_task
from qanalyze.data import Batch, Dataset, LabelSource
from qanalyze.execute.frame import Frame
from qanalyze.execute.segment import Segment
from qanalyze.execute.walk import REFERENCE, Walk

_KEPT_BYTES = 1 << 28
_FIRST_BATCHES = 3
"""Enough samples for every metric to be defined."""


def check_metric(subject: Subject, task: Task, metric: str | Metric | None) -> str:
    """The main metric's name. A few float samples show, before the work, whether it suits."""
    tally = Tally(task, (REFERENCE, task.output))
    first = subject.data.subset(range(min(_FIRST_BATCHES, len(subject.data))))
    Walk(subject.reference, [tally], mask=subject.mask).run(first, "Checking", serial=True)
    return measures(tally, metric)[0].name


class Probe:
    """Scores models that take the subject's inputs. The float model's outputs are kept."""

    def __init__(
        self,
        subject: Subject,
        metric: str | Metric | None = None,
        labels: LabelSource = None,
        output: str | Sequence[str] | None = None,
    ) -> None:
        self._subject, self._metric = subject, metric
        self._task = task = choose_task(
            subject, {"labels": labels, "metric": metric, "output": output}
        )
        self._float = Segment.of_model(subject.flat, subject.runtime, [task.output])
        self._kept: dict[int, Any] = {}
        self._room = _KEPT_BYTES
        self.notes = list(task.notes)
        self.files = task.labels.files if task.labels else ()
        self.name = check_metric(subject, task, metric)

    def measure(self, model: ir.Model, data: Dataset | None = None) -> Score:
        """The metric of `model`, unoptimised, on the subject's data or a subset of it."""
        name = self._task.output
        candidate = Segment.of_model(model, self._subject.runtime, [name])
        tally = Tally(self._task, ("candidate", name))
        self._float.rewind()
        for batch in self._subject.data if data is None else data:
            pair = [self._reference(batch), candidate.run(batch.feed)[name]]
            tally.observe(0, pair, Frame(batch, self._subject.mask))
        return measures(tally, self._metric)[0].score()

    def _reference(self, batch: Batch) -> Any:
        if batch.first in self._kept:
            return self._kept[batch.first]
        values = self._float.run(batch.feed)[self._task.output]
        if values.nbytes <= self._room and not self._float.random:
            self._room -= values.nbytes
            self._kept[batch.first] = values
        return values
