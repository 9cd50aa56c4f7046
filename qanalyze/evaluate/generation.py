"""The verdict on generated text: how far another model's outputs are from the float model's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qanalyze.evaluate.grading import doubt, samples_needed
from qanalyze.evaluate.tasks.metric import TaskMetric, share_metric
from qanalyze.evaluate.tasks.task import Limits
from qanalyze.metrics.transcripts import edit_distance
from qanalyze.results.verdict import Verdict, VerdictMetric

LIMITS = Limits("wer", good=0.05, broken=0.5, ideal=0.0)
_USUAL_CHANGE = 0.25
"""The share of words that differ in an output that changes at all, as measured on t5-small."""
_OUTPUT = "text"
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
"""Thai, Japanese and Chinese put no spaces between words, so each character counts as one."""


@dataclass(frozen=True)
class TextChanges:
    """For each generated text: the float model's word count, and the other model's word edits."""

    edits: Sequence[int]
    words: Sequence[int]

    @classmethod
    def of(cls, expected: Sequence[str], found: Sequence[str]) -> "TextChanges":
        pairs = [tuple(map(_WORD.findall, pair)) for pair in zip(expected, found, strict=True)]
        edits = [edit_distance(np.array(x, str), np.array(y, str)) for x, y in pairs]
        return cls(edits, [len(x) for x, _ in pairs])

    @property
    def changed(self) -> list[int]:
        """The indices of the texts that differ."""
        return [at for at, edits in enumerate(self.edits) if edits]

    def verdict(self, *, unseen: bool) -> Verdict:
        """Grade the texts by their word error rate. Case and punctuation count."""
        edits, samples = np.array(self.edits, float), len(self.edits)
        known = Verdict(
            task="generation", task_basis="its encoder and decoder", samples=samples, unseen=unseen
        )
        if not sum(self.words):
            return Verdict(samples=samples, reason="the float model writes nothing for this data.")
        # An empty text gets a tiny length, so that its insertions count.
        words = np.maximum(self.words, np.finfo(float).eps)
        errors = share_metric("wer", edits, words, ideal=0.0)
        identical = share_metric("identical", edits == 0, np.ones(samples))
        headline = LIMITS.headline(_OUTPUT, errors.score().candidate, errors.bounds())
        if not self.changed and headline.high is not None:
            # The words of one text change together, so the bound rests on the number of texts.
            fewest_kept = (identical.bounds() or (0, 1))[0]
            headline = replace(headline, high=max(headline.high, _USUAL_CHANGE * (1 - fewest_kept)))
        is_open = headline.grade == "unknown"
        return replace(
            known,
            grade=headline.grade,
            headline=headline,
            metrics=[_with_interval(errors), _with_interval(identical)],
            reason=f"{doubt(headline, samples)}." if is_open else None,
            samples_needed=samples_needed(headline, samples) if is_open else None,
        )


def _with_interval(metric: TaskMetric) -> VerdictMetric:
    score = metric.score(0)
    low, high = (x if x is None else score.reference + x for x in (score.low, score.high))
    return VerdictMetric(name=score.name, tensor=_OUTPUT, value=score.candidate, low=low, high=high)
