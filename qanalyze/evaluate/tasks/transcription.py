"""Transcription with CTC: for each frame of a sound or an image, a score for each character."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qanalyze.evaluate.tasks.classification import Classification, class_axis, scores_sign
from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.metric import TaskMetric, share_metric
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import Limits, Sign
from qanalyze.metrics.figures import Array
from qanalyze.metrics.transcripts import collapsed, edit_distance
from qanalyze.results.metrics import TaskName

_LEAST_BLANKS = 0.2
"""CTC gives its blank, which is the first or the last class, on at least this share of frames."""
_LEAST_ALPHABET = 10
"""Fewer classes are more likely a label for each frame, of which one means silence."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Transcription(Classification):
    """Graded by the character error rate of the greedy decoding, against the float model's."""

    name: ClassVar[TaskName] = "transcription"
    limits = Limits("cer", good=0.02, broken=0.2, ideal=0.0)
    estimates_flips = False
    nothing_to_judge = "the float model's transcripts are all empty"

    blank: int = 0

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if evidence.tokens is not None or not _has_frames(output):
            return None
        is_certain = scores_sign(output) is not None
        has_scores = is_certain or output.is_named("logit|ctc")
        axis = _character_axis(output)
        if (
            has_scores
            and output.shape[axis] >= _LEAST_ALPHABET
            and _blank(output, axis) is not None
        ):
            return Sign("its frames, of which many are blank", presumed=not is_certain)
        return Sign(f"the name {output.name!r}", presumed=True) if output.is_named("ctc") else None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if not _has_frames(output):
            raise cls.unfit(output, "scores for each frame, as [batch, frames, characters]")
        task, axis = super().of(output, evidence), _character_axis(output)
        return replace(task, axis=axis, width=output.shape[axis], blank=_blank(output, axis) or 0)

    def observe_answers(self, batch: SampleBatch, answers: Sequence[Array], real: Array) -> Columns:
        edits, lengths = np.zeros((2, len(real)))
        for sample, frames in enumerate(real):
            expected, found = (collapsed(side[sample][frames], self.blank) for side in answers)
            # A sample with an empty transcript gets a tiny length, so that its insertions count.
            edits[sample] = edit_distance(expected, found)
            lengths[sample] = len(expected) or np.finfo(float).eps
        return {"edits": edits, "characters": lengths}

    @classmethod
    def metrics_between(cls, columns: Columns) -> Iterator[TaskMetric]:
        if columns["characters"].sum() >= 1:
            yield share_metric("cer", columns["edits"], columns["characters"], ideal=0.0)
        yield from super().metrics_between(columns)


def _has_frames(output: SeenTensor) -> bool:
    """Whether a sample is a matrix of scores."""
    return output.is_float and sum(size > 1 for size in output.shape[1:]) == 2


def _character_axis(output: SeenTensor) -> int:
    """The axis of the characters: the usual one, unless raw scores show a blank only on axis −2."""
    axis = class_axis(output)
    if len(output.shape) != 3 or scores_sign(output) or _blank(output, axis) is not None:
        return axis
    return axis if _blank(output, -2) is None else -2


def _blank(output: SeenTensor, axis: int) -> int | None:
    """The CTC blank: the first or the last class, whichever wins more frames.

    None if it is rare.
    """
    scores = output.rows(axis)
    answers = scores.argmax(1)
    shares = {end: np.mean(answers == end) for end in (0, scores.shape[1] - 1)}
    blank = max(shares, key=lambda end: shares[end])
    return blank if shares[blank] >= _LEAST_BLANKS else None
