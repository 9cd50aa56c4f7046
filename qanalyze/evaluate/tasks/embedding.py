"""Embedding: a vector for each sample, or for each of its tokens, that is compared with others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.errors import DataError
from qanalyze.evaluate.tasks.classification import class_axis
from qanalyze.evaluate.tasks.columns import Columns, table
from qanalyze.evaluate.tasks.evidence import Centre, Evidence, SeenTensor
from qanalyze.evaluate.tasks.metric import SIDES, TaskMetric, fixed, mean_metric, ratio
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Limits, Sign, Task, by_position, has_nonfinite
from qanalyze.folder.task import Pooling
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import Estimator, neighbour_recall, row_cosines
from qanalyze.results.metrics import TaskName

EMBEDDING_NAMES = "embed|hidden|feature|pool"
DEFAULT_NEIGHBOURS = 10
MOST_QUERIES = 2000
"""The most samples whose nearest neighbours are searched for, among all the others."""
_LEAST_WIDTH = 8
"""A unit vector with fewer elements is more likely a direction or a rotation than an embedding."""
_SAME = 1e-12
"""A vector counts as equal to the mean if they differ by under this share of its energy."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Embedding(Task):
    """Graded by the cosine of the pooled vectors, after subtracting the mean of all samples.

    That mean can be most of each vector, and it does not help to tell samples apart.
    """

    name: ClassVar[TaskName] = "embedding"
    limits = Limits("centred_cosine", good=0.99, broken=0.8, ideal=1.0, decibels_per_decade=10.0)
    counts_answers = False
    nothing_to_judge = "the vectors do not vary between these samples"

    axis: int
    centre: Centre
    neighbours: int | None = None
    pooling: Pooling | None = None
    """How the tokens' vectors are pooled into one. With None, their mean is taken."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if not output.is_float or output.shape[class_axis(output)] < 2:
            return None
        sizes = [size for size in output.shape[1:] if size > 1]
        is_wide = output.shape[class_axis(output)] >= _LEAST_WIDTH
        if len(sizes) == 1 and is_wide:
            lengths = np.linalg.norm(output.rows(class_axis(output)).astype(np.float64), axis=1)
            if np.allclose(lengths, 1, atol=1e-3):
                return Sign("its vectors of length 1")
        if len(output.shape) == 3 and output.has_tokens and is_wide:
            return Sign("its vector for each token", presumed=True)
        if output.is_named(EMBEDDING_NAMES) and (len(output.shape) < 4 or len(sizes) == 1):
            return Sign(f"the name {output.name!r}", presumed=True)
        return None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if not output.is_float or output.shape[class_axis(output)] < 2:
            raise cls.unfit(output, "a vector for each sample or each token")
        return cls(output=output.name, axis=class_axis(output), centre=output.centre)

    def pooled_by(self, pooling: Pooling, output: SeenTensor) -> Self:
        """Return the task with a known pooling, centred on the mean of the pooled vectors."""
        task = replace(self, pooling=pooling)
        if pooling == "mean":
            return task
        vectors = [task._pooled(x, np.ones(x.shape, bool)) for x in output.examples]
        centre = Centre(channels=np.concatenate(vectors).mean(0), axis=self.axis)
        note = f"The tokens' vectors are pooled by {pooling!r}, as the configuration says."
        # A single vector would be its own mean and centre to zero, so it is not centred.
        centre = centre if sum(map(len, vectors)) > 1 else Centre()
        return replace(task, centre=centre, notes=(*self.notes, note))

    def _pooled(self, values: Array, counted: Array) -> Array:
        """Pool the positions that count into one vector for each sample, as [samples, width]."""
        vectors, kept = by_position(values, self.axis), by_position(counted, self.axis)
        if self.pooling in (None, "mean") or not vectors.size:
            return np.asarray(vectors.sum(1, np.float64, where=kept) / np.maximum(kept.sum(1), 1))
        if self.pooling == "max":
            return np.asarray(vectors.max(1, where=kept, initial=-np.inf), np.float64)
        real = np.asarray(kept.any(2))
        at = real.argmax(1) if self.pooling == "cls" else -1 - real[:, ::-1].argmax(1)
        return np.asarray(vectors[np.arange(len(vectors)), at], np.float64)

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        raise DataError(
            f"{self.output!r} is an embedding, which {labels.origin} cannot judge. Leave out "
            "--labels, or choose the model's scores with --output and --task classification."
        )

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        x, y, counted = batch.pair(self.output)
        with np.errstate(invalid="ignore", over="ignore"):
            before, after, mean = (
                self._pooled(side, counted)
                for side in (x, y, np.broadcast_to(self.centre.like(x), x.shape))
            )
            varies = ((before - mean) ** 2).sum(1) > _SAME * (before**2).sum(1)
            found = {
                "cosine": row_cosines(before, after),
                "centred_cosine": row_cosines(before - mean, after - mean) * varies,
                "varies": varies.astype(int),
                "nonfinite": has_nonfinite(x, y, counted),
                "is_pooled": np.full(len(x), int(x.ndim > 2)),
            }
        if x.ndim > 2 and x.size and self.pooling is None:
            firsts = (by_position(side, self.axis)[:, 0] for side in (x, y))
            found["first_cosine"] = row_cosines(*firsts)
        if detailed:
            found["distance"] = 1 - found["cosine"]
            found["neighbours"] = np.full(len(x), self.neighbours or 0)
            for side, vectors in zip(SIDES, (before, after), strict=True):
                found[f"{side}_vector"] = table(batch.positions, vectors).astype(np.float32)
        return found

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        samples = len(columns["sample"])
        yield mean_metric("cosine", columns["cosine"], np.ones(samples), (-1, 1), ideal=1.0)
        if columns["varies"].any():
            centred = columns["centred_cosine"], columns["varies"]
            yield mean_metric("centred_cosine", *centred, (-1, 1), ideal=1.0)
        if "reference_vector" in columns and samples > 2:
            usual = min(DEFAULT_NEIGHBOURS, samples // 4) or 1
            k = min(int(columns["neighbours"][0]) or usual, samples - 1)
            yield TaskMetric("recall", samples, fixed(1.0), _recall(columns, k), k=k)

    @classmethod
    def objection(cls, output: str, columns: Columns) -> str | None:
        """Object if the first token's vector is broken, as many programs use that one alone."""
        cosine = np.mean(columns.get("first_cosine", 1.0))
        if cosine >= cls.limits.broken:
            return None
        return f"the first token of {output!r} keeps a cosine of only {cosine:.2f}"


def _recall(columns: Columns, k: int) -> Estimator:
    x, y = (columns[f"{side}_vector"][:, 1:] for side in SIDES)

    @cache
    def statistic() -> Estimator:
        count = min(len(x), MOST_QUERIES)
        queries = np.arange(count) * len(x) // count
        recalls, asked = np.zeros((2, len(x)))
        recalls[queries], asked[queries] = neighbour_recall(x, y, queries, k), 1
        return ratio(recalls, asked)

    def recall(weights: Array) -> float:
        return statistic()(weights)

    return recall
