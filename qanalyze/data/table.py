"""Delimited text as spreadsheets save it: the separator, empty rows and numbers."""

import csv
import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from qanalyze.data.folders import reading
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SPACES = " "
"""As a separator: any run of white space."""
ONE_COLUMN = "\x1f"
"""As a separator: none."""

HEAD_ROWS = 50
MOST_CELLS = 1 << 18
"""The limit on a line's cells, unless the reader knows how wide a row should be."""
_MAX_LINE_CHARACTERS = 1 << 26
_WORD = re.compile(r"\S+")
_NUMERIC = re.compile(
    r"[-+−]?(([.,]?\d[\d.,'’\s]*)(e[-+−]?\d+)?|nan|inf|infinity)|true|false", re.I
)
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
_EITHER_WAY = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_TRUTH = {"true": "1", "false": "0"}


class TableRow(NamedTuple):
    """The cells of one line that is not empty."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """The cells that hold something."""
        return [cell for cell in self.cells if cell]


def is_number(cell: str) -> bool:
    """Whether a cell is a number in some country's spelling."""
    return _NUMERIC.fullmatch(cell) is not None


@dataclass(frozen=True)
class TextTable:
    """A text file and its separator. Rows are streamed, never kept."""

    path: Path
    separator: str
    most_cells: int = MOST_CELLS

    def rows(self) -> Generator[TableRow, None, None]:
        """Every row that holds something, without empty cells at its end."""
        with closing(read_lines(self.path)) as lines:
            spaced = self.separator == SPACES
            checked = narrow_lines(lines, self.path, self.most_cells, spaced=spaced)
            reader = csv.reader(
                (" ".join(line.split()) for line in checked) if spaced else checked,
                delimiter=self.separator,
                skipinitialspace=True,
            )
            try:
                for cells in reader:
                    cells = [cell.strip().strip("\ufeff\u200b\x1a") for cell in cells]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                        yield TableRow(reader.line_num, cells)
            except csv.Error as error:
                raise DataError(
                    f"{self.at(reader.line_num)} cannot be split into cells ({error}). "
                    "Look for a quote that is not closed, or for missing separators."
                ) from error

    def head(self) -> list[TableRow]:
        """The first rows, from which the separator and header are inferred."""
        with closing(self.rows()) as rows:
            return list(islice(rows, HEAD_ROWS))

    def at(self, line: int) -> str:
        """A line, for messages."""
        return f"line {line} of {self.path.name}"

    def decimal_mark(self, rows: Iterable[TableRow]) -> str:
        """The point or the comma, from the first number that only one of them explains."""
        ambiguous: tuple[int, str] | None = None
        for row in rows:
            for cell in row.cells if re.search("[.,]", "".join(row.cells)) else ():
                marks = re.findall("[.,]", cell) if is_number(cell) else []
                if _EITHER_WAY.fullmatch(cell):
                    # Only files with semicolons come from where a point groups thousands.
                    if "," in marks or self.separator == ";":
                        ambiguous = ambiguous or (row.line, cell)
                elif marks:
                    return str(marks[-1]) if marks.count(marks[-1]) == 1 else _other(marks[-1])
        if ambiguous is not None:
            line, cell = ambiguous
            raise DataError(
                f"{self.at(line)} holds {cell}, which may be {cell.replace(',', '.')} or "
                f"{re.sub('[.,]', '', cell)}, and no other number settles it. Save the file with "
                "commas between cells, decimal points and no thousands separators."
            )
        return "."

    def numbers(self, row: TableRow, mark: str) -> Array:
        """A row's cells as float64."""
        try:
            if mark == "." and "_" not in "".join(row.cells):
                return np.array(row.cells, np.float64)
        except ValueError:
            pass
        return np.array([self._number(cell, row.line, mark) for cell in row.cells])

    def _number(self, cell: str, line: int, mark: str) -> float:
        text = _TRUTH.get(cell.lower(), cell).replace("−", "-")
        if _GROUPED[mark].fullmatch(text):
            text = re.sub(rf"[{_other(mark)}'’\s]", "", text)
        try:
            if is_number(text) and _other(mark) not in text:
                return float(text.replace(",", "."))
        except ValueError:
            pass
        if not cell:
            raise DataError(f"{self.at(line)} has an empty cell. Fill it, or remove the row.")
        if is_number(cell) and _other(mark) in cell:
            raise DataError(
                f"{self.at(line)} holds {cell}, but the decimal mark in this file is {mark!r}. "
                "Spell all numbers the same way."
            )
        raise DataError(
            f"{self.at(line)} holds {cell[:40]!r}, which is not a plain number. "
            "Mend the cell, or remove the row."
        )


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def read_lines(path: Path, errors: str = "backslashreplace") -> Generator[str, None, None]:
    """The lines of a text file, each with its line feed."""
    with reading(path):
        if not path.is_file():
            raise DataError(f"{path} does not exist, or is not a regular file. Check the path.")
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))  # UTF-8, or UTF-16 as Excel saves it
        with open(path, encoding=encoding, errors=errors) as file:
            while line := file.readline(_MAX_LINE_CHARACTERS):
                if "\0" in line or line.startswith("PK\x03\x04"):
                    raise DataError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .npy.")
                if len(line) == _MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{path} has a line of over {_MAX_LINE_CHARACTERS:,} characters, the "
                        "limit. Save the data as .npy."
                    )
                yield normalize("NFC", line)


def narrow_lines(
    lines: Iterable[str], path: Path, most_cells: int = MOST_CELLS, *, spaced: bool = False
) -> Iterator[str]:
    """Pass the lines on, but refuse one with too many cells before anything splits it.

    A line takes dozens of times its own size once it is split, and counting takes no memory.
    White space separates the cells if the lines are `spaced`, and else any usual separator does.
    """
    for number, line in enumerate(lines, 1):
        if len(line) < most_cells:
            is_wide = False
        elif spaced:
            is_wide = any(islice(_WORD.finditer(line), most_cells, None))
        else:
            is_wide = max(map(line.count, "\t;|,")) >= most_cells
        if is_wide:
            raise DataError(
                f"line {number} of {path.name} has over {most_cells:,} cells, far more than a row "
                "should. Put each row on a line of its own, or save very wide rows as .npy."
            )
        yield line


def open_table(path: Path, most_cells: int = MOST_CELLS) -> TextTable:
    """Find the separator: the first of the usual ones that splits most rows."""
    table = TextTable(path, ",", most_cells)
    for separator in ("\t", ";", "|", ",", SPACES):
        try:
            head = replace(table, separator=separator).head()
        except DataError as error:
            if not isinstance(error.__cause__, csv.Error):
                raise
            continue  # a long line is one huge cell under the wrong separator
        if _splits(head, separator):
            return replace(table, separator=separator)
    # One column, which a spreadsheet may have saved with separators after it.
    ends = [row.cells[-1][-1] for row in table.head()]
    return replace(table, separator=";") if 2 * ends.count(";") > len(ends) else table


def _splits(head: list[TableRow], separator: str) -> bool:
    rows = [row for row in head if any(map(is_number, row.cells))]
    if separator == SPACES:  # spaces also lie inside names
        rows = rows[len(rows) // 2 :]
        return bool(rows) and all(len(row.cells) > 1 and is_number(row.cells[-1]) for row in rows)
    rows = rows if 2 * len(rows) >= len(head) or (len(head) < HEAD_ROWS and rows) else head
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)
