"""The parts of a table: its title, its header, and the columns of its body."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from qanalyze.data.table import HEAD_ROWS, TableRow, TextTable, is_number
from qanalyze.errors import DataError

LABEL_NAME = re.compile(
    r"(true[ _]?)?(labels?|class(es)?|targets?|category|y)([ _]?(id|index|idx|name|true))?"
    r"|(ground[ _]?)?truth|gt",
    re.IGNORECASE,
)
INDEX_NAME = re.compile(
    r"|#|no\.?|nr\.?|unnamed: 0|(sample|row|image)?[ _]?(id|index|idx)|row|sample"
    r"|(file|image)?[ _]?(name|path)|file|image",
    re.IGNORECASE,
)
_LONG_COUNT = 8
"""A first row 0, 1, 2, ... of this length is a header, unless later rows count up too."""


def counts_rows(cells: Sequence[str]) -> bool:
    """Whether a column only numbers its rows, from 0 or from 1."""
    if len(cells) < 2 or cells[0] not in ("0", "1"):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


@dataclass(frozen=True)
class Sheet:
    """A table whose title, header and empty columns are separated from its body."""

    table: TextTable
    header: list[str] | None
    """The name of each column that is used."""
    above: list[TableRow]
    """The title and the header."""
    columns: list[int]

    def body(self) -> Iterator[TableRow]:
        """The rows under the header, each with one cell for each column."""
        last = self.above[-1] if self.above else TableRow(0, [])
        width = self.columns[-1] + 1
        dense = width == len(self.columns)
        for row in self.table.rows():
            repeated = row.cells == last.cells and not is_number(row.cells[-1])
            if row.line <= last.line or repeated or _is_comment(row):
                continue
            cells = row.cells + [""] * (width - len(row.cells))
            kept = cells[:width] if dense else [cells[column] for column in self.columns]
            if (len(cells) > width or not dense) and len(row.filled) > sum(map(bool, kept)):
                raise DataError(
                    f"{self.table.at(row.line)} has {len(row.filled)} cells, but the other rows "
                    f"have {len(self.columns)}. Give every row the same columns."
                )
            yield TableRow(row.line, kept)

    @property
    def notes(self) -> list[str]:
        """A note on the lines that were skipped as a title or header."""
        if not self.above:
            return []
        first, last = self.above[0].line, self.above[-1].line
        lines = f"Line {last}" if first == last else f"Lines {first} to {last}"
        verb = "was" if first == last else "were"
        return [f"{lines} of {self.table.path.name} {verb} read as a title or header."]


def _is_comment(row: TableRow) -> bool:
    return row.cells[0] == "#" or row.cells[0].startswith("# ")


def open_sheet(table: TextTable) -> Sheet:
    """Find the title and header: short rows, and those with words where the body has numbers."""
    if not (head := table.head()):
        raise DataError(f"{table.path} is empty. Give one row for each sample.")
    typical = [row for row in head if any(map(is_number, row.cells))] or head
    typical = typical if 2 * len(typical) >= len(head) or len(head) < HEAD_ROWS else head
    width = Counter(len(row.filled) for row in reversed(typical)).most_common(1)[0][0]
    model = next(row for row in reversed(typical) if len(row.filled) == width)
    numeric = [column for column, cell in enumerate(model.cells) if is_number(cell)]

    def is_above(row: TableRow) -> bool:
        if _is_comment(row):
            return True
        words = [cell for cell in row.filled if not is_number(cell)]
        numbers = sum(is_number(row.cells[c]) for c in numeric if c < len(row.cells))
        short = 2 * len(row.filled) <= width
        return bool(words) and (short or (bool(numeric) and 2 * numbers < len(numeric)))

    count = next(index for index, row in enumerate(head) if row is model or not is_above(row))
    count += _is_numbered_header(head[count:])
    uses = Counter(c for row in head[count:] for c, cell in enumerate(row.cells) if cell)
    columns = sorted(c for c, n in uses.items() if 2 * n >= len(head) - count) or sorted(uses)
    named = [row for row in head[:count] if len(row.cells) > columns[-1]]
    header = [named[-1].cells[column].lstrip("# ") for column in columns] if named else None
    return Sheet(table, header, head[:count], columns)


def _is_numbered_header(rows: list[TableRow]) -> bool:
    """Whether the first row is 0, 1, 2 and so on, as pandas names columns, and not a sample."""
    names = [cell for cell in rows[0].filled if is_number(cell)]
    if len(rows) < 2 or not names or names != [str(number) for number in range(len(names))]:
        return False
    body = [row.cells for row in rows[1:]]
    if not rows[0].cells[0] and all(cells[0] for cells in body):  # over an index column
        return True
    if len(names) >= _LONG_COUNT:
        return not any(_counts_up(cells[: len(names)]) for cells in body)
    whole = any(cell.isdecimal() for cells in body for cell in cells[: len(names)])
    return len(names) > 2 and not whole


def _counts_up(cells: Sequence[str]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
    return len(numbers) == len(cells) and all(b == a + 1 for a, b in pairwise(numbers))
