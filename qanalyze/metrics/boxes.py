"""Comparing boxes: with another model's, and with true ones as COCO's evaluation does.

A set of boxes is an array with a row for each: x1, y1, x2, y2, the score and the class.
"""

import numpy as np

from qanalyze.metrics.figures import Array

SCORE, CLASS = 4, 5
CONFIDENT = 0.25
"""A box with this score is a detection."""
_CROSSING = 0.1
"""A box whose score passes CONFIDENT by a change no greater than this has merely crossed it."""
LEAST_COMPARED = CONFIDENT - _CROSSING
SAME_OBJECT = 0.5
"""The IoU from which two boxes of one class show one object."""
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_PER_CLASS = 100
_MOST_CANDIDATES, _MOST_SURVIVORS = 3000, 300


def overlaps(one: Array, other: Array, crowds: Array | None = None) -> Array:
    """[len(one), len(other)]: intersection over union; for a crowd, over the first box's area."""
    a, b = one[:, None, :4], other[None, :, :4]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    common = np.prod(np.maximum(sides, 0), -1)
    area_a, area_b = (np.prod(boxes[..., 2:] - boxes[..., :2], -1) for boxes in (a, b))
    union = area_a + area_b - common
    if crowds is not None:
        union = np.where(crowds, area_a, union)
    # A box without an area still matches an equal one.
    same = (a == b).all(-1).astype(np.float64)
    return np.asarray(np.divide(common, union, out=same, where=union > 0))


def by_score(boxes: Array) -> Array:
    """The boxes from the highest score to the lowest."""
    return np.asarray(boxes[np.argsort(-boxes[:, SCORE], kind="stable")])


def suppressed(boxes: Array) -> Array:
    """The boxes that greedy non-maximum suppression keeps, class by class."""
    left, kept = by_score(boxes)[:_MOST_CANDIDATES], list[Array]()
    while len(left) and len(kept) < _MOST_SURVIVORS:
        best, left = left[:1], left[1:]
        kept.append(best)
        rivals = np.flatnonzero(left[:, CLASS] == best[0, CLASS])
        left = np.delete(left, rivals[overlaps(best, left[rivals])[0] > SAME_OBJECT], 0)
    return np.concatenate([boxes[:0], *kept])


def kept_lost_new(expected: Array, found: Array, cutoff: float = 0) -> tuple[int, int, int]:
    """How many detections both models make, only the first makes, and only the second makes."""
    lost, new = lost_and_new(expected, found, cutoff)
    detections = min(int(np.sum(expected[:, SCORE] >= CONFIDENT)), _MOST_CANDIDATES)
    return detections - len(lost), len(lost), len(new)


def lost_and_new(expected: Array, found: Array, cutoff: float = 0) -> tuple[Array, Array]:
    """The detections that only the first model makes, and those that only the second makes.

    Boxes are paired so that the fewest are lost or new. A model may itself drop the boxes that
    score under a `cutoff`, so that a box which merely crosses that has no partner. It is no error
    if it lies as near to the cutoff as the scores of the paired boxes have moved, up to 0.05.
    """
    from scipy.optimize import linear_sum_assignment

    x, y = (
        by_score(side[side[:, SCORE] > LEAST_COMPARED])[:_MOST_CANDIDATES]
        for side in (expected, found)
    )
    confident_x, confident_y = x[:, SCORE] >= CONFIDENT, y[:, SCORE] >= CONFIDENT
    detections = confident_x[:, None].astype(int) + confident_y
    changes, ious = np.abs(x[:, None, SCORE] - y[:, SCORE]), overlaps(x, y)
    can_pair = (ious >= SAME_OBJECT) & (x[:, None, CLASS] == y[:, CLASS])
    can_pair &= (detections == 2) | ((detections == 1) & (changes <= _CROSSING))
    # The overlaps only break ties, so that a box is paired with its nearest.
    gains = can_pair * (detections + ious / (len(x) + 1))
    rows, columns = linear_sum_assignment(gains, maximize=True)
    rows, columns = rows[can_pair[rows, columns]], columns[can_pair[rows, columns]]
    moved = min(changes[rows, columns].max(initial=0), _CROSSING / 2)
    lost, new = (
        unpaired[(unpaired[:, SCORE] >= CONFIDENT) & (np.abs(unpaired[:, SCORE] - cutoff) >= moved)]
        for unpaired in (np.delete(x, rows, 0), np.delete(y, columns, 0))
    )
    return lost, new


def match_truth(found: Array, truth: Array, crowds: Array) -> Array:
    """One image's detections as rows of class, score, and an outcome at each IoU threshold.

    The outcome is 1 for a true box found, 0 for a false alarm, and −1 for a part of a crowd, which
    does not count.
    """
    rows = [np.zeros((0, 2 + len(IOU_THRESHOLDS)))]
    for label in np.unique(found[:, CLASS]):
        boxes = by_score(found[found[:, CLASS] == label])[:_MOST_PER_CLASS]
        same = truth[:, CLASS] == label
        # Of true boxes that overlap it equally, a detection takes the last. An IoU that is just at
        # a threshold in whole pixels must stay there in shares of the image.
        true_boxes, in_crowd = truth[same][::-1], crowds[same][::-1]
        ious = overlaps(boxes, true_boxes, in_crowd).round(12)
        outcomes = np.zeros((len(boxes), len(IOU_THRESHOLDS)))
        taken = np.zeros((len(IOU_THRESHOLDS), len(in_crowd)), bool)
        for at in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(1)):
            near = ious[at] >= IOU_THRESHOLDS[:, None]
            open_boxes = near & ~taken & ~in_crowd
            hits = open_boxes.any(1)
            taken[hits, np.where(open_boxes, ious[at], -1).argmax(1)[hits]] = True
            outcomes[at] = np.where(hits, 1, np.where((near & in_crowd).any(1), -1, 0))
        rows.append(np.column_stack([boxes[:, CLASS], boxes[:, SCORE], outcomes]))
    return np.concatenate(rows)


class AveragePrecision:
    """COCO's mean average precision, as a function of how many times each image counts."""

    def __init__(self, matches: Array, truth: Array, thresholds: slice = slice(None)) -> None:
        """`matches` has the image's number before each row of `match_truth`.

        `truth` has the image's number and the class of each true box.
        """
        matches = matches[np.argsort(-matches[:, 2], kind="stable")]
        self._classes = []
        for label in np.unique(truth[:, 1]):
            rows = matches[matches[:, 1] == label]
            outcomes = rows[:, 3:][:, thresholds].T
            end = np.flatnonzero((outcomes == 1).any(0)).max(initial=-1) + 1  # the rest add nothing
            images = rows[:end, 0].astype(int), truth[truth[:, 1] == label, 0].astype(int)
            self._classes.append((*images, outcomes[:, :end] == 1, outcomes[:, :end] >= 0))

    def __call__(self, weights: Array) -> float:
        """NaN if the images that count have no true box."""
        precisions = []
        for images, true_images, hits, counted in self._classes:
            if total := weights[true_images].sum():
                found, made = (np.cumsum(rows * weights[images], 1) for rows in (hits, counted))
                best = np.maximum.accumulate((found / np.maximum(made, 1))[:, ::-1], 1)[:, ::-1]
                reached = np.searchsorted(_RECALLS, found / total, side="right")
                newly = np.diff(reached, axis=1, prepend=0)
                precisions.append((best * newly).sum(1).mean() / len(_RECALLS))
        return float(np.mean(precisions)) if precisions else float("nan")
