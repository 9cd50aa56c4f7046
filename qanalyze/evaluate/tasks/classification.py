"""Classification: a score for each class, and the highest is the answer.

A sample may have one answer, or one for each token. The output may also be the answers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.errors import DataError
from qanalyze.evaluate.tasks.columns import Columns, owners, table
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.lost import ANSWERS, loses_positives, lost_class, positives
from qanalyze.evaluate.tasks.metric import (
    SIDES,
    TaskMetric,
    both_ratios,
    mean_metric,
    share_metric,
)
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import (
    MOST_ESTIMATED,
    Limits,
    Sign,
    Task,
    by_position,
    has_nonfinite,
)
from qanalyze.execute.layout import usual_channel
from qanalyze.graph.deciding import Deciding
from qanalyze.metrics import task as metrics
from qanalyze.metrics.figures import Array
from qanalyze.metrics.margins import estimate_flips, excess_flips, margins
from qanalyze.metrics.task import Estimator, Interval
from qanalyze.results.metrics import TaskName
from qanalyze.results.verdict import Headline

SCORE_NAMES = "logit|prob|score|class|softmax"
DEFAULT_TOP_K = 5
_MARGINS_PER_SAMPLE = 8
_MOST_MARGINS = 4096
_MOST_CLASSES = 1 << 20
_RARE = 0.2
"""The classes other than the commonest count as rare if together they have under this share."""
_LEAST_RIVAL = 0.05
"""A probability under this share of the highest is too coarsely rounded to show its noise."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Classification(Task):
    """Graded by the share of top-1 answers that are kept."""

    name: ClassVar[TaskName] = "classification"
    limits = Limits("agreement", good=0.95, broken=0.8, ideal=1.0)
    estimates_flips: ClassVar[bool] = True

    axis: int | None
    """The axis of the classes, counted from the end. With None, each element is its own answer."""
    width: int
    decided: bool = False
    """Whether the output holds class numbers rather than scores."""
    is_top_k: bool = False
    """Whether the output holds the best few classes in order, of which the first is the answer."""
    probabilities: bool = False
    logits: Deciding | None = None
    top_k: int | None = None

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if not output.is_float:
            step = output.step if output.logits else None
            return None if output.is_rounded else Sign(f"its {step}" if step else "its integers")
        axis = class_axis(output)
        if output.shape[axis] < 2:
            return None
        if sign := scores_sign(output):
            return sign
        names = SCORE_NAMES if np.prod(output.shape[1:]) == output.shape[axis] else "logit"
        return Sign(f"the name {output.name!r}", presumed=True) if output.is_named(names) else None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if not output.is_float:
            is_top_k = output.step == "TopK" and output.step_axis == -1
            return cls(
                output=output.name,
                axis=None,
                width=1,
                decided=True,
                is_top_k=is_top_k,
                logits=output.logits,
            )
        axis = class_axis(output)
        width = output.shape[axis]
        probabilities = _sums_to_one(output, axis) if width > 1 else output.is_unit_range
        return cls(
            output=output.name,
            axis=axis,
            width=width,
            probabilities=probabilities,
            logits=output.logits,
        )

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        count = max(self.width, 2)
        if self.decided:  # such an output does not show the number of classes
            count = (
                len(classes or labels.names or ()) or int(np.nan_to_num(labels.values).max()) + 1
            )
        indexed = labels.as_classes(count, classes)
        task = self.labelled(indexed, indexed.values.reshape(len(indexed.values), -1))
        top_k = DEFAULT_TOP_K if self.width > DEFAULT_TOP_K else None
        return replace(task, classes=indexed.names, top_k=top_k)

    @property
    def optional_tensors(self) -> Sequence[str]:
        return [self.logits.name] if self.logits and self.estimates_flips else []

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        x, y, counted = self.by_class(batch)
        real = np.asarray(counted.any(-1))
        found: Columns = {"positions": real.sum(1), "nonfinite": has_nonfinite(x, y, counted)}
        with np.errstate(invalid="ignore", over="ignore"):
            scores, answers = self.scores_and_answers(x, y, counted)
            differs = answers[0] != answers[1]
            if scores:
                differs |= answers[1] == metrics.NO_CLASS
            found["flips"] = (differs & real).sum(1)
            if scores and (detailed or self.limits.metric in ("agreement", "kl")):
                found["kl"] = _divergences(scores, real, self.probabilities)
            if self.estimates_flips and not detailed:
                found |= self._margins(batch, scores, real)
            if detailed:
                found |= self._details(found, scores, answers)
            found |= self.observe_answers(batch, answers, real)
            if (truth := self.answers_for(batch)) is not None:
                found |= self._labelled_columns(
                    truth, scores, answers, real, batch.positions, detailed
                )
        return found

    def by_class(self, batch: SampleBatch) -> list[Array]:
        """The float values, the quantized ones and a mask of those that count.

        Each has the shape [samples, positions, width].
        """
        sides = batch.pair(self.output)
        if self.axis is not None and sides[0].ndim <= -self.axis:
            raise DataError(
                f"{self.output!r} changes its form between samples, so it cannot be judged as "
                f"{self.name}. Pass --task regression, or choose another --output."
            )
        return [by_position(side[..., :1] if self.is_top_k else side, self.axis) for side in sides]

    def scores_and_answers(
        self, x: Array, y: Array, counted: Array
    ) -> tuple[list[Array], list[Array]]:
        """From the arrays of `by_class`: each model's scores, if it gives any, and its answers."""
        scores = [] if self.decided else [self._scores(side, counted) for side in (x, y)]
        return scores, list(map(metrics.predictions, scores)) or [x[..., 0], y[..., 0]]

    def observe_answers(self, batch: SampleBatch, answers: Sequence[Array], real: Array) -> Columns:
        """Make further columns from the two models' answers, each given as [samples, positions]."""
        if not self.estimates_flips or answers[0].dtype.kind not in "fiub":
            return {}
        # The answers may be any numbers, such as ids or lengths, and only small ones are classes.
        is_class = np.logical_and(*(np.abs(side) < _MOST_CLASSES for side in answers))
        return {ANSWERS: confusion(answers[0], answers[1], real & is_class, batch.positions)}

    def answers_for(self, batch: SampleBatch) -> Array | None:
        """The true classes as [samples, positions]."""
        return self.truth_for(batch)

    def _scores(self, values: Array, counted: Array) -> Array:
        if self.width == 1:
            return metrics.two_classes(values, self.probabilities)
        if (counted[..., :1] == counted).all():
            return values
        return np.where(counted, values, 0 if self.probabilities else -np.inf)

    def _margins(self, batch: SampleBatch, scores: Sequence[Array], real: Array) -> Columns:
        """The margins between the best classes, from which changed answers are estimated.

        They are taken from the logits if both models have them, as a Softmax's output may be
        rounded.
        """
        found: Columns = {}
        if self.logits and self.logits.name != self.output and self.logits.name in batch.found:
            x, y, counted = batch.pair(self.logits.name)
            rank = np.ndim(batch.expected[self.logits.name])
            axis = -1 if self.logits.axis is None else self.logits.axis % rank - rank
            if x.ndim <= -axis or x.shape[axis] < 2:
                return {}
            scores = [by_position(np.where(counted, side, -np.inf), axis) for side in (x, y)]
            real = np.asarray(by_position(counted, axis).any(-1))
            found = {"kl": _divergences(scores, real, False)} if self.decided else {}
        elif scores and self.probabilities:
            floor = _LEAST_RIVAL * scores[0].max(-1, keepdims=True)
            scores = [np.log(np.maximum(side, floor)) for side in scores]
        if not scores:
            return {}
        step = np.maximum(-(-real.sum(1, keepdims=True) // _MARGINS_PER_SAMPLE), 1)
        taken = real & (real.cumsum(1) % step == 0) & np.isfinite(scores[0].max(-1))
        rows = margins(scores[0][taken], scores[1][taken])
        return found | {"margins": table(batch.positions[np.nonzero(taken)[0]], rows)}

    def _details(
        self, found: Columns, scores: Sequence[Array], answers: Sequence[Array]
    ) -> Columns:
        details = {"distance": found.get("kl", found["flips"]) / np.maximum(found["positions"], 1)}
        if answers[0].shape[1] == 1 and answers[0].dtype.kind in "iub":
            details |= {side: a[:, 0].astype(int) for side, a in zip(SIDES, answers, strict=True)}
            for side, values in zip(SIDES, scores, strict=False):
                logs = metrics.log_probabilities(values[:, 0], self.probabilities)
                details[f"{side}_confidence"] = np.exp(logs.max(-1))
        return details

    def _labelled_columns(
        self,
        truth: Array,
        scores: Sequence[Array],
        answers: Sequence[Array],
        real: Array,
        samples: Array,
        detailed: bool,
    ) -> Columns:
        """Compare both models' answers with the labels, and return those columns."""
        self.check_count(truth, real.shape[1], "predictions")
        counted = real & (truth >= 0)
        right = [(classes == truth) & counted for classes in answers]
        found = {"labelled": counted.sum(1)}
        for side, classes, hits in zip(SIDES, answers, right, strict=True):
            found[f"{side}_top1"] = hits.sum(1)
            if detailed or not self.estimates_flips:
                found[f"{side}_confusion"] = confusion(truth, classes, counted, samples)
        if not detailed:
            return found
        found["broken"] = (right[0] & ~right[1]).sum(1)
        found["mended"] = (right[1] & ~right[0]).sum(1)
        if real.shape[1] == 1:
            found["label"] = truth[:, 0]
        if self.top_k:
            found["top_k"] = np.full(len(samples), self.top_k)
            for side, values in zip(SIDES, scores, strict=True):
                ranked = metrics.in_top_k(values, np.maximum(truth, 0), self.top_k)
                found[f"{side}_topk"] = (ranked & counted).sum(1)
        return found

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        yield from cls.labelled_metrics(columns)
        yield from cls.metrics_between(columns)

    @classmethod
    def labelled_metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        """Accuracy and F1, if there are labels."""
        samples = len(columns["sample"])
        for name in (name for name in ("top1", "topk") if f"reference_{name}" in columns):
            gains = columns[f"candidate_{name}"] - columns[f"reference_{name}"]
            is_single = (columns["labelled"] == 1).all()
            yield TaskMetric(
                name,
                samples,
                *both_ratios(columns, name, columns["labelled"]),
                k=int(columns["top_k"][0]) if name == "topk" else None,
                spread=partial(_paired_spread, gains) if is_single else None,
            )
        if len(columns.get("reference_confusion", ())):
            yield TaskMetric(
                "f1", samples, _macro_f1(columns, SIDES[0]), _macro_f1(columns, SIDES[1])
            )

    @classmethod
    def metrics_between(cls, columns: Columns) -> Iterator[TaskMetric]:
        """The agreement of the two models' answers, and the divergence of their scores."""
        positions = columns["positions"]
        yield share_metric("agreement", positions - columns["flips"], positions)
        if "kl" in columns:
            yield mean_metric("kl", columns["kl"], positions, (0, np.inf), ideal=0.0)

    @classmethod
    def gives_one_answer(cls, columns: Columns) -> bool:
        return ANSWERS in columns and len(np.unique(columns[ANSWERS][:, 1:2])) == 1

    @classmethod
    def objection(cls, output: str, columns: Columns) -> str | None:
        kept, lost, new = positives(columns)
        if kept + lost < _RARE * columns["positions"].sum() and loses_positives(kept, lost, new):
            return (
                f"of the {kept + lost:,.0f} answers of {output!r} outside its commonest class, "
                f"{lost:,.0f} are lost, and {new:,.0f} others are new"
            )
        label = lost_class(columns)
        return None if label is None else f"{output!r} has all but lost its class {label}"

    @classmethod
    def estimate(cls, counted: Headline, unseen: Columns, every: Columns) -> Headline | None:
        if not len(unseen.get("margins", ())):
            return None
        if len(unseen["sample"]) >= MOST_ESTIMATED:
            return counted
        rows = every["margins"][:: len(every["margins"]) // _MOST_MARGINS + 1, 1:]
        sizes = len(every["sample"]), len(unseen["sample"])
        new_rows = unseen["margins"][:, 1:]
        flips, count = estimate_flips(rows, new_rows, *sizes)
        # The estimate is clipped to the interval of the counted agreement. That interval is first
        # widened, since the unseen samples may have more close calls than the others, or fewer.
        excess = excess_flips(rows, new_rows)
        low, high = (counted.low or 0) + min(excess, 0), (counted.high or 1) + max(excess, 0)
        kept = float(np.clip(1 - flips, low, high))
        bounds = metrics.share_interval(kept * count, count, metrics.Z_BOUND)
        return cls.limits.estimated(counted, kept, bounds, is_all_counted=sizes[0] == sizes[1])


def class_axis(output: SeenTensor) -> int:
    """The axis of an output's classes, counted from the end."""
    shape = output.shape
    if output.step in ("Softmax", "LogSoftmax") and output.step_axis is not None:
        return max(output.step_axis, 1 - len(shape))
    # A convolutional classifier may leave its scores as [batch, classes, 1, 1].
    usual = 1 if len(shape) > 3 and set(shape[2:]) == {1} else usual_channel(shape) or 1
    axes = [usual - len(shape), *range(-1, -len(shape), -1)]
    return next((axis for axis in axes if _sums_to_one(output, axis)), axes[0])


def scores_sign(output: SeenTensor) -> Sign | None:
    """What in the graph or the values shows that an output holds a score for each class."""
    is_distribution = _sums_to_one(output, class_axis(output))
    if output.step == "LogSoftmax" or (output.step == "Softmax" and is_distribution):
        return Sign(f"its {output.step}")
    if output.is_ranked:
        return Sign("the Softmax or ArgMax that reads it")
    return Sign("its values, which sum to 1") if is_distribution else None


def _sums_to_one(output: SeenTensor, axis: int) -> bool:
    if not output.is_float or output.shape[axis] < 2 or not output.is_unit_range:
        return False
    return metrics.are_probabilities(output.rows(axis))


def confusion(truth: Array, classes: Array, counted: Array, samples: Array) -> Array:
    """Count the confusions, as rows of sample, true class, predicted class and count."""
    predicted = np.maximum(classes[counted].astype(np.int64), metrics.NO_CLASS) + 1
    rows = np.nonzero(counted)[0], np.maximum(truth[counted].astype(np.int64), 0), predicted
    sizes = [int(row.max(initial=0)) + 1 for row in rows]
    codes, counts = np.unique(np.ravel_multi_index(rows, sizes), return_counts=True)
    sample, true, predicted = np.unravel_index(codes, sizes)
    return table(samples[sample], np.stack([true, predicted - 1, counts], 1))


def _divergences(scores: Sequence[Array], real: Array, probabilities: bool) -> Array:
    """The KL divergence of each sample, summed over its positions."""
    x, y = (side.reshape(-1, side.shape[-1]) if real.all() else side[real] for side in scores)
    return np.bincount(np.nonzero(real)[0], metrics.divergences(x, y, probabilities), len(real))


def _paired_spread(gains: Array, z: float) -> Interval:
    return metrics.paired_interval(int((gains > 0).sum()), int((gains < 0).sum()), len(gains), z)


def _macro_f1(columns: Columns, side: str) -> Estimator:
    name = f"{side}_confusion"
    truth, predicted, counts = columns[name][:, 1:].T.astype(np.int64)
    owner = owners(columns, name)
    return lambda weights: metrics.macro_f1(truth, predicted, weights[owner] * counts)
