"""What a result shows, as blocks that the terminal, a notebook and the report each draw.

Every string in a block is plain text. Whoever draws it escapes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, Self, TypeVar

from qanalyze.report.formats import MISSING, words

T = TypeVar("T")
Tone = Literal["plain", "quiet", "good", "warn", "bad"]
DEFAULT_TOP = 10
ESTIMATE_MARK = "≈"
"""Not "~", which in small type looks like a minus sign."""


@dataclass(frozen=True)
class Display:
    """The flags that choose what is shown. They never change a result."""

    all: bool = False
    """Every row, in the result's own order."""
    top: int | None = None
    sort: str | None = None
    channels: str | None = None

    def cut(self, rows: Sequence[T], usual: int = DEFAULT_TOP) -> Sequence[T]:
        """The first --top rows; all of them with --all; and otherwise the first `usual`."""
        return rows if self.all and self.top is None else rows[: self.top or usual]


@dataclass(frozen=True)
class Column:
    """One column of a table: where its values come from, and how they are written."""

    header: str
    source: str | int | Callable[[Any], Any]
    """An attribute of a row, an index into it, or a function of it."""
    text: Callable[[Any], str] = words
    """Columns of `words` are set flush left, and all others flush right."""
    name: bool = False
    """It holds names from the model, which may be long. A table has one such column at most."""
    optional: bool = False
    """A narrow terminal leaves it out, the last such column first."""
    estimated: str | None = None
    """The attribute that tells whether a row's value is an estimate. Such a value is marked."""

    def value(self, row: Any) -> Any:
        """The raw value, which a page sorts by."""
        if isinstance(self.source, str):
            return getattr(row, self.source)
        return row[self.source] if isinstance(self.source, int) else self.source(row)

    def is_estimate(self, row: Any) -> bool:
        """Whether the value was estimated, and not measured."""
        return self.estimated is not None and bool(getattr(row, self.estimated))

    def cell(self, row: Any) -> str:
        """The value as text."""
        value = self.value(row)
        if value is None:
            return MISSING
        return (ESTIMATE_MARK if self.is_estimate(row) else "") + self.text(value)


@dataclass(frozen=True)
class Table:
    """Records, and the columns that show them."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Any]
    caption: str = ""
    """Shown below: what a column means, or how to see more."""
    main: bool = False
    """Whether the name column's cells are keys of `result[...]`."""

    def without_empty_columns(self) -> Self:
        """Drop the columns for which no row has a value."""
        used = [c for c in self.columns if any(c.value(row) is not None for row in self.rows)]
        return replace(self, columns=used)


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
    finding: int | None = None
    """The place, in the result's findings, of the one that this tells of."""
    is_advice: bool = False
    """It says what to do next, so a report never folds it away."""


Block = Table | Text | Facts


def is_typed(line: str) -> bool:
    """Whether a line is flags or a command."""
    return line.startswith(("-", "qanalyze "))


def module_for(package: str, kind: str) -> ModuleType:
    """The module in `views` or `plots` for a kind of result. `compare` shares that of `stats`."""
    name = "stats" if kind == "compare" else kind.removesuffix("-weights")
    return import_module(f"qanalyze.report.{package}.{name}")
