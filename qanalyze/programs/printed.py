"""Comparing what a program prints, without blaming the models for what differs in every run.

Two runs with the float models show which parts vary. A number that differs between them, such as a
time, is blanked wherever it stands in the same place, so the rest of its line still counts. A line
that differs in any other way is left out.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qanalyze.metrics.transcripts import edit_distance
from qanalyze.programs.alignment import LinePair, align
from qanalyze.results.replay import ChangedLine

_NUMBER = re.compile(r"(\d+(?:[.:]\d+)*(?:e[-+]?\d+)?)")
_BLANK = "#"
_LINES_SCORED_TOGETHER = 200
"""The edit distance takes quadratic time, so a longer run of changed lines is scored in parts."""

_Place = tuple[int, str, str]
"""Where a number stands: how many others precede it in its line, and the words on either side."""


@dataclass(frozen=True)
class Difference:
    """How one run's lines differ from the float run's. With no lines, both rates are None."""

    lines_identical: float | None
    wer: float | None
    changes: list[ChangedLine]


class FloatLines:
    """The lines of the float run, which the other runs are compared with."""

    def __init__(self, lines: list[str], again: list[str], ignored: Sequence[re.Pattern[str]]):
        """`again` are the lines of a second float run, and `ignored` the user's own patterns."""
        self.lines, self._ignored = lines, ignored
        self._varying = set[_Place]()
        self._varying = _varying_places(self._blanked(lines), self._blanked(again))
        self._first, second = self._blanked(lines), self._blanked(again)
        steady = {
            i
            for i, j in align(self._first, second)
            if i is not None and j is not None and self._first[i] == second[j]
        }
        self.unsteady = set(range(len(lines))) - steady
        """The indices of the lines that are left out."""
        self.with_varying_numbers = {
            index
            for index, line in enumerate(map(self._without_ignored, lines))
            if self._varying and self._varying.intersection(_places(_NUMBER.split(line)))
        }
        """The indices of the lines in which a number is blanked."""

    def compare(self, lines: list[str]) -> Difference:
        """Align another run's lines with these, and score them."""
        old, new = self._first, self._blanked(lines)
        pairs = align(old, new)
        moved = Counter(old[i] for i in self.unsteady)  # workers print in any order
        identical, runs = 0, [list[LinePair]()]
        for i, j in pairs:
            if i in self.unsteady:
                continue
            if i is not None and j is not None and old[i] == new[j]:
                identical += 1
                if runs[-1]:
                    runs.append([])
            elif i is None and j is not None and moved[new[j]] > 0:
                moved[new[j]] -= 1
            elif len(runs[-1]) < _LINES_SCORED_TOGETHER:
                runs[-1].append((i, j))
            else:
                runs.append([(i, j)])
        changed = [pair for run in runs for pair in run]
        total = identical + max(sum(pair[side] is not None for pair in changed) for side in (0, 1))
        words = sum(len(line.split()) for i, line in enumerate(old) if i not in self.unsteady)
        errors = sum(_word_errors(old, new, run) for run in runs)
        changes = [
            ChangedLine(
                line=None if i is None else i + 1,
                quantized_line=None if j is None else j + 1,
                text=None if i is None else self.lines[i],
                quantized_text=None if j is None else lines[j],
            )
            for i, j in changed
        ]
        if not total:
            return Difference(None, None, [])
        return Difference(identical / total, errors / max(words, 1), changes)

    def _without_ignored(self, line: str) -> str:
        for pattern in self._ignored:
            line = pattern.sub("", line)
        return line

    def _blanked(self, lines: list[str]) -> list[str]:
        lines = list(map(self._without_ignored, lines))
        return list(map(self._without_varying, lines)) if self._varying else lines

    def _without_varying(self, line: str) -> str:
        parts = _NUMBER.split(line)
        for index, place in enumerate(_places(parts)):
            if place in self._varying:
                parts[2 * index] = parts[2 * index].rstrip(" ") + " "  # a column may be padded
                parts[2 * index + 1] = _BLANK
        return "".join(parts)


def _places(parts: list[str]) -> list[_Place]:
    """The place of each number in a line that `_NUMBER` has split."""
    words = [text.split() or [""] for text in parts[::2]]
    return [(index, words[index][-1], words[index + 1][0]) for index in range(len(words) - 1)]


def _varying_places(first: list[str], second: list[str]) -> set[_Place]:
    """The places whose number differs between two runs.

    A rounded time often comes out the same by chance, so a tenth of the lines is enough where a
    word such as "ms" marks the place. A bare number must differ in most lines, or a time at the
    end would blank all the scores before it.
    """
    if first == second:
        return set()
    parts = [[_NUMBER.split(line) for line in lines] for lines in (first, second)]
    shapes = [[" ".join(_BLANK.join(line[::2]).split()) for line in run] for run in parts]
    seen, differing = Counter[_Place](), Counter[_Place]()
    for i, j in align(shapes[0], shapes[1]):
        if i is not None and j is not None and shapes[0][i] == shapes[1][j]:
            for index, place in enumerate(_places(parts[0][i])):
                seen[place] += 1
                differing[place] += parts[0][i][2 * index + 1] != parts[1][j][2 * index + 1]
    return {
        place
        for place, count in seen.items()
        if differing[place] > count / (10 if any(map(str.isalpha, place[1] + place[2])) else 2)
    }


def _word_errors(old: list[str], new: list[str], run: list[LinePair]) -> int:
    before = [word for i, _ in run if i is not None for word in old[i].split()]
    after = [word for _, j in run if j is not None for word in new[j].split()]
    codes = {word: code for code, word in enumerate({*before, *after})}
    return edit_distance(*(np.array([codes[word] for word in words]) for words in (before, after)))
