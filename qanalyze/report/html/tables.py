"""A table's raw values as cells that a page can show and sort."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qanalyze.report import view
from qanalyze.report.html.details import Details
from qanalyze.report.view import Column, Table

_FULL_BAR_DB = 60.0
_TERMINAL_HINT = re.compile(
    r"(?:; |: add |(?<=\.) |^)--(?:all|top|channels|sort)(?![\w-])[^.]*(\.|$)",
)


class Cell(NamedTuple):
    """One value."""

    text: str
    key: str | None
    """The number that it sorts by, in JavaScript's spelling."""
    bar: int | None
    """For a QSNR: how much of the cell its bar fills, in percent."""


@dataclass(frozen=True)
class HtmlTable:
    """A table that is ready for a template."""

    title: str
    headers: list[tuple[str, str]]
    """Each column's header, and its class: name, text or number."""
    rows: list[tuple[int | None, list[Cell]]]
    """Each row's place among the page's details if it has one, and its cells."""
    caption: str
    main: bool


def grid(table: Table, details: Details | None = None) -> HtmlTable:
    """With `details`, each row of a main table is entered there, so that it can be opened."""
    named = next((at for at, column in enumerate(table.columns) if column.name), None)

    def place(row: Sequence[Any]) -> int | None:
        if details is None or named is None or not table.main:
            return None
        return details.add(row[named])

    rows = [(place(row), list(map(_cell, table.columns, row))) for row in table.rows]
    headers = [(column.header, _class(column)) for column in table.columns]
    return HtmlTable(table.title, headers, rows, without_flags(table.caption), table.main)


def without_flags(text: str) -> str:
    """`text` without its advice on flags that change what a terminal shows."""
    return _TERMINAL_HINT.sub(lambda found: "." * (found[0][0] in ";:"), text).strip()


def _class(column: Column) -> str:
    return "name" if column.name else "text" if column.text is view.words else "number"


def _cell(column: Column, value: Any) -> Cell:
    text = column.text(value)
    first = value[0] if isinstance(value, tuple) and value else value
    if not isinstance(first, int | float) or math.isnan(first):
        return Cell(text, None, None)
    if math.isinf(first):
        text = text.replace("-inf", "−∞").replace("inf", "∞")
    key = f"{first:.7g}".replace("inf", "Infinity")
    if column.text is not view.decibels or math.isinf(first):
        return Cell(text, key, None)
    return Cell(text, key, round(100 * min(max(first, 0), _FULL_BAR_DB) / _FULL_BAR_DB))
