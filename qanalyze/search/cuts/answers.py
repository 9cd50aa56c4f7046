"""Counting the top-1 answers that a cut keeps, with the classification task."""

from collections import Counter
from dataclasses import replace

from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.evaluate.tasks.samples import SampleBatch


class TopAnswers(Classification):
    """A classification that skips divergences and margins, which `split` does not report."""

    limits = replace(Classification.limits, metric="top1")
    estimates_flips = False

    def count(self, batch: SampleBatch) -> Counter[str]:
        """The sums of one batch's columns. Answers of another shape are all misses."""
        if batch.mismatch(self.output):
            size = batch.expected[self.output].size // self.width
            return Counter(positions=size, flips=size, labelled=0 if self.truth is None else size)
        columns = self.observe(batch, detailed=False)
        return Counter({key: int(column.sum()) for key, column in columns.items()})


def find_answers(batch: SampleBatch, outputs: list[str]) -> TopAnswers | None:
    """Find the output with the answers: the first float one, or else the first integer one."""
    for name in [name for name in outputs if batch.expected[name].dtype.kind == "f"][:1]:
        shape, axis = batch.split(batch.expected[name]).shape, batch.channel_axis(name) or -1
        if shape[axis] > 1 and 0 not in shape:
            return TopAnswers(output=name, axis=axis, width=shape[axis])
    for name in (name for name in outputs if batch.expected[name].dtype.kind in "iub"):
        return TopAnswers(output=name, axis=None, width=1, decided=True)
    return None


def accuracy_of(counts: Counter[str]) -> float | None:
    """The share of the labelled answers that are right."""
    return counts["candidate_top1"] / counts["labelled"] if counts["labelled"] else None
