"""Recognising a detector's head from the shapes and the values of its outputs."""

import math
from collections.abc import Iterator

import numpy as np

from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor
from qanalyze.evaluate.tasks.heads import (
    IN_PIXELS,
    FinishedHead,
    Head,
    JoinedHead,
    SeparateHead,
    UsersHead,
    are_pixels,
    are_scores,
    reach,
)
from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import are_probabilities

_LEAST_ANCHORS = 8
_MOST_QUERIES = 1000
"""A head of DETR's kind predicts up to this many boxes, and needs no suppression."""
_LEAST_VALID = 0.98
"""At least this share of a head's boxes must have a width and a height that are not negative."""
_LEAST_REACH = 0.05
"""Pixel coordinates reach past this share of the image's side. Offsets in grid cells do not."""
_PADDING = -1
"""Some models pad their list of boxes with rows that have this score, and others with 0."""
_SCORE_NAMES = "logit|score|prob|cls|class|conf|label"
_ROW_LAYOUTS = {
    6: ((0, 4, 5, None), (2, 1, 0, None), (0, 5, 4, None)),
    7: ((1, 6, 5, 0), (1, 5, 6, 0), (3, 2, 1, 0), (2, 6, 1, 0)),
}
"""The known layouts for each row width, as the columns of (box start, score, class, image)."""


def find_head(evidence: Evidence, *, is_certain: bool) -> Head | None:
    """Find the model's detection head. With `is_certain` that it has one, less evidence will do."""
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
    """Yield the heads that are one output with a box, a score and a class in each row."""
    for output in (o for o in evidence.outputs if o.is_float and o.shape[-1] in _ROW_LAYOUTS):
        is_picked = output.name in evidence.selected
        is_list = len(output.shape) > 2 and math.prod(output.shape[1:-2]) == 1
        if not (is_certain or (is_list and (is_picked or evidence.image_size))):
            continue
        for box, score, label, image in _ROW_LAYOUTS[output.shape[-1]]:
            rows = output.rows()
            rows = rows[~np.isin(rows[:, score], (0, _PADDING))]
            boxes, numbers = rows[:, box : box + 4], rows[:, [label, label if image is None else 0]]
            if not are_scores(rows[:, score]) or (numbers % 1 != 0).any():
                continue
            if is_picked or _are_corners(boxes):
                yield FinishedHead(
                    tensors=[output.name],
                    basis="its rows of a box, a score and a class",
                    in_pixels=are_pixels(boxes),
                    widths=[output.shape[-1]],
                    box=box,
                    score=score,
                    label=label,
                    image=image,
                    has_centres=_have_centres(boxes),
                )


def _list_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    """Yield the heads that have one output of boxes, and others with a score or class for each."""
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
        # A list of integers may also hold the image or the anchor that each box comes from.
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
            in_pixels=are_pixels(rows[:, :4]),
            widths=[width, *[1] * (len(tensors) - 1)],
            box=0,
            score=4,
            label=5 if labels else None,
            has_centres=_have_centres(rows[:, :4]),
            suppresses=not is_picked,
        )


def _suppressed_heads(evidence: Evidence, is_certain: bool) -> Iterator[Head]:
    """Yield a head that reads the inputs of the NonMaxSuppression, for unreadable outputs."""
    if (found := evidence.suppression) is not None:
        yield SeparateHead(
            tensors=[found.boxes.name, found.scores.name],
            basis="its NonMaxSuppression",
            in_pixels=are_pixels(found.boxes.rows()),
            classes=found.scores.shape[-2],
            box_axis=-1,
            score_axis=-2,
            has_centres=found.has_centres,
            squash=None if are_scores(found.scores.values) else "sigmoid",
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
        return  # these are offsets from anchors, which only --decode can read
    is_picked, squash, background = boxes.name in evidence.selected, None, None
    if not are_scores(scores.values):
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
        in_pixels=are_pixels(corners),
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
    # DETR's background is the last class. Models in which a TopK picks the queries, such as
    # RT-DETR, normally use Sigmoids.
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
    is_score = [are_scores(column) for column in rows[:, 4:].T]
    end, boxes = 4 + [*is_score, False].index(False), rows[:, :4]
    if end == 4 or not _are_boxes(boxes, evidence):
        return None
    # Features after a Relu are positive too, but many of them are zero.
    has_zeros = np.mean(boxes == 0) > 0.1 or not rows[:, 4].any()
    if output.step in ("Relu", "Softmax") or (has_zeros and not is_certain):
        return None
    # Many models give rows of values from 0 to 1, so that alone is no sign of a detector. In a
    # trained detector the boxes lie all over the image, and most have a low score.
    is_spread = (abs(boxes[:, :2].mean(0) - 0.5) < 0.2) & (boxes[:, :2].std(0) > 0.15)
    is_marked = are_pixels(boxes) or (is_spread.all() and np.median(rows[:, 4]) < 0.05)
    has_image, is_joined = evidence.image_size is not None, output.parts > 1
    if not is_certain and sum(map(bool, (is_marked, has_image, is_joined))) < 2:
        return None
    is_picked = output.name in evidence.selected
    has_objectness = not is_picked and _has_objectness(rows[:, 4:end], axis)
    return JoinedHead(
        tensors=[output.name],
        basis="its boxes and scores, joined as in YOLO",
        presumed=not (is_marked and has_image),
        in_pixels=are_pixels(boxes),
        classes=end - 4 - has_objectness,
        extra_columns=(axis, end) if end < rows.shape[1] else None,
        axis=axis,
        has_centres=_have_centres(boxes),
        has_objectness=has_objectness,
        end=end,
        suppresses=not is_picked,
    )


def _has_objectness(scores: Array, axis: int) -> bool:
    """Whether the first score is an objectness, as in YOLOv5.

    With one, the classes' scores sum to about 1 even where there is no object.
    """
    if scores.shape[1] < 2 or np.median(scores[:, 1:].sum(1)) < 0.4:
        return False
    # YOLOv5 has its columns on the last axis, and YOLOv8 on the one before. In YOLOv8's layout, the
    # first score must also be far lower than the others to count as an objectness.
    usual = np.median(scores, 0)
    return axis == -1 or bool(usual[0] < 0.2 * usual[1:].min())


def _are_padded_scores(values: Array) -> bool:
    return are_scores(values[values != _PADDING])


def _are_boxes(boxes: Array, evidence: Evidence) -> bool:
    """Whether rows of four values are boxes in the image, rather than offsets from anchors."""
    side = min(evidence.image_size or (0,))
    is_in_cells = IN_PIXELS < reach(boxes) < _LEAST_REACH * side
    return not is_in_cells and (_are_corners(boxes) or _have_centres(boxes))


def _have_centres(boxes: Array) -> bool:
    """Whether each box is a centre and a size, rather than two corners."""
    boxes = boxes[(boxes != _PADDING).any(1)]
    has_sizes = len(boxes) and np.mean((boxes[:, 2:] >= 0).all(1)) >= _LEAST_VALID
    return bool(has_sizes) and not _are_corners(boxes[boxes.any(1)])


def _are_corners(boxes: Array) -> bool:
    return bool(len(boxes) and np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) >= _LEAST_VALID)
