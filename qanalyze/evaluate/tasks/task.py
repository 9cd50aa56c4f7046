"""What every task has: how it is recognised, its figures, and its limits.

A task is a subclass of `Task`, listed in `TASKS` in `registry.py`. An instance says how one output
of one model is read. `observe` reduces a batch to a few numbers for each sample, and every figure
follows from those alone, so that shards can be merged without the model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.errors import DataError
from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.metric import TaskMetric
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import Interval
from qanalyze.results.metrics import TaskName
from qanalyze.results.verdict import Headline, VerdictMetric

Metric = Callable[[Any, Any], float]
"""A user's metric function. It takes the labels and the outputs of all the samples."""

MOST_ESTIMATED = 256
"""With this many unseen samples, counting changed answers is precise enough without an estimate."""
LEAST_RARE_F1 = 0.92
"""The F1 that rare positives, such as a mask's foreground, must keep. It is a good detector's."""
_MOST_QUANTITIES = 32


class Sign(NamedTuple):
    """The evidence that an output has a certain task."""

    basis: str | None
    """The evidence, worded to follow "from", such as "its Softmax". None if there is none."""
    presumed: bool = False
    """Whether the task is only a guess, such as one from the output's name."""


NO_SIGN = Sign(None)


@dataclass(frozen=True)
class Limits:
    """The metric that a task is graded by, and the thresholds between the grades."""

    metric: str
    good: float
    broken: float
    ideal: float
    decibels_per_decade: float = 20.0
    """The dB by which the noise must fall to bring the metric ten times closer to `ideal`.

    Answers change in proportion to the noise's amplitude, and a divergence to its power.
    """

    def headline(
        self, output: str, value: float, bounds: Interval | None, *, estimated: bool = False
    ) -> Headline:
        """Make the headline figure for a value of this metric."""
        low, high = bounds or (None, None)
        return Headline(
            name=self.metric,
            value=value,
            low=low,
            high=high,
            good_from=self.good,
            broken_beyond=self.broken,
            output=output,
            estimated=estimated,
        )

    def estimated(
        self, counted: Headline, value: float, bounds: Interval, *, is_all_counted: bool
    ) -> Headline:
        """Make a headline from an estimate, to replace the `counted` one.

        If every sample was counted and the count lies within the estimate's bounds, the count stays
        as the value, since it is the plainer figure.
        """
        if is_all_counted and bounds[0] <= counted.value <= bounds[1]:
            value = counted.value
        return self.headline(counted.output, value, bounds, estimated=value != counted.value)

    def lacking(self, value: float) -> float:
        """Estimate the dB by which the noise must fall for a good grade. Negative if it is good."""
        if math.isinf(self.ideal):
            return self.good - value
        distance = abs(self.ideal - value) / abs(self.ideal - self.good)
        return self.decibels_per_decade * math.log10(distance) if distance else -math.inf


@dataclass(frozen=True, kw_only=True, eq=False)
class Task(ABC):
    """How one output is judged, or a few that belong together."""

    name: ClassVar[TaskName]
    limits: ClassVar[Limits]
    counts_answers: ClassVar[bool] = True
    """Whether the headline counts changed answers. If so, the calibration samples' margins can
    sharpen it."""
    measures_variation: ClassVar[bool] = True
    """Whether the verdict also measures the QSNR of what varies between samples in its tensors."""
    nothing_to_judge: ClassVar[str] = "the float model gives no values on this data"
    """The reason that the verdict gives if the samples yield no headline."""

    output: str
    sign: Sign = NO_SIGN
    labels: Labels | None = None
    truth: Array | None = None
    """The labels as this task reads them, by sample."""
    classes: tuple[str, ...] | None = None
    custom: Metric | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    @abstractmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        """What in the graph, the values or the name shows that an output has this task."""

    @classmethod
    @abstractmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        """Set up the task for an output. Raise a DataError if the output does not suit the task."""

    @abstractmethod
    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        """The task with its labels. `classes` are the names from `--classes`."""

    @abstractmethod
    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        """Reduce a batch to columns.

        `detailed` adds those that only `validate` and `--metric` need.

        Among them is `distance`, which says how far each sample moved.
        """

    @classmethod
    @abstractmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        """Every metric that the columns give. The main one is the first."""

    @property
    def outputs(self) -> Sequence[str]:
        """The outputs that it judges."""
        return [self.output]

    @property
    def tensors(self) -> Sequence[str]:
        """The tensors that `observe` needs."""
        return self.outputs

    @property
    def optional_tensors(self) -> Sequence[str]:
        """Inner tensors that `observe` uses if the other model has them."""
        return ()

    def unjudged_columns(self, batch: SampleBatch, tensor: str) -> tuple[int, int] | None:
        """The axis and the first index of any columns of a tensor that the headline does not cover.

        Where a few scores are only presumed to give an answer, each may be a quantity of its own.
        """
        if not (self.sign.presumed and self.counts_answers):
            return None
        shape = batch.split(batch.expected[tensor]).shape
        is_few = len(shape) == 2 and shape[1] <= _MOST_QUANTITIES
        return (-1, 0) if is_few else None

    @classmethod
    def headline(cls, output: str, columns: Columns) -> Headline | None:
        """The figure that the grade rests on. None if these samples give none."""
        metric = next((m for m in cls.metrics(columns) if m.name == cls.limits.metric), None)
        if metric is None or math.isnan(value := metric.score().candidate):
            return None
        return cls.limits.headline(output, value, metric.bounds())

    @classmethod
    def estimate(cls, counted: Headline, unseen: Columns, every: Columns) -> Headline | None:
        """Estimate a headline with tighter bounds than the one `counted` on the unseen samples."""
        return None

    @classmethod
    def objection(cls, output: str, columns: Columns) -> str | None:
        """A reason why the output cannot be graded good whatever its headline is, or None."""
        return None

    @classmethod
    def further_figures(cls, tensor: str, columns: Columns) -> Iterator[VerdictMetric]:
        """Yield further figures for the verdict, such as the number of boxes lost."""
        yield from ()

    @classmethod
    def gives_one_answer(cls, columns: Columns) -> bool:
        """Whether the float model always answers the same, which speaks against a guessed task."""
        return False

    def truth_for(self, batch: SampleBatch) -> Array | None:
        """The labels of a batch's samples."""
        if self.truth is not None and not batch.is_divided:
            raise DataError(
                f"the samples of a batch cannot be told apart in {self.output!r}, so they cannot "
                "be matched to their labels. Run one at a time, or choose another --output."
            )
        return None if self.truth is None else np.asarray(self.truth[batch.positions])

    def labelled(self, labels: Labels, truth: Array) -> Self:
        """Return the task with its labels, and with `truth` as it has read them."""
        return replace(self, labels=labels, truth=truth, notes=(*self.notes, *labels.notes))

    def check_count(self, truth: Array, wanted: int, what: str) -> None:
        """Refuse labels that have another number of values for each sample than the output."""
        if truth.shape[1] != wanted and self.labels is not None:
            raise DataError(
                f"{self.output!r} holds {wanted} {what} for each sample, but {self.labels.origin} "
                f"holds {truth.shape[1]}. Check the labels, --output and --task."
            )

    @classmethod
    def unfit(cls, output: SeenTensor, needs: str) -> DataError:
        """The error for an output that cannot be read as this task."""
        found = f"{output.examples[0].dtype} {list(output.shape)}"
        return DataError(
            f"the task {cls.name} needs {needs}, but {output.name!r} is {found}. "
            "Choose another --task or --output."
        )


def by_position(values: Array, axis: int | None) -> Array:
    """Reshape to [samples, positions, width], with `axis` as the width.

    With None, the width is 1.
    """
    moved = values[..., None] if axis is None else np.moveaxis(values, axis, -1)
    return moved.reshape(len(values), math.prod(moved.shape[1:-1]), moved.shape[-1])


def has_nonfinite(x: Array, y: Array, counted: Array) -> Array:
    """For each sample, whether either model gives NaN or an infinity."""
    if x.dtype.kind != "f":
        return np.zeros(len(x), bool)
    wrong = ~(np.isfinite(x) & np.isfinite(y)) & counted
    return np.asarray(wrong.reshape(len(x), math.prod(x.shape[1:])).any(1))
