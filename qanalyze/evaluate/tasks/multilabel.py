"""Multi-label classification: each label has a score of its own, and applies or does not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.errors import DataError
from qanalyze.evaluate.tasks.columns import Columns, table
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.lost import ANSWERS, lost_class
from qanalyze.evaluate.tasks.metric import SIDES, TaskMetric, ratio, share_metric
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Limits, Sign, Task, has_nonfinite
from qanalyze.metrics.figures import Array
from qanalyze.results.metrics import TaskName


@dataclass(frozen=True, kw_only=True, eq=False)
class MultiLabel(Task):
    """Graded by the F1 of the labels that apply, against those of the float model."""

    name: ClassVar[TaskName] = "multilabel"
    limits = Limits("label_f1", good=0.95, broken=0.8, ideal=1.0)
    nothing_to_judge = "the float model gives no sample a label"

    threshold: float
    """A label applies from a probability of 0.5, which is a logit of 0."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if output.step != "Sigmoid" or len(output.shape) > 3 or np.prod(output.shape[1:]) < 2:
            return None
        # A Sigmoid may also just keep a number within its range, as for a box's corners.
        return Sign("its Sigmoid", presumed=True) if (output.values > 0.5).any() else None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if not output.is_float:
            raise cls.unfit(output, "a score for each label")
        return cls(output=output.name, threshold=0.5 if output.is_unit_range else 0.0)

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        if labels.names is not None or not np.isin(labels.values, (0, 1)).all():
            raise DataError(
                f"the task multilabel needs a 0 or a 1 for each label of each sample, but "
                f"{labels.origin} holds other values. Check the labels and --task."
            )
        return self.labelled(labels, labels.values.reshape(len(labels.values), -1) == 1)

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        x, y, counted = (side.reshape(len(side), -1) for side in batch.pair(self.output))
        given = [(side > self.threshold) & counted for side in (x, y)]
        found = _matches(*given) | {"nonfinite": has_nonfinite(x, y, counted)}
        found["flips"] = found["given"] - found["matched"]
        rows, labels = np.nonzero(given[0])
        kept = np.where(given[1][rows, labels], labels, -1)
        found[ANSWERS] = table(
            batch.positions[rows], np.column_stack([labels, kept, np.ones_like(rows)])
        )
        if detailed:
            found["distance"] = found["flips"]
        if (truth := self.truth_for(batch)) is not None:
            self.check_count(truth, x.shape[1], "labels")
            for side, applies in zip(SIDES, given, strict=True):
                found |= {f"{side}_{k}": v for k, v in _matches(truth & counted, applies).items()}
        return found

    def unjudged_columns(self, batch: SampleBatch, tensor: str) -> tuple[int, int] | None:
        return self.guessed_columns(batch, tensor)

    @classmethod
    def gives_one_answer(cls, columns: Columns) -> bool:
        uses = np.unique(columns[ANSWERS][:, 1:2], return_counts=True)[1]
        return bool((uses == len(columns["sample"])).all())

    @classmethod
    def objection(cls, output: str, columns: Columns) -> str | None:
        label = lost_class(columns)
        return None if label is None else f"{output!r} has all but lost its label {label}"

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        if "reference_given" in columns:
            before, after = (ratio(columns[f"{s}_matched"], columns[f"{s}_given"]) for s in SIDES)
            yield TaskMetric("micro_f1", len(columns["sample"]), before, after)
        yield share_metric("label_f1", columns["matched"], columns["given"])


def _matches(one: Array, other: Array) -> Columns:
    """F1 is the share of the labels that either side gives which the other side gives too."""
    return {"matched": 2 * (one & other).sum(1), "given": one.sum(1) + other.sum(1)}
