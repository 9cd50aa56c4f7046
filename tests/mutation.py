"""Damaged copies of parsed JSON."""

import copy

from hypothesis import strategies as st

_JUNK = st.sampled_from(
    [None, True, 0, -1, 3, 10**30, 0.5, -1e308, "", "inf", "x", [], [1], [[]], {}, {"x": 1}]
)


@st.composite
def mutated(draw, value):
    """`value` with one part, at any depth, replaced or removed."""
    root = holder = copy.deepcopy(value)
    while True:
        key = draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (isinstance(holder[key], dict | list) and holder[key] and draw(st.integers(0, 4))):
            break
        holder = holder[key]
    if draw(st.integers(0, 4)):
        holder[key] = draw(_JUNK)
    else:
        del holder[key]
    return root
