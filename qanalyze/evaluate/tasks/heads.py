"""The heads of detectors: telling one from its outputs, and reading its boxes.

Boxes are read as rows of x1, y1, x2, y2, score and class, in the units of the model. Classes are
counted without a background class.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qanalyze.errors import OptionError
from qanalyze.evaluate.tasks.evidence import Decoder, Evidence, SeenTensor
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.metrics.boxes import SCORE, suppressed
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import are_probabilities, log_probabilities

_LEAST_ANCHORS = 8
_MOST_QUERIES = 1000
"""A head of DETR's kind predicts up to this many boxes, and needs no suppression."""
_LEAST_VALID = 0.98
"""The share of a head's boxes that have a positive width and height."""
_IN_PIXELS = 2.5
"""Coordinates that are shares of the image stay under this."""
_ROW_LAYOUTS = {6: ((0, 4, 5), (2, 1, 0)), 7: ((1, 6, 5), (1, 5, 6), (3, 2, 1))}
"""By the width of the rows: where the box starts, and where the score and the class lie."""


@dataclass(frozen=True, kw_only=True)
class Head(ABC):
    """How one model's boxes are read."""

    tensors: Sequence[str]
    basis: str
    """Words that follow "from", for the verdict."""
    in_pixels: bool = False
    classes: int | None = None
    has_first_background: bool = False
    """The model's class 0 is the background, so its own class numbers are one higher."""
    extra_columns: tuple[int, int] | None = None
    """The axis and the first of any columns beside boxes and scores, such as key points."""

    @abstractmethod
    def boxes(self, outputs: Outputs, least: float) -> Array:
        """The boxes of one sample that score at least `least`. Its values have a batch axis."""


@dataclass(frozen=True, kw_only=True)
class UsersHead(Head):
    """Read by the function of `--decode`."""

    decode: Decoder

    def boxes(self, outputs: Outputs, least: float) -> Array:
        # The function may work in place, and the arrays are shared with other readers.
        copies = {name: np.array(outputs[name]) for name in self.tensors}
        try:
            rows = np.asarray(self.decode(copies), np.float64)
        except Exception as error:
            shapes = ", ".join(f"{name!r} {list(x.shape)}" for name, x in copies.items())
            raise OptionError(
                f"--decode fails with {error!r}. It is called with a dict of {shapes}."
            ) from error
        if rows.size and (rows.ndim != 2 or rows.shape[1] != 6):
            raise OptionError(
                f"--decode gave the shape {list(rows.shape)}. It must give a row for each box: "
                "x1, y1, x2, y2 as shares of the input's size, then the score and the class."
            )
        return _confident(rows.reshape(-1, 6), least)


@dataclass(frozen=True, kw_only=True)
class SeparateHead(Head):
    """One output of boxes, and one with the classes' scores for each box, as in SSD and DETR."""

    box_axis: int
    score_axis: int
    has_centres: bool
    squash: str | None
    """What turns the scores into probabilities: "softmax", "sigmoid", or nothing."""
    background: int | None
    suppresses: bool

    def boxes(self, outputs: Outputs, least: float) -> Array:
        boxes = _as_rows(outputs[self.tensors[0]], self.box_axis)
        scores = _probabilities(_as_rows(outputs[self.tensors[1]], self.score_axis), self.squash)
        if self.background is not None:
            scores = np.delete(scores, self.background, 1)
        rows = _best_class(_corners(boxes) if self.has_centres else boxes, scores, least)
        return suppressed(rows) if self.suppresses else rows


@dataclass(frozen=True, kw_only=True)
class JoinedHead(Head):
    """YOLO's one output: for each anchor a box, perhaps an objectness, and the classes' scores."""

    axis: int
    has_centres: bool
    has_objectness: bool
    end: int
    """The column after the last score."""

    def boxes(self, outputs: Outputs, least: float) -> Array:
        rows = np.moveaxis(outputs[self.tensors[0]][0], self.axis, -1)
        scores = rows[:, 4 : self.end]
        if self.has_objectness:
            scores = scores[:, :1] * scores[:, 1:]
        boxes = rows[:, :4].astype(np.float64)
        return suppressed(
            _best_class(_corners(boxes) if self.has_centres else boxes, scores, least)
        )


@dataclass(frozen=True, kw_only=True)
class FinishedHead(Head):
    """A row for each detection, after a NonMaxSuppression or a TopK in the model."""

    widths: Sequence[int]
    """Of each of `tensors`. Side by side, they are the rows."""
    box: int
    score: int
    label: int | None

    def boxes(self, outputs: Outputs, least: float) -> Array:
        parts = (
            np.reshape(outputs[n], (-1, w)) for n, w in zip(self.tensors, self.widths, strict=True)
        )
        rows = np.hstack(list(parts)).astype(np.float64)
        labels = np.zeros(len(rows)) if self.label is None else np.rint(rows[:, self.label])
        boxes = np.column_stack([rows[:, self.box : self.box + 4], rows[:, self.score], labels])
        return _confident(boxes, least)


def find_head(evidence: Evidence, *, is_certain: bool) -> Head | None:
    """The head of a model. If it `is_certain` to be a detector, less evidence will do."""
    if evidence.decode is not None:
        names = [output.name for output in evidence.outputs]
        return UsersHead(tensors=names, basis="--decode", decode=evidence.decode)
    is_certain = is_certain or evidence.suppression is not None
    if not is_certain and evidence.tokens is not None:
        return None
    with np.errstate(all="ignore"):
        for find in (_finished_heads, _separate_heads, _joined_heads, _suppressed_heads):
            for head in find(evidence, is_certain):
                return head
    return None


def _finished_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    numeric = [o for o in evidence.outputs if o.examples[0].dtype.kind in "fiu"]
    if not (is_certain or evidence.image_size):
        return
    for output in (o for o in numeric if o.is_float and (len(o.shape) == 3 or is_certain)):
        rows = output.rows()
        for box, score, label in _ROW_LAYOUTS.get(output.shape[-1], ()) if len(rows) else ():
            boxes, labels = rows[:, box : box + 4], rows[:, label]
            if _are_corners(boxes) and _are_scores(rows[:, score]) and (labels % 1 == 0).all():
                yield FinishedHead(
                    tensors=[output.name],
                    basis="its rows of a box, a score and a class",
                    in_pixels=_are_pixels(boxes),
                    widths=[output.shape[-1]],
                    box=box,
                    score=score,
                    label=label,
                )
    for boxes_output in (o for o in numeric if o.name in evidence.selected and o.is_float):
        width = boxes_output.shape[-1]
        if width not in (4, 5) or not _are_corners(boxes := boxes_output.rows()[:, :4]):
            continue
        counts = [batch.size // width for batch in boxes_output.examples]
        lists = [o for o in numeric if [batch.size for batch in o.examples] == counts]
        labels_output = next((o for o in lists if (o.values % 1 == 0).all()), None)
        scores = [o for o in lists if o is not labels_output and o.is_unit_range]
        if not (scores if width == 4 else _are_scores(boxes_output.rows()[:, 4])):
            continue
        outputs = [boxes_output, *scores[: 5 - width], *filter(None, [labels_output])]
        yield FinishedHead(
            tensors=[output.name for output in outputs],
            basis="its lists of boxes and scores",
            in_pixels=_are_pixels(boxes),
            widths=[width, *[1] * (len(outputs) - 1)],
            box=0,
            score=4,
            label=None if labels_output is None else 5,
        )


def _separate_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    floats = [o for o in evidence.outputs if o.is_float and len(o.shape) > 2]
    for boxes in floats:
        for scores in (output for output in floats if output is not boxes):
            if is_certain or evidence.image_size or boxes.is_named("box"):
                yield from _paired(boxes, scores, "its boxes and their scores")


def _suppressed_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    """Where the outputs cannot be read, what the model's NonMaxSuppression reads stands in."""
    if (found := evidence.suppression) is not None:
        yield SeparateHead(
            tensors=[found.boxes.name, found.scores.name],
            basis="its NonMaxSuppression",
            in_pixels=_are_pixels(found.boxes.values),
            classes=found.scores.shape[-2],
            box_axis=-1,
            score_axis=-2,
            has_centres=found.has_centres,
            squash=None if found.scores.is_unit_range else "sigmoid",
            background=None,
            suppresses=True,
        )


def _paired(boxes: SeenTensor, scores: SeenTensor, basis: str) -> Iterator[Head]:
    box_axis = -1 if boxes.shape[-1] == 4 else -2
    anchors = int(np.prod(boxes.shape[1:])) // 4
    is_list = sum(size > 1 for size in boxes.shape[1:]) == 2
    if boxes.shape[box_axis] != 4 or not is_list or anchors < _LEAST_ANCHORS:
        return
    if len(scores.shape) != 3 or anchors not in scores.shape[1:]:
        return
    corners, score_axis = boxes.rows(box_axis), -1 if scores.shape[1] == anchors else -2
    if not _have_sizes(corners) and not _are_corners(corners):
        return  # offsets from anchors, which only the user's code can read
    rows, squash, background = scores.rows(score_axis), None, None
    if not scores.is_unit_range:
        if not scores.is_named("logit|score|cls|class|conf|label") and not boxes.is_named("box"):
            return
        # Behind a Softmax the background wins most boxes. Behind Sigmoids, most scores are low.
        winners = rows.argmax(1)
        ends = [end for end in (rows.shape[1] - 1, 0) if np.mean(winners == end) > 0.5]
        is_softmax = rows.shape[1] > 1 and ends and np.median(rows[:, ends[0]]) > 0
        squash, background = ("softmax", ends[0]) if is_softmax else ("sigmoid", None)
    elif rows.shape[1] > 1 and are_probabilities(rows):
        commonest = int(rows.mean(0).argmax())
        background = commonest if commonest in (0, rows.shape[1] - 1) else None
    has_centres = not _are_corners(corners)
    yield SeparateHead(
        tensors=[boxes.name, scores.name],
        basis=basis,
        in_pixels=_are_pixels(corners),
        classes=rows.shape[1] - (background is not None),
        has_first_background=background == 0,
        box_axis=box_axis,
        score_axis=score_axis,
        has_centres=has_centres,
        squash=squash,
        background=background,
        suppresses=not (squash and has_centres and anchors <= _MOST_QUERIES),
    )


def _joined_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    for output in (o for o in evidence.outputs if o.is_float and len(o.shape) == 3):
        for axis in sorted((-2, -1), key=output.shape.__getitem__):
            if output.shape[axis] < 5 or output.shape[-3 - axis] < _LEAST_ANCHORS:
                continue
            rows = output.rows(axis)
            is_score = [_are_scores(column) for column in rows[:, 4:].T]
            end, boxes = 4 + [*is_score, False].index(False), rows[:, :4]
            # Rows whose values all lie from 0 to 1 are too common to tell a detector by.
            is_marked = _are_pixels(boxes) or output.parts > 1
            is_likely = is_certain or (is_marked and evidence.image_size is not None)
            if end == 4 or not is_likely or not (_have_sizes(boxes) or _are_corners(boxes)):
                continue
            # With an objectness, the classes' scores are high even where there is no object.
            has_objectness = axis == -1 and end > 5 and np.median(rows[:, 5:end].max(1)) > 0.05
            yield JoinedHead(
                tensors=[output.name],
                basis="its boxes and scores, joined as in YOLO",
                in_pixels=_are_pixels(boxes),
                classes=end - 4 - has_objectness,
                extra_columns=(axis, end) if end < rows.shape[1] else None,
                axis=axis,
                has_centres=not _are_corners(boxes),
                has_objectness=bool(has_objectness),
                end=end,
            )


def _as_rows(values: Any, axis: int) -> Array:
    moved = np.moveaxis(np.asarray(values, np.float64), axis, -1)
    return moved.reshape(-1, moved.shape[-1])


def _probabilities(scores: Array, squash: str | None) -> Array:
    if squash == "softmax":
        return np.asarray(np.exp(log_probabilities(scores, probabilities=False)))
    return np.asarray((1 + np.tanh(scores / 2)) / 2) if squash == "sigmoid" else scores


def _corners(boxes: Array) -> Array:
    """From the centre, the width and the height."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _best_class(boxes: Array, scores: Array, least: float) -> Array:
    best = scores.max(1)
    kept = best >= least
    return _confident(np.column_stack([boxes[kept], best[kept], scores[kept].argmax(1)]), least)


def _confident(rows: Array, least: float) -> Array:
    return np.asarray(rows[(rows[:, SCORE] >= least) & np.isfinite(rows).all(1)])


def _are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def _are_pixels(boxes: Array) -> bool:
    return bool(boxes.size and np.quantile(boxes, 0.9) > _IN_PIXELS)


def _have_sizes(boxes: Array) -> bool:
    return bool(len(boxes) and np.mean((boxes[:, 2:] >= 0).all(1)) >= _LEAST_VALID)


def _are_corners(boxes: Array) -> bool:
    return bool(len(boxes) and np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) >= _LEAST_VALID)
