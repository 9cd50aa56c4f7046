"""Regression, and any output whose task is not known. Its values are compared one by one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.evaluate.tasks.columns import ENERGIES, Columns, energies_by_sample
from qanalyze.evaluate.tasks.evidence import Centre, Evidence, SeenTensor
from qanalyze.evaluate.tasks.lost import loses_positives
from qanalyze.evaluate.tasks.metric import (
    SIDES,
    TaskMetric,
    both_ratios,
    fixed,
    mean_metric,
    ratio,
)
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import NO_SIGN, Limits, Sign, Task, has_nonfinite
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.metrics.parts import NOISE, VARYING, WHOLE, PartSums, varies
from qanalyze.metrics.task import row_cosines, student_bound
from qanalyze.results.metrics import TaskName, brief_figure
from qanalyze.results.verdict import DEGRADED_DB, GOOD_DB, Headline

_RARE = 0.1
"""Positives are rare if they are under this share of the values."""
_CLEAR_PROBABILITY = 0.1
"""A probability that crosses the threshold counts as changed only if it moves by more than this."""
_CLEAR_SPREAD = 0.25
"""The same margin for logits, as a share of their standard deviation. Both margins are well above
the noise of a model that is graded good."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Regression(Task):
    """Graded by the QSNR of the output's worst part, after subtracting what all samples share."""

    name: ClassVar[TaskName] = "regression"
    limits = Limits("qsnr", good=GOOD_DB, broken=DEGRADED_DB, ideal=math.inf)
    counts_answers = False

    threshold: float | None = None
    """If the output may be probabilities or logits, a value above this counts as a positive."""
    margin: float = _CLEAR_PROBABILITY
    centre: Centre | None = None
    """The output's mean. It is set only if the grade is of the logits before a Sigmoid or
    Softmax."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        return NO_SIGN

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if output.examples[0].dtype.kind not in "fiub":
            raise cls.unfit(output, "numbers")
        is_squashed = output.step in ("Sigmoid", "Softmax", "LogSoftmax")
        task = cls(output=output.name, centre=output.centre if is_squashed else None)
        if output.is_unit_range:
            return replace(task, threshold=0.5)
        if output.values.size and np.median(output.values) < -2:
            margin = _CLEAR_SPREAD * float(output.values.std(dtype=np.float64))
            return replace(task, threshold=0.0, margin=margin)
        return task

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        return self.labelled(labels, labels.as_targets(math.prod(labels.values.shape[1:])))

    def unjudged_columns(self, batch: SampleBatch, tensor: str) -> tuple[int, int] | None:
        axis = batch.channel_axis(tensor)
        return None if axis is None else (axis, 0)

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        sides = batch.pair(self.output)
        x, y, counted = (side.reshape(len(side), math.prod(side.shape[1:])) for side in sides)
        found = {"elements": counted.sum(1), "nonfinite": has_nonfinite(x, y, counted)}
        x, y = x.astype(np.float64), y.astype(np.float64)

        def total(terms: Array) -> Array:
            sums = terms.sum(1, where=counted)
            return np.where(np.isnan(sums), np.inf, sums)

        with np.errstate(invalid="ignore", over="ignore"):
            found |= {"deviation": total((x - y) ** 2), "energy": total(x**2)}
            if self.centre is not None:
                found["varying"] = total(
                    np.square(sides[0] - self.centre.like(sides[0])).reshape(x.shape)
                )
            if x.shape[1] != 1:
                found["cosine"] = row_cosines(np.where(counted, x, 0), np.where(counted, y, 0))
            if self.threshold is not None:
                was, now = x > self.threshold, y > self.threshold
                changed = (was != now) & ~(np.abs(x - y) <= self.margin)
                found |= {"positives": total(was), "lost": total(was & changed)}
                found["new"] = total(now & changed)
            if (truth := self.truth_for(batch)) is not None:
                self.check_count(truth, x.shape[1], "numbers")
                found["target_energy"] = total(truth**2)
                for side, values in zip(SIDES, (x, y), strict=True):
                    found[f"{side}_rmse"] = total((values - truth) ** 2)
                    found[f"{side}_mae"] = total(np.abs(values - truth))
        if detailed:
            found["distance"] = np.sqrt(found["deviation"] / np.maximum(found["elements"], 1))
            if x.shape[1] == 1:
                found |= {"reference": x[:, 0], "candidate": y[:, 0]}
                found |= {} if truth is None else {"label": truth[:, 0]}
        return found

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        # Rows that come in no fixed order have no such column. The tensor that decides them is
        # judged.
        if "deviation" not in columns:
            return
        samples, elements = len(columns["sample"]), columns["elements"]
        if "reference_rmse" in columns:
            yield TaskMetric("rmse", samples, *both_ratios(columns, "rmse", elements, 0.5), False)
            yield TaskMetric("mae", samples, *both_ratios(columns, "mae", elements), False)
        deviation = ratio(columns["deviation"], elements, 0.5)
        yield TaskMetric("deviation", samples, fixed(0.0), deviation, False)
        if "cosine" in columns:
            yield mean_metric("cosine", columns["cosine"], np.ones(samples), (-1, 1), ideal=1.0)

    @classmethod
    def headline(cls, output: str, columns: Columns) -> Headline | None:
        if not len(columns.get(ENERGIES, ())):
            return None
        by_sample = energies_by_sample(columns)
        sums = PartSums(by_sample.sum(0))
        qsnr, bounds = qsnr_of(sums.signal, sums.noise), None
        if varies(sums.energies).any() and len(by_sample) > 1:
            worst = by_sample[:, sums.worst]
            signal = worst[:, VARYING if varies(sums.energies[sums.worst]) else WHOLE]
            elements = columns.get("elements", np.array(math.inf)).sum()
            reach = _half_width(signal, worst[:, NOISE], elements) if math.isfinite(qsnr) else 0.0
            bounds = qsnr - reach, qsnr + reach
        return cls.limits.headline(output, qsnr, bounds)

    @classmethod
    def objection(cls, output: str, columns: Columns) -> str | None:
        """Check what the headline can hide: the output after its Sigmoid, and rare peaks."""
        if "deviation" not in columns:
            return None
        if "varying" in columns:
            energies = np.array([columns[key].sum() for key in ("varying", "energy", "deviation")])
            if (qsnr := PartSums(energies[None]).qsnr or 0.0) < GOOD_DB:
                figure = brief_figure("qsnr", qsnr)
                return f"that is of its logits, and {output!r} itself keeps only {figure}"
        if "positives" not in columns:
            return None
        positives, lost, new = (columns[key].sum() for key in ("positives", "lost", "new"))
        is_rare = positives <= _RARE * columns["elements"].sum()
        if not (is_rare and lost and loses_positives(positives - lost, lost, new)):
            return None
        return f"{output!r} loses {lost:,.0f} of its {positives:,.0f} rare positives"


def _half_width(signal: Array, noise: Array, elements: float) -> float:
    """The half-width, in dB, of the confidence interval of the QSNR of these samples' energies."""
    count = len(signal)
    variance = np.sum((noise / noise.sum() - signal / signal.sum()) ** 2) * count / (count - 1)
    # A few samples may agree by chance. So the variance is at least that of a sum of this many
    # squared normal values.
    error = math.sqrt(max(variance, 2 / max(elements, 1)))
    return 10 / math.log(10) * student_bound(count) * error
