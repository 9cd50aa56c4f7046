"""Ranking: a score for each result, of which only the order matters, as in a reranker."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.evaluate.tasks.columns import Columns, owners, table
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.metric import FEW_RESAMPLES, TaskMetric, pooled_share
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Limits, Sign, Task, has_nonfinite
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import Estimator, variance_over_pairs
from qanalyze.results.metrics import TaskName

# The columns of the table "results", after that of the sample.
_QUERY = 1
_BEFORE = 2  # the float model's score
_AFTER = 3  # the quantized model's score
_RELEVANCE = 4  # the label, if there are labels
_MOST_PAIRS = 50_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Ranking(Task):
    """Graded by the pairs of results that keep their order.

    Those are the pairs within a query. If most queries have only one result, they are the nearer
    half of all pairs, as scores that lie far apart would never be compared in use.
    """

    name: ClassVar[TaskName] = "ranking"
    limits = Limits("pair_order", good=0.97, broken=0.8, ideal=1.0)
    nothing_to_judge = "the float model gives no two different scores on this data"

    tokens: str | None = None
    segments: str | None = None
    """This input and `tokens` show which query each pair of texts belongs to."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        is_one_score = output.is_float and math.prod(output.shape[1:]) == 1
        if is_one_score and evidence.segments is not None:
            return Sign("its one score for each pair of texts")
        return None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if not output.is_float or sum(size > 1 for size in output.shape[1:]) > 1:
            raise cls.unfit(output, "one score for each sample, or a list of them")
        return cls(output=output.name, tokens=evidence.tokens, segments=evidence.segments)

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        return self.labelled(labels, labels.as_targets(math.prod(labels.values.shape[1:])))

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        x, y, counted = (side.reshape(len(side), -1) for side in batch.pair(self.output))
        values = [np.broadcast_to(self._queries(batch, x.shape[1])[:, None], x.shape), x, y]
        if (truth := self.truth_for(batch)) is not None:
            self.check_count(truth, x.shape[1], "scores")
            values.append(truth)
        rows = np.column_stack([side[counted] for side in values])
        found = {"results": table(batch.positions[np.nonzero(counted)[0]], rows)}
        if detailed:  # the scores are numbers too, for --metric rmse and the like
            found |= Regression(output=self.output, truth=self.truth).observe(batch, detailed=True)
        return found | {"nonfinite": has_nonfinite(x, y, counted)}

    def _queries(self, batch: SampleBatch, width: int) -> Array:
        """An id for each sample's query, which is equal for samples that have the same query."""
        if width > 1 or self.tokens is None or self.segments is None:
            return batch.positions
        tokens, segments = (batch.frame.batch.feed[name] for name in (self.tokens, self.segments))
        firsts = (row[: np.argmax(kinds > 0)] for row, kinds in zip(tokens, segments, strict=True))
        return np.array([zlib.crc32(query.tobytes()) for query in firsts])

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        results, samples = columns["results"], len(columns["sample"])
        owner = owners(columns, "results")
        if len(results) and results.shape[1] > _RELEVANCE:
            pairs = _pairs(results, _RELEVANCE, only_near=False)
            before, after = (
                _mean(_same_order(results, pairs, _RELEVANCE, at), owner[pairs])
                for at in (_BEFORE, _AFTER)
            )
            yield TaskMetric("concordance", samples, before, after, resamples=FEW_RESAMPLES)
        if len(results):
            pairs = _pairs(results, _BEFORE, only_near=True)
            kept = _same_order(results, pairs, _BEFORE, _AFTER)
            variance = variance_over_pairs(kept, owner[pairs]) if len(kept) else None
            yield pooled_share(
                "pair_order", samples, _mean(kept, owner[pairs]), len(kept), variance
            )
        if "deviation" in columns:
            yield from Regression.metrics(columns)


def _pairs(results: Array, order: int, *, only_near: bool) -> Array:
    """Choose pairs of rows that differ in the column `order`, as indices of shape [2, pairs]."""
    _, queries, sizes = np.unique(results[:, _QUERY], return_inverse=True, return_counts=True)
    by_query = np.mean(sizes[queries] > 1) >= 0.5
    if not by_query:
        queries, sizes = np.zeros_like(queries), np.array([len(queries)])
    rows, found = np.argsort(queries, kind="stable"), []
    share = min(1.0, _MOST_PAIRS / max((sizes * (sizes - 1) / 2).sum(), 1))
    generator = np.random.default_rng(0)
    for members in np.split(rows, np.cumsum(sizes)[:-1]):
        count = len(members)
        if share == 1:
            found.append(members[np.array(np.triu_indices(count, 1))])
        else:
            found.append(generator.choice(members, (2, math.ceil(share * count * (count - 1) / 2))))
    pairs = np.concatenate(found, 1)
    gaps = np.abs(np.subtract(*results[pairs, order]))
    pairs, gaps = pairs[:, gaps > 0], gaps[gaps > 0]
    return pairs[:, gaps <= np.median(gaps)] if only_near and not by_query and gaps.size else pairs


def _same_order(results: Array, pairs: Array, order: int, scores: int) -> Array:
    """For each pair, 1 if the column `scores` puts it in the order of the column `order`."""
    with np.errstate(invalid="ignore"):
        wanted, given = (np.sign(np.subtract(*results[pairs, at])) for at in (order, scores))
    return np.asarray((wanted == given) + 0.5 * (given == 0))  # a tie counts as half


def _mean(kept: Array, samples: Array) -> Estimator:
    """Make an estimator of the share of pairs kept.

    `samples` [2, pairs] has each pair's samples.
    """

    def statistic(weights: Array) -> float:
        first, second = weights[samples]
        counts = np.where(samples[0] == samples[1], first, first * second)
        return float(counts @ kept / counts.sum()) if counts.any() else math.nan

    return statistic
