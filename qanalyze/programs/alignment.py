"""Aligning two lists of lines as `diff` does, by their longest common subsequence.

difflib takes the longest matching block first. On a stream's output, which repeats a few lines,
that pairs the wrong stretches and takes quadratic time. This uses Hyyrö's bit-parallel table.
"""

from collections import defaultdict
from collections.abc import Sequence

LinePair = tuple[int | None, int | None]
"""An index into each list, or None on the side that lacks the line."""
_WINDOW = 1 << 14
"""Longer lists are aligned this many lines at a time, which bounds the table at 32 MB."""


def align(old: Sequence[str], new: Sequence[str], window: int = _WINDOW) -> list[LinePair]:
    """Every line of both lists, in order. A changed line is paired with what replaces it."""
    pairs: list[LinePair] = []
    at_old = at_new = 0
    while at_old < len(old) or at_new < len(new):
        is_last = max(len(old) - at_old, len(new) - at_new) <= window
        steps = _steps(old[at_old : at_old + window], new[at_new : at_new + window])
        # The second half of a window may be aligned better once the lines after it are seen.
        for takes_old, takes_new in steps if is_last else steps[: window // 2]:
            pairs.append((at_old if takes_old else None, at_new if takes_new else None))
            at_old, at_new = at_old + takes_old, at_new + takes_new
    return pairs


def _steps(old: Sequence[str], new: Sequence[str]) -> list[tuple[bool, bool]]:
    """The steps of an alignment, each as whether it takes a line of `old` and a line of `new`.

    The table is built over the reversed lists, so that tracing it back gives the steps in order.
    """
    old, new = old[::-1], new[::-1]
    places: dict[str, int] = defaultdict(int)
    for index, line in enumerate(new):
        places[line] |= 1 << index
    full = (1 << len(new)) - 1
    rows = [full]
    for line in old:
        matched = rows[-1] & places[line]
        rows.append((rows[-1] + matched | rows[-1] - matched) & full)

    def common(i: int, j: int) -> int:
        """The length of the longest common subsequence of old[:i] and new[:j]."""
        return j - (rows[i] & (1 << j) - 1).bit_count()

    steps, i, j = [], len(old), len(new)
    while i and j:
        if old[i - 1] == new[j - 1] or common(i - 1, j - 1) == common(i, j):
            step = True, True
        else:
            step = (True, False) if common(i - 1, j) == common(i, j) else (False, True)
        steps.append(step)
        i, j = i - step[0], j - step[1]
    return steps + [(True, False)] * i + [(False, True)] * j
