"""Classes that are lost, which a figure over all the answers can hide when they are rare.

Both checks read the table `ANSWERS`. A row has the sample, the float model's class, the other
model's class, and how often those occur together.
"""

import numpy as np

from qanalyze.evaluate.tasks.columns import Columns
from qanalyze.evaluate.tasks.task import LEAST_RARE_F1
from qanalyze.metrics.task import Z_BOUND, share_interval

ANSWERS = "answers"
_LEAST_SAMPLES = 3
"""A class can count as lost only if the float model gives it in this many samples."""
_MOST_KEPT = 0.2
"""A class is lost if under this share of its answers is kept."""
_LEAST_LOST = 2
"""At least this many answers must change, as a single one may be just a close call."""


def lost_class(columns: Columns, least_answers: float = 0) -> int | None:
    """Find a class that the float model gives over `least_answers` times, and that is lost."""
    if not len(columns.get(ANSWERS, ())):
        return None
    samples, before, after, counts = columns[ANSWERS].T.astype(np.int64)
    given, kept = (np.bincount(before, weights) for weights in (counts, counts * (before == after)))
    holding = np.bincount(np.unique(np.stack([before, samples]), axis=1)[0])
    lost = (holding >= _LEAST_SAMPLES) & (given > least_answers) & (kept < _MOST_KEPT * given)
    return int(lost.argmax()) if lost.any() else None


def positives(columns: Columns) -> tuple[float, float, float]:
    """Count the kept, the lost and the new answers outside the float model's commonest class."""
    if not len(columns.get(ANSWERS, ())):
        return 0, 0, 0
    before, after, counts = columns[ANSWERS][:, 1:].T
    background = np.bincount(before.astype(int), counts).argmax()
    was, now = before != background, after != background
    return counts[was & now].sum(), counts[was & ~now].sum(), counts[~was & now].sum()


def loses_positives(kept: float, lost: float, new: float) -> bool:
    """Whether the F1 of rare positives is clearly too low."""
    if lost + new < _LEAST_LOST:
        return False
    return share_interval(2 * kept, 2 * kept + lost + new, Z_BOUND)[1] < LEAST_RARE_F1
