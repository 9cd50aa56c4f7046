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
from qanalyze.evaluate.tasks.task import MOST_ESTIMATED, Limits, Sign, Task, has_nonfinite
from qanalyze.metrics.figures import Array
from qanalyze.metrics.margins import estimate_flips, margins
from qanalyze.metrics.task import Z_BOUND, share_interval, two_classes
from qanalyze.results.metrics import TaskName
from qanalyze.results.verdict import Headline

_CLOSE = 3.0
"""A label whose logit is within this of 0 is a close call, and may flip. Further out, a probability
is too coarsely rounded to show its noise."""
_LEAST_CALLS = 4  # an estimate needs this many close calls among the unseen samples
_MOST_CALLS = 512  # more close calls than this are subsampled, to save time


@dataclass(frozen=True, kw_only=True, eq=False)
class MultiLabel(Task):
    """Graded by the F1 of the labels that apply, against those of the float model."""

    name: ClassVar[TaskName] = "multilabel"
    limits = Limits("label_f1", good=0.95, broken=0.8, ideal=1.0)
    nothing_to_judge = "the float model gives no sample a label"

    threshold: float
    """A label applies above this score: 0.5 for probabilities, and 0 for logits."""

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
        found["margins"] = self._margins(batch.positions, x, y, counted)
        if detailed:
            found["distance"] = found["flips"]
        if (truth := self.truth_for(batch)) is not None:
            self.check_count(truth, x.shape[1], "labels")
            for side, applies in zip(SIDES, given, strict=True):
                found |= {f"{side}_{k}": v for k, v in _matches(truth & counted, applies).items()}
        return found

    def _margins(self, samples: Array, x: Array, y: Array, counted: Array) -> Array:
        """A table of the close calls, each as a choice between two classes."""
        logits = [side.astype(np.float64) for side in (x, y)]
        if self.threshold:
            with np.errstate(divide="ignore", invalid="ignore"):
                logits = [np.log(side) - np.log1p(-np.minimum(side, 1)) for side in logits]
        close = counted & (np.abs(logits[0]) < _CLOSE)
        before, after = (
            two_classes(np.clip(side[close], -2 * _CLOSE, 2 * _CLOSE)[:, None], probabilities=False)
            for side in logits
        )
        rows = margins(before, after, rivals=1)
        return table(samples[np.nonzero(close)[0]], rows)

    @classmethod
    def estimate(cls, counted: Headline, unseen: Columns, every: Columns) -> Headline | None:
        sizes = len(every["sample"]), len(unseen["sample"])
        if len(unseen["margins"]) < _LEAST_CALLS or sizes[1] >= MOST_ESTIMATED:
            return None
        calls, new_calls = (
            part["margins"][:: len(part["margins"]) // _MOST_CALLS + 1, 1:]
            for part in (every, unseen)
        )
        # The labels of one sample are correlated, so at most four per sample count as evidence.
        sides = zip((calls, new_calls), sizes, strict=True)
        flips, count = estimate_flips(calls, new_calls, *(min(len(c), 4 * n) for c, n in sides))
        per_label = len(every["margins"]) / every["given"].sum()
        ends = share_interval(flips * count, count, Z_BOUND)
        high, value, low = (max(1 - per_label * share, 0.0) for share in (ends[0], flips, ends[1]))
        # An estimate outside the interval of the counted figure is dropped.
        if not (counted.low or 0) <= value <= (counted.high or 1):
            return None
        return cls.limits.estimated(
            counted, value, (low, high), is_all_counted=sizes[0] == sizes[1]
        )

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
    """Count the numerator ("matched") and the denominator ("given") of each sample's F1."""
    return {"matched": 2 * (one & other).sum(1), "given": one.sum(1) + other.sum(1)}
