"""Aligning and scoring printed lines."""

import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qanalyze.programs.alignment import align
from qanalyze.programs.printed import FloatLines

LINES = st.lists(st.sampled_from("abc"), max_size=20)


def matches(old, new, **options):
    pairs = align(old, new, **options)
    assert [i for i, _ in pairs if i is not None] == list(range(len(old)))
    assert [j for _, j in pairs if j is not None] == list(range(len(new)))
    return sum(None not in (i, j) and old[i] == new[j] for i, j in pairs)


@given(LINES, LINES)
def test_the_alignment_is_a_longest_common_subsequence(old, new):
    @cache
    def longest(i, j):
        if i == len(old) or j == len(new):
            return 0
        both = longest(i + 1, j + 1) + (old[i] == new[j])
        return max(both, longest(i + 1, j), longest(i, j + 1))

    assert matches(old, new) == longest(0, 0)
    assert matches(old, new, window=4) <= longest(0, 0)


def test_long_outputs_stay_aligned_across_windows():
    old = [str(number) for number in range(200)]
    new = [line for line in old if int(line) % 7] + ["more"] * 40
    assert matches(old, new, window=16) == len(new) - 40


def compared(first, quantized, again=None, ignored=()):
    reference = FloatLines(first.split("|"), (again or first).split("|"), ignored)
    difference = reference.compare(quantized.split("|"))
    return difference.lines_identical, difference.wer


@pytest.mark.parametrize(
    ("quantized", "identical", "wer"),
    [
        ("a b|c d|a b|e f", 1, 0),
        ("new|a b|c d|a b|e f", 4 / 5, 1 / 8),
        ("c d|a b|e f", 3 / 4, 2 / 8),
        ("a b|c x|a b|e f", 3 / 4, 1 / 8),
        ("a b|c|d|a b|e f", 3 / 5, 0),
    ],
)
def test_one_change_does_not_shift_the_rest(quantized, identical, wer):
    assert compared("a b|c d|a b|e f", quantized) == (identical, wer)


def test_a_time_is_not_blamed_but_the_rest_of_its_line_counts():
    first, again = "cat 0.9 ( 9.5 ms)|dog 0.8 (3 ms)", "cat 0.9 (10.1 ms)|dog 0.8 (4 ms)"
    assert compared(first, "cat 0.9 ( 7.0 ms)|dog 0.8 (2 ms)", again) == (1, 0)
    assert compared(first, "cat 0.9 (17.0 ms)|dog 0.7 (2 ms)", again)[0] == 0.5


def test_a_bare_time_does_not_hide_bare_scores():
    assert compared("0.1|0.2|5.5", "0.1|0.3|4.4", "0.1|0.2|6.6") == (0.5, 0.5)


def test_other_lines_that_differ_anyway_are_left_out():
    assert compared("in /tmp/ab|x|y", "in /tmp/ef|x|z", "in /tmp/cd|x|y") == (0.5, 0.5)
    assert compared("ab", "ef", "cd") == (None, None)


def test_the_user_can_ignore_part_of_a_line():
    assert compared("cat 0.91", "cat 0.92", ignored=[re.compile(r"0\.\d+")]) == (1, 0)
