"""Text in a CSV or TSV file: its separator, its quotes and its header.

Tables of numbers have their own rules, in table.py and sheet.py. Those would lose texts: a tweet
may start with "#" as a comment does, and a review may say "a total mess".
"""

import csv
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qanalyze.data.sheet import counts_rows
from qanalyze.data.table import HEAD_ROWS, ONE_COLUMN, TableRow, is_number, narrow_lines
from qanalyze.data.text_columns import Kind, is_known_name, kind_of, plain
from qanalyze.data.text_records import Records, text_lines
from qanalyze.errors import DataError

_SEPARATORS = ("\t", ";", "|", ",")
_REGULAR = 0.8
"""The share of rows that an unexpected separator must split into the same number of cells."""
_MOST_TITLE_ROWS = 6
_LONGEST_HEADING = 4
"""In words."""
_LONGEST_CELL = 1 << 30
_TOTALS = ("total", "grand total", "sum")


def read_text_table(path: Path, wanted: Sequence[str] = ()) -> Records:
    """A record for each row. `wanted` are the values of `--column`, which may name a heading."""
    lines = list(narrow_lines(text_lines(path), path))
    if lines and lines[0].lstrip('"').startswith("sep="):  # a hint for Excel
        lines[0] = "\n"
    if lines and lines[0].startswith("```") and lines[-1].strip() == "```":  # Markdown's fence
        lines[0] = lines[-1] = "\n"
    rows = _rows(lines, _separator(lines, path), path)
    if not rows:
        raise DataError(f"{path.name} is empty. Give one row for each sample.")
    above, header = _top(rows, wanted)
    body = [row for row in rows[above:] if row.filled != (header and header.filled)]
    notes = []
    if above:
        span = f"Lines 1 to {rows[above - 1].line}" if above > 1 else f"Line {rows[0].line}"
        verb = "were" if above > 1 else "was"
        notes.append(f"{span} of {path.name} {verb} read as a title or header.")
    if repeats := len(rows) - above - len(body):
        notes.append(f"{repeats} of the rows of {path.name} repeat its header, and were left out.")
    if len(body) > 1 and body[-1].filled[0].lower().rstrip(":") in _TOTALS:
        notes.append(f"Line {body.pop().line} of {path.name} was read as totals, not as data.")
    width = len(header.cells) if header else _usual_width(body)[0]
    keys = _keys(header.cells if header else [""] * width)
    for row in body:
        if any(row.cells[width:]):
            raise DataError(
                f"line {row.line} of {path.name} has {len(row.cells)} cells, but the table has "
                f"{width} columns. Put quotes around a text that holds the separator, or save one "
                "text a line as a .txt file."
            )
    items = [dict(zip(keys, [*row.cells, *[""] * width], strict=False)) for row in body]
    numbers = [row.line for row in body]
    return Records(path.name, items, numbers, has_names=header is not None, notes=tuple(notes))


def _separator(lines: Sequence[str], path: Path) -> str:
    """The one that splits the first rows most evenly. Prose has commas too, but irregularly."""
    expected = "," if path.suffix.lower() == ".csv" else "\t"
    shares, is_one_column = {}, False
    for separator in _SEPARATORS:
        with suppress(DataError):
            head = _rows(lines, separator, path, HEAD_ROWS)
            width, share = _usual_width(head)
            splits = sum(len(row.cells) > 1 for row in head)
            if separator == expected:
                is_one_column = splits > 0 and 2 * splits <= len(head)
            is_prose = separator == "," and all(", " in lines[row.line - 1] for row in head)
            is_regular = share >= _REGULAR and not is_prose
            if 2 * splits > len(head) and (separator == expected or is_regular):
                shares[separator] = share if width > 1 else 0
    if "\t" in shares:
        return "\t"
    if shares:
        return max(shares, key=shares.__getitem__)
    return ONE_COLUMN if is_one_column and expected == "," else expected


def _usual_width(rows: Sequence[TableRow]) -> tuple[int, float]:
    """The most common number of cells, and the share of rows that have it. A title is ignored."""
    widths = [len(row.cells) for row in rows] or [1]
    title = next((at for at, width in enumerate(widths[:_MOST_TITLE_ROWS]) if width > 1), 0)
    width, count = Counter(widths[title:]).most_common(1)[0]
    return width, count / (len(widths) - title)


def _rows(
    lines: Sequence[str], separator: str, path: Path, most: int | None = None
) -> list[TableRow]:
    """The first `most` rows that hold something.

    A spreadsheet quotes the cells of a TSV as it does those of a CSV. In a published TSV, such as
    GLUE's, a quote is part of the text, and one that is not closed must not swallow other lines.
    """
    if separator not in ("\t", ONE_COLUMN):
        return _split(lines, separator, path, most, quoted=True)
    with suppress(DataError):
        rows = _split(lines, separator, path, most, quoted=True)
        broken = ((row, cell) for row in rows for cell in row.cells if "\n" in cell)
        if not any("\t" in cell or len(row.cells) == 1 for row, cell in broken):
            return rows
    return _split(lines, separator, path, most, quoted=False)


def _split(
    lines: Sequence[str], separator: str, path: Path, most: int | None, *, quoted: bool
) -> list[TableRow]:
    quote = '"' if quoted else None
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True
    )
    rows: list[TableRow] = []
    line, limit = 1, csv.field_size_limit(_LONGEST_CELL)
    try:
        for cells in reader:
            row = TableRow(line, [cell.strip().strip("\ufeff\x1a") for cell in cells])
            line = reader.line_num + 1
            if row.filled:
                rows.append(row)
            if len(rows) == most:
                break
    except csv.Error as error:
        raise DataError(
            f"line {line} of {path.name} cannot be split into cells ({error}). Look for a quote "
            "that is not closed. Inside a quoted text, a quote is written twice."
        ) from error
    finally:
        csv.field_size_limit(limit)
    return rows


def _top(rows: Sequence[TableRow], wanted: Sequence[str]) -> tuple[int, TableRow | None]:
    """How many rows lie above the samples, and the header among them if it has names."""
    first = rows[0].filled
    if counts_rows(first) or (first == ["0"] and rows[0].cells[-1]):
        return 1, None  # pandas numbers the columns that have no names
    full = Counter(len(row.filled) for row in reversed(rows[:HEAD_ROWS])).most_common(1)[0][0]
    title = 0
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        # pandas leaves the heading of its index empty.
        is_full = len(row.filled) + (not row.cells[0]) >= full
        # Below a row that may be a sample, only names that we know show a header.
        is_likely = at == title or _has_known_names(row)
        if (
            (is_full or len(row.filled) > 1)
            and is_likely
            and _is_header(row, rows[at + 1 :], wanted)
        ):
            # A row that groups the columns may lie above their names.
            if len(rows) > at + 2 and _has_known_names(rows[at + 1]) and not _has_known_names(row):
                return at + 2, rows[at + 1]
            return at + 1, row
        if at == title and len(row.filled) == 1 and not is_full:
            title += 1
    return title if title < _MOST_TITLE_ROWS else 0, None


def _has_known_names(row: TableRow) -> bool:
    return all(map(is_known_name, row.filled))


def _is_header(row: TableRow, below: Sequence[TableRow], wanted: Sequence[str]) -> bool:
    """Whether a row names the columns: by its words, or as it is unlike the rows below it."""
    if any(map(is_number, row.cells)):
        return False
    if set(map(plain, wanted)) & set(map(plain, row.filled)):
        return True
    below = [other for other in below[: 20 * HEAD_ROWS] if other.filled != row.filled]
    kinds, recurs = [], False
    for at, cell in enumerate(row.cells):
        column = [other.cells[at] for other in below if any(other.cells[at : at + 1])]
        if cell and column:
            kinds.append(kind_of(column))
            recurs |= cell in column
            if kinds[-1] == Kind.NUMBERS and is_known_name(cell):
                return True
    words = max(len(cell.split()) for cell in row.cells)
    if Kind.NUMBERS in kinds and words <= _LONGEST_HEADING:
        return True
    if recurs or words > _LONGEST_HEADING:  # a class may well be called "target" or "no"
        return False
    is_name = all(kind_of([cell]) <= Kind.WORDS and cell[-1].isalnum() for cell in row.filled)
    return (
        any(map(is_known_name, row.filled))
        or (is_name and Kind.SENTENCES in kinds)
        or (words <= 2 and Kind.CLASSES in kinds)
    )


def _keys(headings: Sequence[str]) -> list[str]:
    """A key for each column. One with no heading, or with that of an earlier one, is numbered."""
    first: dict[str, int] = {}
    return [
        name if name and first.setdefault(name, at) == at else f"column {at + 1}"
        for at, name in enumerate(headings)
    ]
