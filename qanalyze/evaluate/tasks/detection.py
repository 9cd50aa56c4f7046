"""Detection: boxes, each with a score and a class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.data.box_classes import ModelClasses, numbered
from qanalyze.data.image_labels import image_size
from qanalyze.errors import DataError, listing
from qanalyze.evaluate.tasks.columns import Columns, owners, table
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.head_signs import find_head
from qanalyze.evaluate.tasks.heads import Head
from qanalyze.evaluate.tasks.metric import FEW_RESAMPLES, SIDES, TaskMetric, share_metric
from qanalyze.evaluate.tasks.samples import Outputs, SampleBatch
from qanalyze.evaluate.tasks.task import Limits, Sign, Task
from qanalyze.metrics import boxes as metrics
from qanalyze.metrics.boxes import CLASS, SCORE, AveragePrecision
from qanalyze.metrics.figures import Array
from qanalyze.results.metrics import TaskName
from qanalyze.results.verdict import VerdictMetric

_COUNTS = ("kept", "lost", "new")


@dataclass(frozen=True, kw_only=True, eq=False)
class Detection(Task):
    """Graded by the F1 of the boxes, matched by class and overlap to those of the float model."""

    name: ClassVar[TaskName] = "detection"
    limits = Limits("box_f1", good=0.92, broken=0.6, ideal=1.0)
    nothing_to_judge = f"the float model finds no box that scores {metrics.CONFIDENT} on this data"

    head: Head
    judged: Sequence[str]
    """The outputs that hold the boxes, or that are computed from the tensors that hold them."""
    image_size: tuple[int, int] | None
    examples: Array
    """The float model's boxes on the surveyed samples."""

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        head = find_head(evidence, is_certain=False)
        is_judged = head is not None and output.name in _judged(head, evidence)
        return Sign(head.basis, head.presumed) if head and is_judged else None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        head = find_head(evidence, is_certain=False) or find_head(evidence, is_certain=True)
        if head is None:
            shapes = listing(f"{o.name} {list(o.shape)}" for o in evidence.outputs)
            raise DataError(
                f"the task is detection, but no known head has the outputs {shapes}. Give a "
                "function that turns them into boxes with --decode FILE.py:FUNCTION."
            )
        judged = _judged(head, evidence) or [output.name]
        return cls(
            output=judged[0],
            head=head,
            judged=judged,
            image_size=evidence.image_size,
            examples=head.examples(evidence),
        )

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        if labels.boxes is None:
            raise DataError(
                f"the task is detection, but {labels.origin} holds no boxes. Give --labels a "
                "folder of YOLO files, or a COCO JSON file."
            )
        if self.head.in_pixels and self.image_size is None:
            raise DataError(
                f"{self.output!r} gives boxes in pixels, but no input is an image whose size they "
                "could be scaled by. Give boxes as shares of the image with --decode."
            )
        head = self.head.with_classes(len(classes)) if classes else self.head
        seen = self.examples[:, CLASS], self.examples[:, SCORE] >= metrics.CONFIDENT
        model = ModelClasses(head.classes, classes, head.has_first_background, *seen)
        truth, notes = numbered(labels.boxes, model)
        task = self.labelled(replace(labels, notes=(*labels.notes, *notes)), truth)
        return replace(task, head=head)

    @property
    def outputs(self) -> Sequence[str]:
        return self.judged

    @property
    def tensors(self) -> Sequence[str]:
        return self.head.tensors

    def unjudged_columns(self, batch: SampleBatch, tensor: str) -> tuple[int, int] | None:
        return self.head.extra_columns if tensor in self.head.tensors else None

    def observe(self, batch: SampleBatch, *, detailed: bool) -> Columns:
        truth = self.truth_for(batch)
        pairs = self.box_pairs(batch, metrics.LEAST_COMPARED if truth is None else 0)
        counts = np.array([metrics.kept_lost_new(x, y, self.cutoff) for x, y in pairs])
        # The boxes cannot be split by image, so the whole batch is counted under its first sample.
        if len(counts) != len(batch.positions):
            if truth is not None:
                raise DataError(
                    f"{self.output!r} does not say which image of a batch each box is in, so the "
                    "boxes cannot be matched to their labels. Leave out --batch-size."
                )
            counts = np.pad([counts.sum(0)], ((0, len(batch.positions) - 1), (0, 0)))
        found = dict(zip(_COUNTS, counts.T, strict=True))
        found["flips"] = found["lost"] + found["new"]
        if detailed:
            found["distance"] = found["flips"]
        if truth is not None:
            samples = batch.positions
            single = (table(s, t[t[:, 5] == 0, 4:5]) for s, t in zip(samples, truth, strict=True))
            found["true_boxes"] = np.concatenate(list(single))
            for side, boxes in zip(SIDES, zip(*pairs, strict=True), strict=True):
                images = zip(samples, boxes, truth, strict=True)
                matches = [table(s, self._matches(batch, made, true)) for s, made, true in images]
                found[f"{side}_matches"] = np.concatenate(matches)
        return found

    @property
    def cutoff(self) -> float:
        """The score threshold of a model that does its own post-processing, and otherwise 0.

        The lowest score that was seen estimates that threshold.
        """
        is_cut = self.head.classes is None and len(self.examples)
        return float(self.examples[:, SCORE].min()) if is_cut else 0

    def box_pairs(
        self, batch: SampleBatch, least: float = metrics.LEAST_COMPARED
    ) -> list[tuple[Array, Array]]:
        """For each image: the boxes over a score in the float model, and those in the other."""
        sides = (self._boxes(batch, side, least) for side in (batch.expected, batch.found))
        return list(zip(*sides, strict=True))

    def as_shares(self, batch: SampleBatch, boxes: Array) -> Array:
        """The boxes with their corners as shares of the input's size."""
        if not self.head.in_pixels:
            return boxes
        height, width = image_size(batch.frame.batch.feed) or self.image_size or (1, 1)
        return np.asarray(boxes / [width, height, width, height, 1, 1])

    def _boxes(self, batch: SampleBatch, outputs: Outputs, least: float) -> list[Array]:
        """The boxes of each image, or one list for the whole batch if they cannot be split."""
        images = batch.frame.batch.size
        with np.errstate(all="ignore"):
            if images == 1:
                return [self.head.boxes(outputs, least)]
            if (found := self.head.boxes_by_image(outputs, least, images)) is not None:
                return found
            if not batch.is_divided:
                return [self.head.boxes(outputs, least)]
            values = {name: batch.split(outputs[name]) for name in self.tensors}
            each = ({name: x[at : at + 1] for name, x in values.items()} for at in range(images))
            return [self.head.boxes(sample, least) for sample in each]

    def _matches(self, batch: SampleBatch, found: Array, truth: Array) -> Array:
        """Match one image's boxes to `truth`: rows of `BoxLabels`, with corners from 0 to 1."""
        found = self.as_shares(batch, found)
        return metrics.match_truth(found, truth[:, [0, 1, 2, 3, 5, 4]], truth[:, 5] == 1)

    @classmethod
    def metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        samples = len(columns["sample"])
        if len(columns.get("true_boxes", ())):
            for name, thresholds in (("map", slice(None)), ("map50", slice(1))):
                before, after = (_average_precision(columns, side, thresholds) for side in SIDES)
                yield TaskMetric(name, samples, before, after, resamples=FEW_RESAMPLES)
        matched = 2 * columns["kept"]
        yield share_metric("box_f1", matched, matched + columns["flips"])

    @classmethod
    def further_figures(cls, tensor: str, columns: Columns) -> Iterator[VerdictMetric]:
        for name in _COUNTS:
            yield VerdictMetric(name=f"boxes_{name}", tensor=tensor, value=int(columns[name].sum()))


def _judged(head: Head, evidence: Evidence) -> list[str]:
    names = [output.name for output in evidence.outputs]
    return [name for name in names if name in head.tensors or name in evidence.selected]


def _average_precision(columns: Columns, side: str, thresholds: slice) -> AveragePrecision:
    tables = []
    for name, width in ((f"{side}_matches", 3 + len(metrics.IOU_THRESHOLDS)), ("true_boxes", 2)):
        rows = columns[name].reshape(-1, width)
        tables.append(np.column_stack([owners(columns, name), rows[:, 1:]]))
    return AveragePrecision(tables[0], tables[1], thresholds)
