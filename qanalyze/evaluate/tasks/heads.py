"""The heads of detectors: how the boxes of each kind are read.

Boxes are read as rows of x1, y1, x2, y2, score and class, in the units of the model. Classes are
counted without a background class.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qanalyze.errors import DataError, OptionError
from qanalyze.evaluate.tasks.evidence import Decoder, Evidence, SeenTensor
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.metrics.boxes import CLASS, CONFIDENT, SCORE, suppressed
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import log_probabilities

_LEAST_SCORE = 0.001
"""Anchors that score less than this are dropped, as is usual for mAP."""
IN_PIXELS = 2.5
"""Coordinates that are relative to the image's size stay under this. Larger ones are pixels."""
_ROUNDING = 1e-5
"""onnxruntime's Sigmoid can pass 0 and 1 by a little."""
_DECODED_ROWS = (
    "It must give a row for each box: x1, y1, x2, y2 as shares of the input's size, then the "
    "score from 0 to 1 and the class."
)


@dataclass(frozen=True, kw_only=True)
class Head(ABC):
    """How one model's boxes are read."""

    tensors: Sequence[str]
    basis: str
    """What the head was recognised from, worded to follow "from" in the verdict."""
    presumed: bool = False
    """Whether this is a guess, as another kind of model could have such outputs too."""
    in_pixels: bool = False
    classes: int | None = None
    """The number of classes. None if each box has a class number instead of a score per class."""
    has_first_background: bool = False
    """Whether the model's class 0 is the background, so that its class numbers are one higher."""
    extra_columns: tuple[int, int] | None = None
    """The axis and the first index of any columns besides boxes and scores, such as key points."""
    has_centres: bool = False
    suppresses: bool = False

    @abstractmethod
    def boxes(self, outputs: Outputs, least: float) -> Array:
        """The boxes of one sample that score over `least`."""

    def boxes_by_image(self, outputs: Outputs, least: float, images: int) -> list[Array] | None:
        """Each image's boxes, if the outputs of a batch are one list and have no batch axis.

        If that list does not say which image a box is in, all its boxes are given as one image's.
        """
        return None

    def examples(self, evidence: Evidence) -> Array:
        """The boxes on the surveyed samples.

        A head that scores every anchor gives only confident ones.
        """
        tensors = [tensor for tensor in seen_tensors(evidence) if tensor.name in self.tensors]
        found = [np.zeros((0, 6))]
        for batches in zip(*(tensor.examples for tensor in tensors), strict=False):
            for values in zip(*batches, strict=False):
                sample = {t.name: x[None] for t, x in zip(tensors, values, strict=True)}
                found.append(self._example(sample))
        return np.concatenate(found)

    def _example(self, sample: Outputs) -> Array:
        return self.boxes(sample, 0 if self.classes is None else CONFIDENT)

    def _detections(self, rows: Array, least: float) -> Array:
        """Turn rows of four raw coordinates, a score and a class into corner boxes over `least`."""
        if self.has_centres:
            centres, sizes = rows[:, :2], rows[:, 2:4]
            rows = np.hstack([centres - sizes / 2, centres + sizes / 2, rows[:, 4:]])
        rows = rows[(rows[:, SCORE] > least) & np.isfinite(rows).all(1)]
        one, other = rows[:, :2], rows[:, 2:4]  # any two opposite corners make a box
        rows = np.hstack([np.minimum(one, other), np.maximum(one, other), rows[:, 4:]])
        return suppressed(rows) if self.suppresses else rows

    def with_classes(self, count: int) -> Self:
        """Return the head for `count` names in `--classes`, or raise if they do not fit."""
        if self.classes not in (None, count):
            raise DataError(
                f"--classes holds {count} names, but the model has {self.classes} classes. Give "
                "one name for each, in the order of the output, and none for the background."
            )
        return self


@dataclass(frozen=True, kw_only=True)
class UsersHead(Head):
    """A head that the user's `--decode` function reads."""

    decode: Decoder

    def boxes(self, outputs: Outputs, least: float) -> Array:
        # The function may work in place, and the arrays are shared with other readers.
        copies = {name: np.array(outputs[name]) for name in self.tensors}
        try:
            given = self.decode(copies)
        except Exception as error:
            shapes = ", ".join(f"{name!r} {list(x.shape)}" for name, x in copies.items())
            raise OptionError(
                f"--decode fails with {error!r}. It is called with a dict of {shapes}."
            ) from error
        try:
            rows = np.asarray(given, np.float64)
        except (TypeError, ValueError):
            rows = np.zeros(())
        if not rows.ndim:
            raise OptionError(f"--decode gave {type(given).__name__}, no array. {_DECODED_ROWS}")
        if rows.size and (rows.ndim != 2 or rows.shape[1] != 6):
            raise OptionError(f"--decode gave the shape {list(rows.shape)}. {_DECODED_ROWS}")
        return self._detections(rows.reshape(-1, 6), least)

    def _example(self, sample: Outputs) -> Array:
        # The survey gives a batch axis to outputs that have none, which the function does not
        # expect. If it fails both ways, the first real batch shows that with the true shapes.
        for outputs in (sample, {name: values[0] for name, values in sample.items()}):
            with suppress(OptionError):
                return self.boxes(outputs, 0)
        return np.zeros((0, 6))

    def checked(self, evidence: Evidence) -> Self:
        """Check the function's scores and classes, and find out whether its boxes are in pixels."""
        rows = self.examples(evidence)
        if len(rows) and not are_scores(rows[:, SCORE]):
            raise OptionError(f"--decode gave the score {rows[:, SCORE].max():g}. {_DECODED_ROWS}")
        for label in rows[rows[:, CLASS] % 1 != 0, CLASS]:
            raise OptionError(f"--decode gave the class {label:g}. {_DECODED_ROWS}")
        return replace(self, in_pixels=are_pixels(rows[:, :4]))


@dataclass(frozen=True, kw_only=True)
class SeparateHead(Head):
    """One output of boxes, and one with the classes' scores for each box, as in SSD and DETR."""

    box_axis: int
    score_axis: int
    squash: str | None
    """What turns the scores into probabilities: "softmax", "sigmoid", or nothing."""
    background: int | None

    def boxes(self, outputs: Outputs, least: float) -> Array:
        boxes = _as_rows(outputs[self.tensors[0]], self.box_axis)
        scores = _probabilities(_as_rows(outputs[self.tensors[1]], self.score_axis), self.squash)
        if self.background is not None:
            scores = np.delete(scores, self.background, 1)
        return self._detections(_best_class(boxes, scores, least), least)


@dataclass(frozen=True, kw_only=True)
class JoinedHead(Head):
    """YOLO's one output: for each anchor a box, perhaps an objectness, and the classes' scores."""

    axis: int
    has_objectness: bool
    end: int
    """The column after the last score."""

    def boxes(self, outputs: Outputs, least: float) -> Array:
        rows = _as_rows(outputs[self.tensors[0]], self.axis)
        scores = rows[:, 4 : self.end]
        if self.has_objectness:
            scores = scores[:, :1] * scores[:, 1:]
        return self._detections(_best_class(rows[:, :4], scores, least), least)

    def with_classes(self, count: int) -> Self:
        """Use the number of classes to tell whether there is an objectness, or extra columns."""
        spare = self.end - 4 - count
        if spare < 0:
            return super().with_classes(count)
        if spare > 1:  # key points that are shares of the image look like scores
            end = 4 + count + self.has_objectness
            return replace(self, classes=count, end=end, extra_columns=(self.axis, end))
        return replace(self, classes=count, has_objectness=spare == 1)


@dataclass(frozen=True, kw_only=True)
class FinishedHead(Head):
    """A row for each detection, as after a NonMaxSuppression or a TopK in the model."""

    widths: Sequence[int]
    """The number of columns in each of `tensors`. Joined side by side, they form the rows."""
    box: int
    score: int
    label: int | None
    image: int | None = None
    """The column that holds the index of the box's image in the batch."""

    def boxes(self, outputs: Outputs, least: float) -> Array:
        return self._from_rows(self._rows(outputs), least)

    def boxes_by_image(self, outputs: Outputs, least: float, images: int) -> list[Array] | None:
        shape = np.shape(outputs[self.tensors[0]])
        if len(shape) > 2 and shape[0] == images:
            return None
        rows = self._rows(outputs)
        if self.image is None:
            return [self._from_rows(rows, least)]
        owners = np.rint(rows[:, self.image])
        return [self._from_rows(rows[owners == image], least) for image in range(images)]

    def _rows(self, outputs: Outputs) -> Array:
        sizes = zip(self.tensors, self.widths, strict=True)
        return np.hstack([np.reshape(outputs[n], (-1, w)) for n, w in sizes]).astype(np.float64)

    def _from_rows(self, rows: Array, least: float) -> Array:
        labels = np.zeros(len(rows)) if self.label is None else np.rint(rows[:, self.label])
        boxes = rows[:, self.box : self.box + 4]
        return self._detections(np.column_stack([boxes, rows[:, self.score], labels]), least)


def seen_tensors(evidence: Evidence) -> list[SeenTensor]:
    """The outputs, and what a NonMaxSuppression reads."""
    inner = evidence.suppression
    return [*evidence.outputs, *([inner.boxes, inner.scores] if inner else [])]


def _as_rows(values: Any, axis: int) -> Array:
    moved = np.moveaxis(np.asarray(values), axis, -1)
    return moved.reshape(-1, moved.shape[-1])


def _probabilities(scores: Array, squash: str | None) -> Array:
    scores = scores.astype(np.float64)
    if squash == "softmax":
        return np.asarray(np.exp(log_probabilities(scores, probabilities=False)))
    return np.asarray((1 + np.tanh(scores / 2)) / 2) if squash == "sigmoid" else scores


def _best_class(boxes: Array, scores: Array, least: float) -> Array:
    best = scores.max(1)
    kept = best >= max(least, _LEAST_SCORE)
    return np.column_stack([boxes[kept].astype(np.float64), best[kept], scores[kept].argmax(1)])


def are_scores(values: Array) -> bool:
    """Whether there are values, and they all lie from 0 to 1."""
    return bool(values.size and values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING)


def are_pixels(boxes: Array) -> bool:
    """Whether coordinates are in pixels, and not shares of the image."""
    return reach(boxes) > IN_PIXELS


def reach(boxes: Array) -> float:
    """The 90th percentile of the coordinates, ignoring rows of padding."""
    real = boxes[(boxes > 0).any(1) & np.isfinite(boxes).all(1)]
    return float(np.quantile(real, 0.9)) if len(real) else 0.0
