"""A table's raw values as cells that a page can show and sort."""

import math
import re
from typing import Any, NamedTuple

from qanalyze.report.formats import decibels, words
from qanalyze.report.view import Column

_FULL_BAR_DB = 60.0
_TERMINAL_HINT = re.compile(
    r"(?:; |: add |(?<=\.) |^)--(?:all|top|channels|sort)(?![\w-])[^.]*(\.|$)",
)


class Cell(NamedTuple):
    """One value."""

    text: str
    kind: str
    """Its CSS class: that of its column, or "estimate"."""
    key: str | None
    """The number that it sorts by, in JavaScript's spelling."""
    bar: int | None
    """For a QSNR: how much of the cell its bar fills, in percent."""


def without_flags(text: str) -> str:
    """`text` without its advice on flags that change what a terminal shows."""
    return _TERMINAL_HINT.sub(lambda found: "." * (found[0][0] in ";:"), text).strip()


def css_class(column: Column) -> str:
    """How a column is aligned and sorted: as "name", "text" or "number"."""
    return "name" if column.name else "text" if column.text is words else "number"


def html_cell(column: Column, row: Any) -> Cell:
    """One row's value in a column."""
    value, text = column.value(row), column.cell(row)
    kind = "estimate" if column.is_estimate(row) else css_class(column)
    first = value[0] if isinstance(value, tuple) and value else value
    if not isinstance(first, int | float) or math.isnan(first):
        return Cell(text, kind, None, None)
    if math.isinf(first):
        text = text.replace("-inf", "−∞").replace("inf", "∞")
    key = f"{first:.7g}".replace("inf", "Infinity")
    if column.text is not decibels or math.isinf(first):
        return Cell(text, kind, key, None)
    return Cell(text, kind, key, round(100 * min(max(first, 0), _FULL_BAR_DB) / _FULL_BAR_DB))
