"""Both models' answers to a sample, in the task's own form: boxes, masks, texts or classes.

Each form is a subclass of `Answers`. Counting what changed is cheap, and is done for every sample.
The pictures and the texts are made only for the few samples that are kept.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qanalyze.evaluate.exhibits import pictures
from qanalyze.evaluate.exhibits.inputs import MOST_TOKENS, MOST_VALUES, ShownInputs, spelt
from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.evaluate.tasks.detection import Detection
from qanalyze.evaluate.tasks.language import Language
from qanalyze.evaluate.tasks.multilabel import MultiLabel
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.segmentation import Segmentation
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.tasks.transcription import Transcription
from qanalyze.metrics.boxes import CLASS, CONFIDENT, SCORE, by_score, lost_and_new
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import log_probabilities, two_classes
from qanalyze.metrics.transcripts import collapsed, edit_distance
from qanalyze.results.samples import Exhibit, ShownBox, WorstSample

_TOP_CLASSES, _MOST_LABELS, _MOST_BOXES = 3, 12, 100


@dataclass(frozen=True, eq=False)
class Answers(ABC):
    """What the float model and the other one make of one sample."""

    task: Task
    expected: Array
    found: Array

    @property
    def changes(self) -> int | None:
        """How many of the answers differ. None if the task has no answers to count."""
        return int(np.count_nonzero(self.expected != self.found))

    def added_to(self, sample: WorstSample) -> WorstSample:
        """The sample with these answers."""
        return replace(
            sample,
            reference=self.exhibit(self.expected),
            quantized=self.exhibit(self.found),
            difference=self.difference(),
        )

    @abstractmethod
    def exhibit(self, side: Array) -> Exhibit:
        """One model's answer, given `expected` or `found`."""

    @abstractmethod
    def difference(self) -> Exhibit:
        """What changed, in a sentence."""

    def class_name(self, label: float, unnamed: str = "class {}") -> str:
        """The name that `--classes` or the model's configuration gives a class."""
        names = self.task.classes or ()
        return names[int(label)] if 0 <= label < len(names) else unnamed.format(f"{label:.0f}")

    def _count(self, total: int, what: str) -> Exhibit:
        return Exhibit(text=f"{what} that change: {self.changes:,} of {total:,}.")


class Values(Answers):
    """Numbers that are no answers, such as an embedding. An image is shown as one."""

    @property
    def changes(self) -> None:
        return None

    def exhibit(self, side: Array) -> Exhibit:
        if png := pictures.picture(side, self.expected):
            return Exhibit(png=png)
        places = np.sort(np.argsort(-self._errors.ravel(), kind="stable")[:MOST_VALUES])
        values = zip(places, side.ravel()[places].tolist(), strict=True)
        return Exhibit(text=", ".join(f"[{place}] {spelt(value)}" for place, value in values))

    def difference(self) -> Exhibit:
        text = f"The largest error is {self._errors.max(initial=0):.3g}."
        if png := pictures.picture(self._errors, np.maximum(self._errors, 0)):
            return Exhibit(text=f"{text} Brighter is worse.", png=png)
        if self.expected.size > MOST_VALUES:
            text += f" These {MOST_VALUES} of the {self.expected.size:,} values differ most."
        return Exhibit(text=text)

    @property
    def _errors(self) -> Array:
        with np.errstate(invalid="ignore"):
            errors = np.abs(self.expected.astype(np.float64) - self.found)
        return np.where(self.expected == self.found, 0, np.nan_to_num(errors, nan=np.inf))


class TopClasses(Answers):
    """The probability of each class, for a sample that has one answer."""

    @property
    def changes(self) -> int:
        return int(self.expected.argmax() != self.found.argmax())

    def exhibit(self, side: Array) -> Exhibit:
        best = np.argsort(-side, kind="stable")[:_TOP_CLASSES]
        return Exhibit(text="\n".join(f"{self.class_name(at)} ({side[at]:.0%})" for at in best))

    def difference(self) -> Exhibit:
        return Exhibit(text=f"The answer {'changes' if self.changes else 'stays'}.")


class ClassSequence(Answers):
    """A class for each position, such as a tag for each token."""

    def exhibit(self, side: Array) -> Exhibit:
        start = max(int(np.argmax(self.expected != self.found)) - MOST_TOKENS // 2, 0)
        names = [self.class_name(label, "{}") for label in side[start : start + MOST_TOKENS]]
        before, after = "… " if start else "", " …" if len(side) > start + MOST_TOKENS else ""
        return Exhibit(text=before + " ".join(names) + after, is_prose=True)

    def difference(self) -> Exhibit:
        return self._count(len(self.expected), "Answers")


class GivenLabels(Answers):
    """For each label, whether it applies."""

    def exhibit(self, side: Array) -> Exhibit:
        labels = np.flatnonzero(side)
        changed_first = labels[np.argsort((self.expected == self.found)[labels], kind="stable")]
        names = [self.class_name(label) for label in np.sort(changed_first[:_MOST_LABELS])]
        more = ", …" if len(labels) > _MOST_LABELS else ""
        return Exhibit(text=", ".join(names) + more or "no label", is_prose=True)

    def difference(self) -> Exhibit:
        lost, new = np.sum(self.expected & ~self.found), np.sum(self.found & ~self.expected)
        return Exhibit(text=f"Lost labels: {lost} of {self.expected.sum()}. New labels: {new}.")


class Masks(Answers):
    """The class of each pixel."""

    def exhibit(self, side: Array) -> Exhibit:
        return Exhibit(png=pictures.mask(side))

    def difference(self) -> Exhibit:
        counted = self._count(self.expected.size, "Pixels (white)")
        return replace(counted, png=pictures.change_map(self.expected != self.found))


@dataclass(frozen=True, eq=False)
class Boxes(Answers):
    """A detector's boxes, as shares of the input's size."""

    lost: Array
    new: Array

    @property
    def changes(self) -> int:
        return len(self.lost) + len(self.new)

    def exhibit(self, side: Array) -> Exhibit:
        unpaired = (self.lost if side is self.expected else self.new).tolist()
        boxes = [
            ShownBox(
                corners=[round(corner, 4) for corner in box[:4]],
                label=self.class_name(box[CLASS]),
                score=round(box[SCORE], 3),
                changed=box in unpaired,
            )
            for box in by_score(side[side[:, SCORE] >= CONFIDENT]).tolist()
        ]
        text = f"It finds {len(boxes)} {'box' if len(boxes) == 1 else 'boxes'}."
        if len(boxes) > _MOST_BOXES:
            text += f" {_MOST_BOXES} are drawn."
        return Exhibit(text=text, boxes=sorted(boxes, key=lambda b: not b.changed)[:_MOST_BOXES])

    def difference(self) -> Exhibit:
        return Exhibit(text=f"Lost boxes: {len(self.lost)}. New boxes: {len(self.new)}.")


@dataclass(frozen=True, eq=False)
class Transcripts(Answers):
    """The characters that greedy decoding gives."""

    inputs: ShownInputs

    @property
    def changes(self) -> int:
        return edit_distance(self.expected, self.found)

    def exhibit(self, side: Array) -> Exhibit:
        if self.task.classes:
            text = "".join(self.class_name(label, "<{}>") for label in side)
        else:
            text = self.inputs.words(side.tolist())
        return Exhibit(text=text, is_prose=True)

    def difference(self) -> Exhibit:
        return self._count(len(self.expected), "Characters")


@dataclass(frozen=True, eq=False)
class NextTokens(Answers):
    """A language model's likeliest token after each position of a text.

    The text is shown up to the last place at which the models differ, and then each model's next
    token. `continued` in `texts.py` later lets each of them write on from there.
    """

    inputs: ShownInputs
    tokens: Array

    def added_to(self, sample: WorstSample) -> WorstSample:
        prompt = tuple(self.tokens[: self._parting + 1].tolist())
        return replace(super().added_to(sample), input=self.inputs.prompt(prompt), _prompt=prompt)

    def exhibit(self, side: Array) -> Exhibit:
        return Exhibit(text=self.inputs.words([int(side[self._parting])]), is_prose=True)

    def difference(self) -> Exhibit:
        text = self._count(len(self.expected), "Next tokens").text
        where = " The input is cut before the last of them." if self.changes else ""
        return Exhibit(text=text + where)

    @property
    def _parting(self) -> int:
        """The last position whose next token differs, which gives the longest prompt."""
        differing = np.flatnonzero(self.expected != self.found)
        return int(differing[-1]) if len(differing) else len(self.expected) - 1


def answers_of(task: Task, batch: SampleBatch, inputs: ShownInputs) -> Sequence[Answers]:
    """Those of each sample of a batch. There are none if the two models' cannot be compared."""
    if isinstance(task, Detection):
        return list(_boxes(task, batch))
    if batch.mismatch(task.output):
        return []
    if isinstance(task, Classification):
        return list(_classes(task, batch, inputs))
    x, y, counted = batch.pair(task.output)
    if isinstance(task, MultiLabel):
        given = (((side > task.threshold) & counted).reshape(len(x), -1) for side in (x, y))
        return [GivenLabels(task, *pair) for pair in zip(*given, strict=True)]
    values = (side if counted.all() else np.where(counted, side, 0) for side in (x, y))
    return [Values(task, *pair) for pair in zip(*values, strict=True)]


def _boxes(task: Detection, batch: SampleBatch) -> Iterator[Answers]:
    for pair in task.box_pairs(batch):
        sets = *pair, *lost_and_new(*pair, task.cutoff)
        yield Boxes(task, *(task.as_shares(batch, boxes) for boxes in sets))


def _classes(task: Classification, batch: SampleBatch, inputs: ShownInputs) -> Iterator[Answers]:
    x, y, counted = task.by_class(batch)
    real = np.asarray(counted.any(-1))
    _, answers = task.scores_and_answers(x, y, counted)
    if isinstance(task, Segmentation):
        yield from (Masks(task, *pair) for pair in zip(*task.as_maps(batch, answers), strict=True))
        return
    for row, kept in enumerate(real):
        expected, found = (side[row][kept] for side in answers)
        tokens = inputs.tokens(batch.frame, row) if isinstance(task, Language) else None
        if isinstance(task, Transcription):
            expected, found = collapsed(expected, task.blank), collapsed(found, task.blank)
            yield Transcripts(task, expected, found, inputs)
        elif tokens is not None and len(tokens) == len(expected) > 0:
            yield NextTokens(task, expected, found, inputs, tokens)
        elif len(expected) == 1 and not task.decided:
            yield TopClasses(task, *(_probabilities(task, side[row][kept]) for side in (x, y)))
        else:
            yield ClassSequence(task, expected, found)


def _probabilities(task: Classification, scores: Array) -> Array:
    scores = two_classes(scores, task.probabilities) if task.width == 1 else scores
    return np.asarray(np.exp(log_probabilities(scores[0], task.probabilities)))
