"""Matching rows that a TopK has ordered, as near ties swap them and that does no harm."""

import math
from collections.abc import Mapping

import numpy as np

from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.execute.frame import Frame
from qanalyze.metrics.figures import Array

_MOST_ROWS = 4096


def picked_rows(frame: Frame, shape: tuple[int, ...], picks: set[str]) -> bool:
    """Whether a tensor is [samples, rows, ...], with a row for each pick of one of those TopKs.

    A TopK that picks for each token, as a router does, orders no rows of an output.
    """
    shapes = (frame.layouts[name].shape for name in picks if name in frame.layouts)
    return (
        len(shape) > 2
        and 1 < shape[1] <= _MOST_ROWS
        and any(
            math.prod(picked) == shape[0] * shape[1] and shape[1] in picked for picked in shapes
        )
    )


def in_float_order(
    frame: Frame, ordered: Mapping[str, set[str]], expected: Outputs, found: Outputs
) -> Outputs:
    """Reorder the rows that a TopK has ordered in `found`, to match the float model's rows."""
    by_size: dict[tuple[int, ...], list[str]] = {}
    for name, picks in ordered.items():
        x, y = expected.get(name), found.get(name)
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            continue
        if x.shape == y.shape and picked_rows(frame, x.shape, picks):
            by_size.setdefault(x.shape[:2], []).append(name)
    moved = dict(found)
    for (samples, rows), names in by_size.items():
        # A score or a class for each row must stay with its row.
        for name in ordered:
            if all(getattr(s.get(name), "shape", ()) == (samples, rows) for s in (expected, found)):
                names.append(name)
        floats = [name for name in names if expected[name].dtype.kind == "f"]
        if floats:
            pairs = ([(expected[n][at], found[n][at]) for n in floats] for at in range(samples))
            orders = np.array(list(map(_matching, pairs)))
            moved |= {name: found[name][np.arange(samples)[:, None], orders] for name in names}
    return moved


def _matching(pairs: list[tuple[Array, Array]]) -> Array:
    """The index of the other model's row for each float row.

    Each tensor is scaled by its variance.
    """
    from scipy.optimize import linear_sum_assignment

    distances = np.zeros((len(pairs[0][0]),) * 2)
    for pair in pairs:
        x, y = (
            np.nan_to_num(s.reshape(len(s), -1).astype(float), posinf=0, neginf=0) for s in pair
        )
        squared = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T
        distances += squared / (x.var(0).sum() or 1)
    return np.asarray(linear_sum_assignment(distances)[1])
