"""The Viterbi search for the levels nearest to a row of values, among those that a trellis allows.

1. Take the four levels around each value, which are one of each subset.
2. Going along the row, keep for each state the path that reaches it with the least squared error.
3. Trace the best path back from the end.
"""

import numpy as np

from qanalyze.codecs.kmeans import nearest_level
from qanalyze.codecs.trellis import STATES, SUBSET_OF, SUBSETS
from qanalyze.jit import vector_kernel
from qanalyze.metrics.figures import Array

_HALF = STATES // 2
_IS_ODD, _IS_HIGH = ((SUBSET_OF[:STATES:2] & bit).astype(np.int32) for bit in (1, 2))
_UNREACHED = np.float32(1e30)


@vector_kernel
def follow_trellis(values: Array, levels: Array, limit: np.float32, at: Array) -> None:
    """Change `at` from each value's nearest level to its level on the best path.

    An error over `limit` costs no more, as that value will be an outlier.
    """
    count, last = values.size, levels.size - SUBSETS
    costs, most = np.empty((count, SUBSETS), np.float32), limit * limit
    for i in range(count):
        below = np.int32(at[i]) - 1 - (values[i] < levels[at[i]])
        first = min(max(below, 0), last)
        at[i] = first
        for index in range(first, first + SUBSETS):
            costs[i, index & 3] = min((values[i] - levels[index]) ** 2, most)
    totals, even, odd = np.full(STATES, _UNREACHED), np.empty(_HALF, "f4"), np.empty(_HALF, "f4")
    totals[0] = 0
    came = np.empty((count, _HALF), np.int32)
    for i in range(count):
        # Subtract the least cost, so that one huge error does not round the later ones away.
        least = min(costs[i, 0], costs[i, 1], costs[i, 2], costs[i, 3])
        c0, c1 = costs[i, 0] - least, costs[i, 1] - least
        c2, c3 = costs[i, 2] - least, costs[i, 3] - least
        # Both state and state + _HALF lead to 2 × state and to 2 × state + 1.
        for state in range(_HALF):
            low, high = (c1, c3) if _IS_ODD[state] else (c0, c2)
            straight, crossed = (high, low) if _IS_HIGH[state] else (low, high)
            upper, lower = totals[state], totals[state + _HALF]
            a, b, c, d = upper + straight, lower + crossed, upper + crossed, lower + straight
            even[state], odd[state] = b if b < a else a, d if d < c else c
            came[i, state] = np.int32(b < a) | np.int32(d < c) << 1
        for state in range(_HALF):
            totals[2 * state], totals[2 * state + 1] = even[state], odd[state]
    end = np.argmin(totals)
    for i in range(count - 1, -1, -1):
        window = end + STATES * (came[i, end >> 1] >> (end & 1) & 1)
        at[i] += (np.int64(SUBSET_OF[window]) - np.int64(at[i])) & 3
        end = window >> 1


def trellis_error(values: Array, levels: Array) -> float:
    """The squared error of a float32 row on its best path through sorted `levels`."""
    at, table = nearest_level(values, levels).astype(np.uint32), levels.astype(np.float32)
    follow_trellis(values, table, np.float32(np.inf), at)
    return float(np.square(values - table[at], dtype=np.float64).sum())
