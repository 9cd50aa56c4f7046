"""A language model: at each position, a score for every token that may come next."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.metric import SIDES, TaskMetric, both_ratios
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Limits, Sign
from qanalyze.metrics.figures import Array
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.task import Estimator, surprisals
from qanalyze.results.metrics import TaskName
from qanalyze.results.verdict import VerdictMetric


@dataclass(frozen=True, kw_only=True, eq=False)
class Language(Classification):
    """Graded by the KL divergence, as many next tokens are near ties that do no harm."""

    name: ClassVar[TaskName] = "language"
    limits = Limits("kl", good=0.1, broken=1.0, ideal=0.0, decibels_per_decade=10.0)
    counts_answers = measures_variation = estimates_flips = False

    tokens: str | None = None
    """The input that holds the text, if each position predicts the next token of it."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if evidence.language is None or evidence.language.logits != output.name:
            return None
        return Sign("its scores for each next token")

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if not output.is_float or output.shape[-1] < 2:
            raise cls.unfit(output, "a score for each token of a vocabulary")
        is_causal = evidence.language is not None and evidence.language.logits == output.name
        task = super().of(output, evidence)
        return replace(task, tokens=evidence.tokens if is_causal else None)

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        found = super().observe(batch, detailed=detailed)
        frame, logits = batch.frame, batch.expected[self.output]
        tokens = frame.batch.feed[self.tokens] if self.tokens and not self.probabilities else None
        if tokens is not None and logits.shape[:2] == tokens.shape and tokens.max() < self.width:
            last = frame.batch.step.next_token if frame.batch.step else None
            for side, outputs in zip(SIDES, (batch.expected, batch.found), strict=True):
                totals, counts = surprisals(tokens, outputs[self.output], frame.real, last)
                found |= {f"{side}_surprisal": totals, "predicted": counts}
        return found

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        yield from super().metrics(columns)
        if np.any(columns.get("predicted", 0)):
            before, after = map(
                _perplexity, both_ratios(columns, "surprisal", columns["predicted"])
            )
            yield TaskMetric("perplexity", len(columns["sample"]), before, after, False)

    @classmethod
    def further_figures(cls, tensor: str, columns: Columns) -> Iterator[VerdictMetric]:
        """Yield each model's perplexity, with its confidence interval."""
        for side, name in zip(SIDES[::-1], ("perplexity", "perplexity_float"), strict=True):
            if np.any(columns.get("predicted", 0)):
                mean = RunningMean.of(columns[f"{side}_surprisal"], columns["predicted"])
                low, high = map(_exp, ends) if (ends := mean.interval()) else (None, None)
                value = _exp(mean.mean or 0)
                yield VerdictMetric(name=name, tensor=tensor, value=value, low=low, high=high)


def _exp(power: float) -> float:
    return math.inf if power > 700 else math.exp(power)


def _perplexity(mean_surprisal: Estimator) -> Estimator:
    def statistic(weights: Array) -> float:
        return _exp(mean_surprisal(weights))

    return statistic
