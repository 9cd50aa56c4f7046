"""What a result shows, as blocks that the terminal, a notebook and the report each draw.

Every string in a block is plain text. Whoever draws it escapes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Tone = Literal["plain", "quiet", "good", "warn", "bad"]
MISSING = "-"
DEFAULT_TOP = 10


@dataclass(frozen=True)
class Display:
    """The flags that choose what is shown. They never change a result."""

    all: bool = False
    """Every row, in the result's own order."""
    top: int | None = None
    sort: str | None = None
    channels: str | None = None

    def cut(self, rows: Sequence[T], usual: int = DEFAULT_TOP) -> Sequence[T]:
        """The first rows, as many as were asked for."""
        return rows if self.all and self.top is None else rows[: self.top or usual]


def words(value: Any) -> str:
    """A cell of text."""
    return MISSING if value is None else str(value)


def decibels(value: float | None) -> str:
    """A QSNR, without its unit."""
    return MISSING if value is None or math.isnan(value) else f"{value:.1f}"


def number(value: float | None) -> str:
    """Three significant digits, in at most nine characters."""
    if value is None or math.isnan(value):
        return MISSING
    return f"{value:.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"


def cosine(value: float | None) -> str:
    """A cosine."""
    return MISSING if value is None else f"{value:.5f}"


def count(value: int | None) -> str:
    """A whole number."""
    return MISSING if value is None else f"{value:,}"


def percent(share: float | None) -> str:
    """A share of 1. One that is not zero never shows as zero."""
    if share is None or math.isnan(share):
        return MISSING
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}" if share else "0%"


def size(length: float | None) -> str:
    """Bytes, in powers of ten."""
    if length is None:
        return MISSING
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if length >= factor:
            return f"{length / factor:.{1 if length >= 100 * factor else 2}f} {unit}"
    return f"{length:.0f} B"


def plural(amount: int, noun: str) -> str:
    """ "1 node", "2 nodes"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


@dataclass(frozen=True)
class Column:
    """One column. Cells hold raw values, so that a page can sort by them."""

    header: str
    text: Callable[[Any], str] = words
    """Columns of `words` are set flush left, and all others flush right."""
    name: bool = False
    """It holds names from the model, which may be long. A table has one such column at most."""
    optional: bool = False
    """A narrow terminal leaves it out, the last such column first."""


@dataclass(frozen=True)
class Table:
    """Rows of raw values."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    """Shown below: what a column means, or how to see more."""
    main: bool = False
    """Its rows are the result's own rows: the name column's cells are keys of `result[...]`."""


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Facts:
    """Labelled lines under an optional title. Flags without a label are never wrapped."""

    title: str
    lines: Sequence[tuple[str, str]]
    tone: Tone = "plain"


Block = Table | Text | Facts
