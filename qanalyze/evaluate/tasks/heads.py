"""The heads of detectors: telling one from its outputs, and reading its boxes.

Boxes are read as rows of x1, y1, x2, y2, score and class, in the units of the model. Classes are
counted without a background class.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qanalyze.errors import DataError, OptionError
from qanalyze.evaluate.tasks.evidence import Decoder, Evidence, SeenTensor
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.metrics.boxes import CLASS, CONFIDENT, SCORE, suppressed
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import are_probabilities, log_probabilities

_LEAST_ANCHORS = 8
_MOST_QUERIES = 1000
"""A head of DETR's kind predicts up to this many boxes, and needs no suppression."""
_LEAST_SCORE = 0.001
"""A head with a box for every anchor is read from this score, as is usual for mAP."""
_LEAST_VALID = 0.98
"""The share of a head's boxes that have a positive width and height."""
_IN_PIXELS = 2.5
"""Coordinates that are shares of the image stay under this."""
_LEAST_REACH = 0.05
"""Coordinates in pixels reach past this share of the image. Distances in grid cells do not."""
_ROUNDING = 1e-5
"""onnxruntime's Sigmoid can pass 0 and 1 by a little."""
_PADDING = -1
"""The score of a row that only fills the output, if that is not 0."""
_SCORE_NAMES = "logit|score|prob|cls|class|conf|label"
_ROW_LAYOUTS = {
    6: ((0, 4, 5, None), (2, 1, 0, None), (0, 5, 4, None)),
    7: ((1, 6, 5, 0), (1, 5, 6, 0), (3, 2, 1, 0), (2, 6, 1, 0)),
}
"""By the width of the rows: the columns of the box's start, the score, the class and the image."""
_DECODED_ROWS = (
    "It must give a row for each box: x1, y1, x2, y2 as shares of the input's size, then the "
    "score from 0 to 1 and the class."
)


@dataclass(frozen=True, kw_only=True)
class Head(ABC):
    """How one model's boxes are read."""

    tensors: Sequence[str]
    basis: str
    """Words that follow "from", for the verdict."""
    presumed: bool = False
    """Another kind of model could have such outputs too."""
    in_pixels: bool = False
    classes: int | None = None
    """None if the head gives each box a class number, and no score for each class."""
    has_first_background: bool = False
    """The model's class 0 is the background, so its own class numbers are one higher."""
    extra_columns: tuple[int, int] | None = None
    """The axis and the first of any columns beside boxes and scores, such as key points."""

    @abstractmethod
    def boxes(self, outputs: Outputs, least: float) -> Array:
        """The boxes of one sample that score over `least`."""

    def boxes_by_image(self, outputs: Outputs, least: float, images: int) -> list[Array] | None:
        """Each image's boxes, if the outputs of a batch are one list and have no batch axis.

        If that list does not say which image a box is in, all its boxes are given as one image's.
        """
        return None

    def examples(self, evidence: Evidence) -> Array:
        """The boxes on the surveyed samples. Of a box for every anchor, only the confident ones."""
        tensors = [tensor for tensor in _seen_tensors(evidence) if tensor.name in self.tensors]
        found = [np.zeros((0, 6))]
        for batches in zip(*(tensor.examples for tensor in tensors), strict=False):
            for values in zip(*batches, strict=False):
                sample = {t.name: x[None] for t, x in zip(tensors, values, strict=True)}
                found.append(self._example(sample))
        return np.concatenate(found)

    def _example(self, sample: Outputs) -> Array:
        return self.boxes(sample, 0 if self.classes is None else CONFIDENT)

    def with_classes(self, count: int) -> Self:
        """The head of a model for which `--classes` lists so many names."""
        if self.classes not in (None, count):
            raise DataError(
                f"--classes holds {count} names, but the model has {self.classes} classes. Give "
                "one name for each, in the order of the output, and none for the background."
            )
        return self


@dataclass(frozen=True, kw_only=True)
class UsersHead(Head):
    """Read by the function of `--decode`."""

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
        return _confident(rows.reshape(-1, 6), least)

    def _example(self, sample: Outputs) -> Array:
        # The survey gives a batch axis to outputs that have none, which the function does not
        # expect. If it fails both ways, the first real batch shows that with the true shapes.
        for outputs in (sample, {name: values[0] for name, values in sample.items()}):
            with suppress(OptionError):
                return self.boxes(outputs, 0)
        return np.zeros((0, 6))

    def checked(self, evidence: Evidence) -> Self:
        """The head with the unit of its boxes. Columns in a wrong order are refused."""
        rows = self.examples(evidence)
        if len(rows) and not _are_scores(rows[:, SCORE]):
            raise OptionError(f"--decode gave the score {rows[:, SCORE].max():g}. {_DECODED_ROWS}")
        for label in rows[rows[:, CLASS] % 1 != 0, CLASS]:
            raise OptionError(f"--decode gave the class {label:g}. {_DECODED_ROWS}")
        return replace(self, in_pixels=_are_pixels(rows[:, :4]))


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
        boxes = _as_rows(outputs[self.tensors[0]], self.box_axis).astype(np.float64)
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
    suppresses: bool

    def boxes(self, outputs: Outputs, least: float) -> Array:
        rows = _as_rows(outputs[self.tensors[0]], self.axis)
        scores = rows[:, 4 : self.end]
        if self.has_objectness:
            scores = scores[:, :1] * scores[:, 1:]
        boxes = rows[:, :4].astype(np.float64)
        found = _best_class(_corners(boxes) if self.has_centres else boxes, scores, least)
        return suppressed(found) if self.suppresses else found

    def with_classes(self, count: int) -> Self:
        """The number of classes settles what the values may leave open."""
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
    """Of each of `tensors`. Side by side, they are the rows."""
    box: int
    score: int
    label: int | None
    image: int | None = None
    """The column with the place of the box's image in the batch."""
    has_centres: bool
    suppresses: bool = False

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
        boxes = _corners(boxes) if self.has_centres else boxes
        found = _confident(np.column_stack([boxes, rows[:, self.score], labels]), least)
        return suppressed(found) if self.suppresses else found


def find_head(evidence: Evidence, *, is_certain: bool) -> Head | None:
    """The head of a model. If it `is_certain` to be a detector, less evidence will do."""
    if evidence.decode is not None:
        names = [output.name for output in evidence.outputs]
        head = UsersHead(tensors=names, basis="--decode", decode=evidence.decode)
        return head.checked(evidence)
    if evidence.suppression is not None:
        is_certain, finders = True, [_row_heads, _list_heads, _suppressed_heads]
    elif is_certain or evidence.tokens is None:
        finders = [_row_heads, _separate_heads, _list_heads, _joined_heads]
    else:
        return None
    with np.errstate(all="ignore"):
        return next((head for find in finders for head in find(evidence, is_certain)), None)


def _row_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    """One output with a box, a score and a class in each row."""
    for output in (o for o in evidence.outputs if o.is_float and o.shape[-1] in _ROW_LAYOUTS):
        is_picked = output.name in evidence.selected
        is_list = len(output.shape) > 2 and math.prod(output.shape[1:-2]) == 1
        if not (is_certain or (is_list and (is_picked or evidence.image_size))):
            continue
        for box, score, label, image in _ROW_LAYOUTS[output.shape[-1]]:
            rows = output.rows()
            rows = rows[~np.isin(rows[:, score], (0, _PADDING))]
            boxes, numbers = rows[:, box : box + 4], rows[:, [label, label if image is None else 0]]
            if not _are_scores(rows[:, score]) or (numbers % 1 != 0).any():
                continue
            if is_picked or _are_corners(boxes):
                yield FinishedHead(
                    tensors=[output.name],
                    basis="its rows of a box, a score and a class",
                    in_pixels=_are_pixels(boxes),
                    widths=[output.shape[-1]],
                    box=box,
                    score=score,
                    label=label,
                    image=image,
                    has_centres=_have_centres(boxes),
                )


def _list_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    """An output of boxes, and others with one score and one class for each box."""
    numeric = [o for o in evidence.outputs if o.examples[0].dtype.kind in "fiu"]
    for output in (o for o in numeric if o.is_float and o.shape[-1] in (4, 5)):
        width, rows = output.shape[-1], output.rows()
        counts = [batch.size // width for batch in output.examples]
        is_picked = (
            output.name in evidence.selected or len({b.shape[1:] for b in output.examples}) > 1
        )
        is_dense = width == 4 and len(output.shape) == 3 and output.shape[1] >= _LEAST_ANCHORS
        is_likely = is_certain or evidence.image_size or output.is_named("box")
        if not (is_likely and (is_picked or is_dense) and len(rows)):
            continue
        if not (is_certain and is_picked) and not _are_boxes(rows[:, :4], evidence):
            continue
        lists = [o for o in numeric if [batch.size for batch in o.examples] == counts]
        # A list of integers may also be the images or the anchors that the boxes come from.
        whole = [o for o in lists if (o.values % 1 == 0).all() and not o.is_named("ind|idx|batch")]
        labels = sorted(whole, key=lambda o: not o.is_named("label|class|cls"))[:1]
        scores = [
            o for o in lists if o.is_float and o not in labels and _are_padded_scores(o.values)
        ]
        if not (scores if width == 4 else _are_padded_scores(rows[:, 4])):
            continue
        tensors = [output, *scores[: 5 - width], *labels]
        yield FinishedHead(
            tensors=[tensor.name for tensor in tensors],
            basis="its lists of boxes and scores",
            in_pixels=_are_pixels(rows[:, :4]),
            widths=[width, *[1] * (len(tensors) - 1)],
            box=0,
            score=4,
            label=5 if labels else None,
            has_centres=_have_centres(rows[:, :4]),
            suppresses=not is_picked,
        )


def _suppressed_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    """Where the outputs cannot be read, what the model's NonMaxSuppression reads stands in."""
    if (found := evidence.suppression) is not None:
        yield SeparateHead(
            tensors=[found.boxes.name, found.scores.name],
            basis="its NonMaxSuppression",
            in_pixels=_are_pixels(found.boxes.rows()),
            classes=found.scores.shape[-2],
            box_axis=-1,
            score_axis=-2,
            has_centres=found.has_centres,
            squash=None if _are_scores(found.scores.values) else "sigmoid",
            background=None,
            suppresses=True,
        )


def _separate_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    floats = [o for o in evidence.outputs if o.is_float and len(o.shape) > 2]
    # Key points have a row for each box too, so the likeliest scores are tried first.
    likeliest = sorted(floats, key=lambda o: (not o.is_named(_SCORE_NAMES), not o.is_unit_range))
    for boxes in (o for o in reversed(likeliest) if not o.is_named("score|logit|prob|conf")):
        if is_certain or evidence.image_size or boxes.is_named("box"):
            for scores in (output for output in likeliest if output is not boxes):
                yield from _paired(boxes, scores, evidence)


def _paired(boxes: SeenTensor, scores: SeenTensor, evidence: Evidence) -> Iterator[Head]:
    box_axis = -1 if boxes.shape[-1] == 4 else -2
    anchors = math.prod(boxes.shape[1:]) // 4
    is_list = sum(size > 1 for size in boxes.shape[1:]) == 2
    if boxes.shape[box_axis] != 4 or not is_list or anchors < _LEAST_ANCHORS:
        return
    if len(scores.shape) != 3 or anchors not in scores.shape[1:]:
        return
    score_axis = box_axis if scores.shape[-3 - box_axis] == anchors else -3 - box_axis
    corners, rows = boxes.rows(box_axis), scores.rows(score_axis)
    if not _are_boxes(corners, evidence):
        return  # offsets from anchors, which only the user's code can read
    is_picked, squash, background = boxes.name in evidence.selected, None, None
    if not _are_scores(scores.values):
        if not scores.is_named(_SCORE_NAMES) and not boxes.is_named("box"):
            return
        background = _background_logit(rows, is_picked)
        squash = "sigmoid" if background is None else "softmax"
    elif rows.shape[1] > 1 and are_probabilities(rows):
        commonest = int(rows.mean(0).argmax())
        background = commonest if commonest in (0, rows.shape[1] - 1) else None
    has_centres = _have_centres(corners)
    is_set = is_picked or (squash is not None and has_centres and anchors <= _MOST_QUERIES)
    yield SeparateHead(
        tensors=[boxes.name, scores.name],
        basis="its boxes and their scores",
        in_pixels=_are_pixels(corners),
        classes=rows.shape[1] - (background is not None),
        has_first_background=background == 0,
        box_axis=box_axis,
        score_axis=score_axis,
        has_centres=has_centres,
        squash=squash,
        background=background,
        suppresses=not is_set,
    )


def _background_logit(logits: Array, is_picked: bool) -> int | None:
    """The column of the background, if the logits are for a Softmax and not for Sigmoids.

    The background is the first or the last class, and wins more boxes than any other. Logits for
    Sigmoids have no background, so on most boxes all of them are negative.
    """
    wins = np.bincount(logits.argmax(1), minlength=logits.shape[1]) / len(logits)
    winner = int(wins.argmax())
    if len(wins) < 2 or np.median(logits.max(1)) <= 0:
        return None
    is_last, is_clear = winner == len(wins) - 1, wins[winner] > 0.5
    # DETR's is the last. Where a TopK picks the queries, as in RT-DETR, Sigmoids are the rule.
    return winner if not is_picked and (is_last or (winner == 0 and is_clear)) else None


def _joined_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    heads = (
        _joined(output, axis, evidence, is_certain)
        for output in evidence.outputs
        if output.is_float and len(output.shape) == 3
        for axis in sorted((-2, -1), key=output.shape.__getitem__)
        if output.shape[axis] > 4 and output.shape[-3 - axis] >= _LEAST_ANCHORS
    )
    yield from sorted(filter(None, heads), key=lambda head: head.presumed)


def _joined(output: SeenTensor, axis: int, evidence: Evidence, is_certain: bool) -> Head | None:
    rows = output.rows(axis)
    is_score = [_are_scores(column) for column in rows[:, 4:].T]
    end, boxes = 4 + [*is_score, False].index(False), rows[:, :4]
    if end == 4 or not _are_boxes(boxes, evidence):
        return None
    # Features behind a Relu are positive too, but many of them are zero.
    has_zeros = np.mean(boxes == 0) > 0.1 or not rows[:, 4].any()
    if output.step in ("Relu", "Softmax") or (has_zeros and not is_certain):
        return None
    # Rows whose values all lie from 0 to 1 are too common to tell a detector by. In a trained one,
    # the boxes lie all over the image, and most have a low score.
    is_spread = (abs(boxes[:, :2].mean(0) - 0.5) < 0.2) & (boxes[:, :2].std(0) > 0.15)
    is_marked = _are_pixels(boxes) or (is_spread.all() and np.median(rows[:, 4]) < 0.05)
    has_image, is_joined = evidence.image_size is not None, output.parts > 1
    if not is_certain and sum(map(bool, (is_marked, has_image, is_joined))) < 2:
        return None
    is_picked = output.name in evidence.selected
    has_objectness = not is_picked and _has_objectness(rows[:, 4:end], axis)
    return JoinedHead(
        tensors=[output.name],
        basis="its boxes and scores, joined as in YOLO",
        presumed=not (is_marked and has_image),
        in_pixels=_are_pixels(boxes),
        classes=end - 4 - has_objectness,
        extra_columns=(axis, end) if end < rows.shape[1] else None,
        axis=axis,
        has_centres=_have_centres(boxes),
        has_objectness=has_objectness,
        end=end,
        suppresses=not is_picked,
    )


def _has_objectness(scores: Array, axis: int) -> bool:
    """Beside an objectness, the classes' scores sum to about 1 even where there is no object."""
    if scores.shape[1] < 2 or np.median(scores[:, 1:].sum(1)) < 0.4:
        return False
    # YOLOv5 has its columns last, and YOLOv8 first. There it takes a far lower first score too.
    usual = np.median(scores, 0)
    return axis == -1 or bool(usual[0] < 0.2 * usual[1:].min())


def _seen_tensors(evidence: Evidence) -> list[SeenTensor]:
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


def _corners(boxes: Array) -> Array:
    """From the centre, the width and the height."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _best_class(boxes: Array, scores: Array, least: float) -> Array:
    best = scores.max(1)
    kept = best >= max(least, _LEAST_SCORE)
    return _confident(np.column_stack([boxes[kept], best[kept], scores[kept].argmax(1)]), least)


def _confident(rows: Array, least: float) -> Array:
    """The finite rows that score over `least`. Any two opposite corners make a box."""
    rows = rows[(rows[:, SCORE] > least) & np.isfinite(rows).all(1)]
    one, other = rows[:, :2], rows[:, 2:4]
    return np.hstack([np.minimum(one, other), np.maximum(one, other), rows[:, 4:]])


def _are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING)


def _are_padded_scores(values: Array) -> bool:
    return _are_scores(values[values != _PADDING])


def _are_pixels(boxes: Array) -> bool:
    return _reach(boxes) > _IN_PIXELS


def _reach(boxes: Array) -> float:
    """How far most coordinates go. Rows of padding do not count."""
    real = boxes[(boxes > 0).any(1) & np.isfinite(boxes).all(1)]
    return float(np.quantile(real, 0.9)) if len(real) else 0.0


def _are_boxes(boxes: Array, evidence: Evidence) -> bool:
    """Whether rows of four values are places in the image, and no offsets from anchors."""
    side = min(evidence.image_size or (0,))
    is_in_cells = _IN_PIXELS < _reach(boxes) < _LEAST_REACH * side
    return not is_in_cells and (_are_corners(boxes) or _have_centres(boxes))


def _have_centres(boxes: Array) -> bool:
    """Whether each is a centre and a size, and not two corners."""
    boxes = boxes[(boxes != _PADDING).any(1)]
    has_sizes = len(boxes) and np.mean((boxes[:, 2:] >= 0).all(1)) >= _LEAST_VALID
    return bool(has_sizes) and not _are_corners(boxes[boxes.any(1)])


def _are_corners(boxes: Array) -> bool:
    return bool(len(boxes) and np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) >= _LEAST_VALID)
