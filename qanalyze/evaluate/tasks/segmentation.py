"""Segmentation: a class for each pixel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qanalyze.data import Labels
from qanalyze.data.mask_labels import MaskFiles
from qanalyze.errors import DataError
from qanalyze.evaluate.tasks.classification import (
    Classification,
    class_axis,
    confusion,
    scores_sign,
)
from qanalyze.evaluate.tasks.columns import Columns, owners
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.lost import ANSWERS, lost_class, positives
from qanalyze.evaluate.tasks.metric import FEW_RESAMPLES, SIDES, TaskMetric, pooled_share
from qanalyze.evaluate.tasks.samples import SampleBatch
from qanalyze.evaluate.tasks.task import LEAST_RARE_F1, Limits, Sign
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import Estimator
from qanalyze.results.metrics import TaskName

_MASK_NAMES = "logit|mask|seg"
_LEAST_PRESENT = 0.001
"""A class with under this share of the foreground's pixels is taken for strays, and left out."""
_CLEAR = 0.2
"""A probability within this of 0 or 1 is a clear answer. Most pixels of a mask are clear."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Segmentation(Classification):
    """Graded by the IoU with the float model's masks, averaged over the classes present."""

    name: ClassVar[TaskName] = "segmentation"
    limits = Limits("iou", good=0.9, broken=0.6, ideal=1.0)
    estimates_flips = False
    nothing_to_judge = "the float model's masks hold only one class on this data"

    overlapping: int | None = None
    """The axis of the channels, counted from the end, if each is a separate mask after a
    Sigmoid."""
    masks: MaskFiles | None = None

    @classmethod
    def recognise(cls, output: SeenTensor, evidence: Evidence) -> Sign | None:
        if not _has_pixels(output, evidence) or output.is_rounded or output.step == "TopK":
            return None
        if not output.is_float:
            is_mask = output.step == "ArgMax" or evidence.image_size is not None
            return Sign("its class for each pixel") if is_mask else None
        if _has_channels(output) and (sign := scores_sign(output)):
            return sign
        if output.is_unit_range:
            clear = np.mean((output.values < _CLEAR) | (output.values > 1 - _CLEAR))
            is_colour = _has_channels(output) and output.shape[_channel_axis(output, evidence)] == 3
            # In a dark image or a depth map, few of the values over 0.5 are near 1. In a mask, many
            # are.
            is_sharp = np.sum(output.values > 1 - _CLEAR) > np.sum(output.values > 0.5) / 3
            is_mask = output.step == "Sigmoid" and not is_colour and bool(clear > 0.5 and is_sharp)
            has_both = 0 < np.mean(output.values > 0.5) < 1
            if has_both and (is_mask or output.is_named(_MASK_NAMES)):
                return Sign("its map of probabilities", presumed=True)
        elif output.is_named(_MASK_NAMES):
            return Sign(f"the name {output.name!r}", presumed=True)
        return None

    @classmethod
    def of(cls, output: SeenTensor, evidence: Evidence) -> Self:
        if sum(size > 1 for size in output.shape[1:]) < 2:
            raise cls.unfit(output, "a class, or the classes' scores, for each pixel")
        task = super().of(output, evidence)
        if task.decided or (_has_channels(output) and task.probabilities):
            return task
        if not _has_channels(output):
            return replace(task, axis=None, width=1, probabilities=output.is_unit_range)
        axis = _channel_axis(output, evidence)
        if output.is_unit_range:
            return replace(task, axis=None, width=1, probabilities=True, overlapping=axis)
        return replace(task, axis=axis, width=output.shape[axis])

    def with_labels(self, labels: Labels, classes: Sequence[str] | None) -> Self:
        if labels.masks is None:
            return replace(super().with_labels(labels, classes), top_k=None)
        if self.overlapping:
            raise DataError(
                f"each channel of {self.output!r} is a mask of its own, but {labels.origin} holds "
                "one mask for each image. Give the labels as an array with the output's shape."
            )
        task = self.labelled(labels, labels.values)
        return replace(task, masks=labels.masks, classes=tuple(classes) if classes else None)

    def answers_for(self, batch: SampleBatch) -> Array | None:
        truth = self.truth_for(batch)
        if self.masks is None or truth is None:
            return truth
        height, width = self._map_size(batch)
        classes = None if self.decided else max(self.width, 2)
        masks = [self.masks.read(sample, height, width, classes) for sample in batch.positions]
        return np.stack(masks).reshape(len(masks), -1)

    def observe_answers(self, batch: SampleBatch, answers: Sequence[Array], real: Array) -> Columns:
        x, y = (self._numbered(batch, side).reshape(real.shape) for side in answers)
        return {ANSWERS: confusion(x, y, real, batch.positions)}

    def as_maps(self, batch: SampleBatch, answers: Sequence[Array]) -> list[Array]:
        """Each model's answers as [samples, height, width]. A volume's slices lie end to end."""
        maps = [self._numbered(batch, side) for side in answers]
        if self.overlapping:  # where masks overlap, the last one shows
            maps = [side.max(self.overlapping) for side in maps]
        return [side.reshape(len(side), -1, self._map_size(batch)[1]) for side in maps]

    def _numbered(self, batch: SampleBatch, answers: Array) -> Array:
        """If each channel is a mask, its foreground is a class, and they share the background."""
        if not self.overlapping:
            return answers
        shape = batch.split(batch.expected[self.output]).shape
        channels = np.indices(shape[1:], sparse=True)[self.overlapping] + 1
        return np.asarray(np.maximum(answers.reshape(shape), 0) * channels)

    def _map_size(self, batch: SampleBatch) -> list[int]:
        """The height and the width of the masks."""
        shape = list(batch.split(batch.expected[self.output]).shape)
        if (axis := self.overlapping or self.axis) is not None:
            del shape[axis]
        return [1, 1, *(size for size in shape[1:] if size > 1)][-2:]

    @classmethod
    def labelled_metrics(cls, columns: Columns) -> Iterator[TaskMetric]:
        if len(columns.get("reference_confusion", ())):
            before, after = (_mean_iou(columns, f"{side}_confusion", 0) for side in SIDES)
            yield TaskMetric("miou", len(columns["sample"]), before, after, resamples=FEW_RESAMPLES)
        yield from super().labelled_metrics(columns)

    @classmethod
    def metrics_between(cls, columns: Columns) -> Iterator[TaskMetric]:
        kept, lost, new = positives(columns)
        if kept + lost + new:
            statistic = _mean_iou(columns, ANSWERS, _LEAST_PRESENT * (kept + lost))
            yield pooled_share("iou", len(columns["sample"]), statistic, 2 * (kept + lost + new))
        yield from super().metrics_between(columns)

    @classmethod
    def objection(cls, output: str, columns: Columns) -> str | None:
        kept, lost, new = positives(columns)
        if lost + new and 2 * kept / (2 * kept + lost + new) < LEAST_RARE_F1:
            iou = kept / (kept + lost + new)
            return f"the foreground of {output!r} keeps an IoU of only {iou:.2f}"
        label = lost_class(columns, _LEAST_PRESENT * (kept + lost))
        return None if label is None else f"{output!r} has all but lost its class {label}"


def _has_pixels(output: SeenTensor, evidence: Evidence) -> bool:
    """Whether a sample has two axes of pixels, beside any of classes."""
    sizes = tuple(size for size in output.shape[1:] if size > 1)
    is_map = len(output.shape) > 3 or not output.is_float or sizes == evidence.image_size
    return len(sizes) > 2 or (len(sizes) == 2 and is_map)


def _channel_axis(output: SeenTensor, evidence: Evidence) -> int:
    """The axis of the classes: the first or the last, whichever leaves the image's proportions."""
    if len(output.shape) == 4 and output.step not in ("Softmax", "LogSoftmax"):
        height, width = evidence.image_size or (1, 1)
        maps = {-3: output.shape[2:], -1: output.shape[1:3]}
        axes = [axis for axis, (rows, columns) in maps.items() if rows * width == columns * height]
        if len(axes) == 1:
            return axes[0]
    return class_axis(output)


def _has_channels(output: SeenTensor) -> bool:
    return sum(size > 1 for size in output.shape[1:]) > 2


def _mean_iou(columns: Columns, name: str, least_pixels: float) -> Estimator:
    """Make an estimator of the mean IoU from the confusion table `name`.

    It averages over the classes whose union has more than `least_pixels` pixels.
    """
    truth, predicted, counts = columns[name][:, 1:].T.astype(np.int64)
    owner, made = owners(columns, name), predicted >= 0
    size = int(max(truth.max(), predicted.max())) + 1

    def overlap(pixels: Array) -> tuple[Array, Array]:
        common = np.bincount(truth, pixels * (truth == predicted), size)
        either = np.bincount(truth, pixels, size) + np.bincount(predicted[made], pixels[made], size)
        return common, either - common

    present = overlap(counts)[1] > least_pixels

    def statistic(weights: Array) -> float:
        common, union = overlap(weights[owner] * counts)
        used = present & (union > 0)
        return float(np.mean(common[used] / union[used])) if used.any() else math.nan

    return statistic
